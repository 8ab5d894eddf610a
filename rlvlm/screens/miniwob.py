"""MiniWoB++'s web tasks (Liu et al. 2018), played from screenshots with a mouse and a keyboard.

A page's clock stands still while the model thinks, and moves a second with each action. So what an
episode shows depends only on its seed and its actions.
"""

import difflib
import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from rlvlm.env.interface import Checked, InvalidAction
from rlvlm.errors import UserError, require
from rlvlm.screens import chromium
from rlvlm.screens.actions import FORMS, Action, read_action

#: The size of every task's page.
WIDTH, HEIGHT = 160, 210
#: Enough for a page's animations and delays to end.
ACTION_MS = 1000
SCROLL_PIXELS = 60
#: For each task with demonstrations: what to click in turn, and after ">" whose text to type.
SCRIPTS = {
    "click-test": ["#subbtn"],
    "click-test-2": ["#subbtn"],
    "click-button-sequence": ["#subbtn", "#subbtn2"],
    "click-collapsible": ["#area h3", "#subbtn"],
    "enter-text": ["#tt", ">#query .bold", "#subbtn"],
}

_START = """([seed, milliseconds]) => {
    // The terminal and book-flight would write what was typed into these elements as HTML.
    const html = Object.getOwnPropertyDescriptor(Element.prototype, "innerHTML");
    Object.defineProperty(Element.prototype, "innerHTML", {...html, set(value) {
        if (this.matches(".command, .output, .flight-codes, .flight-date")) {
            this.textContent = value;
        } else {
            html.set.call(this, value);
        }
    }});
    Math.seedrandom(seed);
    core.startEpisodeReal();
    clearTimeout(core.EP_TIMER);  // It isn't set to null, since the page then pays nothing.
    core.clearTimer();
    for (const id of ["reward-display", "click-canvas"]) {
        document.getElementById(id).style.display = "none";
    }
    window.rlvlmStarted = true;
    rlvlmAdvance(milliseconds);
    const task = core.getUtterance();
    return task.utterance ?? task;
}"""
# The raw reward is the one that isn't scaled by time. A page that was left or reloaded has failed.
_OUTCOME = """milliseconds => {
    rlvlmAdvance(milliseconds);
    return window.rlvlmStarted ? [WOB_DONE_GLOBAL, WOB_RAW_REWARD_GLOBAL] : [true, 0];
}"""


