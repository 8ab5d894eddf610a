"""Changing a digit, sign, exponent, base or word makes an answer wrong. Spacing does not."""

from fractions import Fraction
from random import Random

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rlvlm.rewards import accuracy
from tests.conftest import extra
from tests.rlvlm.rewards.near_misses import SETTINGS, example

settings = st.sampled_from(SETTINGS)
numbers = st.integers(1, 10**30)
words = st.sampled_from(["cats", "dogs", "red", "Paris", "E.", "coli", "Minister", "north"])


def grades(answer, setting, *texts):
    return accuracy([setting.replace("@", text) for text in texts], [answer] * len(texts))


@pytest.mark.parametrize("count", [300, extra(10_000)])
def test_no_near_miss_is_paid_and_every_unchanged_answer_is(count):
    random = Random(0)
    examples = [example(random) for _ in range(count)]
    assert [e for e in examples if accuracy([e.right, e.wrong], [e.answer] * 2) != [1, 0]] == []


@given(numbers.map(str) | st.builds("{}.{}".format, numbers, numbers), settings, st.data())
def test_a_changed_digit(number, setting, data):
    place = data.draw(st.sampled_from([i for i, digit in enumerate(number) if digit != "."]))
    digit = (int(number[place]) + data.draw(st.integers(1, 9))) % 10
    changed = f"{number[:place]}{digit}{number[place + 1 :]}"
    assert grades(number, setting, number, changed) == [1, 0]


@given(numbers, st.sampled_from(["{}", "{}/7", r"\sqrt{{{}}}", "{}x", "{} cm"]), settings)
def test_a_changed_sign(number, form, setting):
    text = form.format(number)
    assert grades(f"-{text}", setting, f"- {text}", text) == [1, 0]
    assert grades(text, setting, text, f"- {text}") == [1, 0]


@given(st.integers(2, 9), st.integers(-300, 300), st.integers(1, 3), settings)
def test_a_changed_exponent(base, exponent, step, setting):
    right, wrong = (f"{base}^{{{power}}}" for power in (exponent, exponent + step))
    worked_out = str(Fraction(base) ** exponent)
    assert grades(worked_out, setting, right, wrong) == [1, 0]


@given(st.integers(2, 999), st.integers(2, 16), st.integers(1, 5), settings)
def test_a_changed_base(number, base, step, setting):
    digits = f"{number:b}"
    texts = f"{digits}_{{{base}}}", f"{digits}_{base + step}", digits
    assert grades(f"{digits}_{base}", setting, *texts) == [1, 0, 0]


@given(st.lists(words, min_size=1, max_size=3, unique=True), words, st.data())
def test_a_changed_word(phrase, word, data):
    assume(word not in phrase and "E." not in (phrase[-1], word))
    changed = phrase.copy()
    changed[data.draw(st.integers(0, len(phrase) - 1))] = word
    texts = " ".join(phrase).upper(), " ".join(changed)
    assert grades(" ".join(phrase), r"\boxed{@}", *texts) == [1, 0]


@given(st.randoms(use_true_random=False))
def test_changed_spacing(random):
    answer, respaced, _ = example(random)
    assert accuracy([respaced], [answer]) == [1]
