"""A resume tells an edit of what was given from Python, also where that has no file."""

import pytest

from rlvlm.plugins.sending import definition_digest

CELL = """
import functools, re, threading

LIMIT, WORDS, LOCK = 0.5, {"a": [re.compile("yes")]}, threading.Lock()
bonus = 100  # Only a method of this name is used.

@functools.cache
def helper(text):
    return text in {"x", "y"} or helper(text[1:]) * 2

def scaled(scale):
    def reward(completions, *, floor=-1):
        with LOCK:
            return [scale * helper(text) > LIMIT or text in WORDS for text in completions]
    return reward

class Base:
    @staticmethod
    def bonus():
        return 7

class Grader(Base):
    def __init__(self, inner, weight):
        self.inner, self.weight, self.itself = inner, weight, self

    def __call__(self, completions):
        return [self.weight * value + self.bonus() for value in self.inner(completions)]

given = functools.partial(Grader(scaled(3), 4).__call__, offset=9)
"""


def digest(cell):
    exec(cell, names := {"__name__": "cell"})
    return definition_digest(names["given"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.5", "0.6"),
        ('"yes"', '"no"'),
        ('"y"}', '"z"}'),
        ("* 2", "* 5"),
        ("floor=-1", "floor=0"),
        ("return 7", "return 8"),
        ("scaled(3)", "scaled(2)"),
        (", 4)", ", 5)"),
        ("offset=9", "offset=1"),
    ],
)
def test_an_edit_of_anything_that_it_uses_shows(old, new):
    assert digest(CELL.replace(old, new)) != digest(CELL)


def test_running_the_cell_again_with_other_edits_does_not():
    assert digest("\n# A note.\n" + CELL.replace("100", "200")) == digest(CELL)