class MiniWoB(Checked):
    def __init__(
        self,
        task: str | list[str] = "click-collapsible",
        screen: list[int] | None = None,
        coordinates: int | None = None,
        actions: list[str] | None = None,
    ) -> None:
        """See docs/screens.md. The page is scaled to fit `screen`, at its top left."""
        self.tasks = task if isinstance(task, list) else [task]
        require("env.kwargs.task", task, bool(self.tasks), "a task's name, or a list of them")
        size = [WIDTH, HEIGHT] if screen is None else screen
        valid = isinstance(size, list | tuple) and len(size) == 2
        valid = valid and all(type(side) is int and 32 <= side <= 4096 for side in size)
        require("env.kwargs.screen", screen, valid, "[width, height], each from 32 to 4096")
        valid = coordinates is None or (type(coordinates) is int and coordinates > 0)
        require("env.kwargs.coordinates", coordinates, valid, "a count such as 1000, or null")
        self.actions = [*FORMS] if actions is None else actions
        valid = isinstance(self.actions, list) and bool(self.actions)
        valid = valid and all(name in FORMS for name in self.actions)
        require("env.kwargs.actions", actions, valid, f"a list of some of {', '.join(FORMS)}")
        self.screen = size[0], size[1]
        self.limits = (coordinates, coordinates) if coordinates else self.screen
        self.zoom = min(size[0] / WIDTH, size[1] / HEIGHT)
        self.window = WIDTH, HEIGHT, self.zoom
        self.page: Any = None

    async def check(self) -> None:
        for task in self.tasks:
            _page_of(task, "env.kwargs.task")
        await self.reset(seed=0)

    async def reset(self, seed: int, task: str | None = None) -> list[Image.Image | str]:
        """`task` is the row's, if it has that column."""
        self.task, self.actions_taken = task or self.tasks[seed % len(self.tasks)], 0
        address = _page_of(self.task, "The column task").as_uri()
        self.page = await chromium.take_page(self.window)
        await self.page.goto(address)
        await self.page.evaluate("navigator.clipboard.writeText('')")  # It outlasts a page.
        goal = await self.page.evaluate(_START, [str(seed), ACTION_MS])
        forms = ", ".join(FORMS[name][1] for name in self.actions)
        corner = "The bottom right corner is ({}, {}).".format(*self.limits)
        return [await self._screenshot(), f"{goal}\nAnswer with one action: {forms}. {corner}"]

    async def step(self, text: str) -> tuple[Image.Image | None, float, bool]:
        try:
            action = read_action(text, self.actions, self.limits)
        except InvalidAction as error:
            raise InvalidAction(str(error), self.shown) from None
        await self._perform(action)
        self.actions_taken += 1
        done, reward = await self.page.evaluate(_OUTCOME, ACTION_MS)
        if done:  # Some tasks pay a part for a wrong answer. A sum of parts may be just short of 1.
            return None, float(reward > 1 - 1e-6), True
        return await self._screenshot(), 0.0, False

    async def demonstrate(self) -> str:
        """The next action of the task's script, which may look at the page's elements."""
        if self.task not in SCRIPTS:
            raise UserError(f"env.kwargs.task: only {', '.join(SCRIPTS)} have a script.")
        script = SCRIPTS[self.task]
        target = script[min(self.actions_taken, len(script) - 1)]
        element = self.page.locator(target.removeprefix(">")).first
        if target.startswith(">"):
            return f"type({json.dumps(await element.text_content(), ensure_ascii=False)})"
        box, (unit_x, unit_y) = await element.bounding_box(), self._units()
        x, y = (box["x"] + box["width"] / 2) / unit_x, (box["y"] + box["height"] / 2) / unit_y
        return f"click({round(x)}, {round(y)})"

    def close(self) -> None:
        page, self.page = self.page, None
        if page:
            chromium.give_back(page, self.window)

    async def _perform(self, action: Action) -> None:
        """All through input events, so that the model's text is never part of a script."""
        mouse, keyboard = self.page.mouse, self.page.keyboard
        match action:
            case "click", (x, y):
                await mouse.click(*self._on_page(x, y))
            case "type", (text,):
                await keyboard.type(text)
            case "press", (key,):
                await keyboard.press(key)
            case "scroll", (x, y, direction):
                await mouse.move(*self._on_page(x, y))
                await mouse.wheel(0, SCROLL_PIXELS if direction == "down" else -SCROLL_PIXELS)
            case "drag", (x1, y1, x2, y2):
                await mouse.move(*self._on_page(x1, y1))
                await mouse.down()
                await mouse.move(*self._on_page(x2, y2), steps=4)
                await mouse.up()

    def _units(self) -> tuple[float, float]:
        """The page's pixels in one of the model's units, across and down."""
        (width, height), (most_x, most_y) = self.screen, self.limits
        return width / most_x / self.zoom, height / most_y / self.zoom

    def _on_page(self, x: float, y: float) -> tuple[float, float]:
        """The highest coordinate is the screen's last pixel, and not the one past it."""
        (unit_x, unit_y), (width, height) = self._units(), self.screen
        return min(x * unit_x, width / self.zoom - 1), min(y * unit_y, height / self.zoom - 1)

    async def _screenshot(self) -> Image.Image:
        png = await self.page.screenshot(animations="disabled")
        self.shown = Image.new("RGB", self.screen, "#555")  # The pages' own background.
        self.shown.paste(Image.open(io.BytesIO(png)))
        return self.shown


def _page_of(task: Any, key: str) -> Path:
    """Only the package's pages are used, so it isn't imported."""
    package = find_spec("miniwob")
    if not (package and package.origin):
        raise UserError("env.factory needs MiniWoB++'s pages: pip install 'rlvlm[browser]'.")
    pages = {path.stem: path for path in Path(package.origin).parent.glob("html/miniwob/*.html")}
    if str(task) not in pages:
        alike = ", ".join(difflib.get_close_matches(str(task), pages, cutoff=0))
        raise UserError(f"{key}: MiniWoB++ has no task {task!r}. The nearest are {alike}.")
    return pages[task]
