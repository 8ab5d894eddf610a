"""MiniWoB++'s pages in a real Chromium, and how actions are read."""

import os
import shutil
from pathlib import Path

import psutil
import pytest
from playwright.async_api import async_playwright

from rlvlm.env import InvalidAction
from rlvlm.errors import UserError
from rlvlm.plugins.calling import user_loop
from rlvlm.screens import chromium
from rlvlm.screens.actions import FORMS, read_action
from rlvlm.screens.miniwob import SCRIPTS, MiniWoB
from tests.conftest import cases, extra

PATH = os.environ["PATH"]


def done(coroutine):
    return user_loop().run_until_complete(coroutine)


@pytest.fixture(scope="module")
def browser():
    yield
    done(chromium.stop())


@pytest.fixture
def started(browser):
    opened = []

    def start(task, seed=0, **options):
        opened.append(env := MiniWoB(task, **options))
        env.opening = done(env.reset(seed))
        return env

    yield start
    for env in opened:
        env.close()


@pytest.fixture
def no_chromium(monkeypatch, tmp_path):
    """Gives the one that it hides."""
    found = next(filter(None, map(shutil.which, chromium.NAMES)))
    done(chromium.stop())
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    yield found
    done(chromium.stop())


def follow_the_script(env):
    return [done(env.step(done(env.demonstrate())))[1:] for _ in SCRIPTS[env.task]]


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("click(3, 4.5)", ("click", (3, 4.5))),
        ("I'll use Click(y=4, x=3).", ("click", (3, 4))),
        ("<think>click(1, 1)?</think>click([3, 4])", ("click", (3, 4))),
        ("Not click(1, 1).\nAction: `click(3, 4)`", ("click", (3, 4))),
        (r'type("a \"b\") click(1, 2) </think>")', ("type", ('a "b") click(1, 2) </think>',))),
        ("Action: Click the OK button. click(3, 4)", ("click", (3, 4))),
        ("Action:\n```\nclick(3, 4)\n```", ("click", (3, 4))),
        ("To open the copyright click(3, 4)", ("click", (3, 4))),
        ("press('ctrl+A')", ("press", ("Control+a",))),
        ('<answer>scroll(1, 2, "up")</answer>', ("scroll", (1, 2, "up"))),
    ],
)
def test_an_action_is_read(reply, action):
    assert read_action(reply, [*FORMS], (10, 20)) == action


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("the button", "has none of"),
        ("wait()", "has none of"),
        ("click(1, 2)\nclick(3, 4)", "several"),
        ("click(1)", r"write it as click\(x, y\)"),
        ("click(1, 2, z=3)", "write it as"),
        ("type(name)", "write it as"),
        ("click(11, 2)", "x must be a number from 0 to 10"),
        ("click(1, -2)", "y must be a number from 0 to 20"),
        ("type(5)", "in quotes"),
        ("press('Hyper')", "key must be"),
    ],
)
def test_an_unreadable_action_says_what_to_change(reply, message):
    with pytest.raises(InvalidAction, match=message):
        read_action(reply, ["click", "type", "press"], (10, 20))


@pytest.mark.slow
@pytest.mark.parametrize("task", cases([*SCRIPTS], "enter-text"))
def test_a_page_pays_exactly_one_long_after_its_timer_would_have_run_out(started, task):
    env = started(task, screen=[1280, 720], coordinates=1000)
    assert env.opening[0].size == (1280, 720)
    assert env.opening[0].getpixel((540, 5)) == (255, 255, 0)  # The page's own yellow, scaled up.
    done(env.page.evaluate("rlvlmAdvance(60000)"))
    *earlier, last = follow_the_script(env)
    assert set(earlier) <= {(0, False)} and last == (1, True)


@pytest.mark.slow
def test_a_seed_fixes_the_screenshots_and_a_wrong_answer_pays_nothing(started):
    first, same, other = (started("click-collapsible", seed) for seed in (1, 1, 2))
    assert first.opening == same.opening != other.opening
    with pytest.raises(InvalidAction) as refused:
        done(first.step("Submit"))
    assert refused.value.observation == first.opening[0]
    opened = [done(env.step("click(80, 62)")) for env in (first, same)]
    assert opened[0] == opened[1] and opened[0][0] != first.opening[0]
    other.actions_taken = 1  # Submit, with the section still closed.
    assert done(other.step(done(other.demonstrate()))) == (None, 0, True)


@pytest.mark.slow
def test_a_page_that_is_used_again_keeps_nothing_of_the_last_episode(started):
    first = started("enter-text")
    for _ in range(2):
        typed = done(first.step(done(first.demonstrate())))[0]
    page = first.page
    first.close()
    second = started("enter-text")
    assert second.page is page and second.opening == first.opening and typed != first.opening[0]


@pytest.mark.slow
def test_typed_markup_stays_text_on_a_page_that_would_write_it_as_html(started):
    env, markup = started("terminal"), "<u id=typed>'); `${1}`</u>"
    for reply in ("click(80, 120)", f"type({markup!r})", "press('Enter')"):
        done(env.step(reply))
    assert markup in done(env.page.text_content("#terminal"))
    assert done(env.page.locator("#typed").count()) == 0


@extra
@pytest.mark.slow
def test_dragging_and_scrolling_reach_the_page(started):
    env = started("scroll-text")
    scrolled = "document.getElementById('text-area').scrollTop"
    before = done(env.page.evaluate(scrolled))
    done(env.step(f'scroll(60, 80, "{"up" if before else "down"}")'))
    assert done(env.page.evaluate(scrolled)) != before
    done(env.step("drag(3, 8, 100, 8)"))
    assert done(env.page.evaluate("String(getSelection())")) in env.opening[1]
    assert done(env.page.evaluate("String(getSelection()).length")) > 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "enter-txt"}, "no task 'enter-txt'. The nearest are enter-text"),
        ({"screen": [1280]}, "env.kwargs.screen"),
        ({"coordinates": 0}, "env.kwargs.coordinates"),
        ({"actions": ["tap"]}, "some of click, type"),
        ({}, "needs Chromium"),
    ],
)
def test_a_mistake_shows_before_the_run(options, message, no_chromium):
    with pytest.raises(UserError, match=message):
        done(MiniWoB(**options).check())


def test_playwrights_own_chromium_is_used_if_the_path_has_none(no_chromium, started):
    async def place():
        async with async_playwright() as playwright:
            return Path(playwright.chromium.executable_path)

    (own := done(place())).parent.mkdir(parents=True)
    own.write_text(f'#!/bin/sh\nPATH={PATH} exec {no_chromium} "$@"')
    own.chmod(0o755)
    assert follow_the_script(started("click-test")) == [(1, True)]


def test_no_episode_finds_what_another_has_copied(started):
    def typed(env, *replies):
        for reply in (done(env.demonstrate()), *replies):
            done(env.step(reply))
        text = done(env.page.input_value("#tt"))
        env.close()
        return text

    copying = 'type("ab")', 'press("ctrl+a")', 'press("ctrl+x")', *['press("ctrl+v")'] * 2
    assert typed(started("enter-text"), *copying) == "abab"
    assert typed(started("enter-text"), 'press("ctrl+v")') == ""


@pytest.mark.extra
def test_a_browser_that_dies_while_idle_costs_no_episode(started):
    (env := started("click-test")).close()
    for process in psutil.Process().children(recursive=True):
        if "chrom" in process.name():
            process.kill()
    assert follow_the_script(started(env.task)) == [(1, True)]
