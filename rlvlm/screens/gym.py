"""`env.factory=gym:ID`: a Gymnasium environment, which the model sees only as rendered frames."""

import importlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from rlvlm.env.interface import Checked, InvalidAction
from rlvlm.errors import UserError
from rlvlm.screens.replies import named_in, words_of

try:
    import gymnasium
except ImportError:
    raise UserError("env.factory=gym:ID needs Gymnasium: pip install 'rlvlm[gym]'.") from None

Actions = list[Any] | dict[Any, Any] | None


class GymEnvironment(Checked):
    def __init__(self, env_id: str, kwargs: dict[str, Any], actions: Actions) -> None:
        self.env_id = env_id
        options: dict[str, Any] = {"render_mode": "rgb_array"} | kwargs
        try:
            self.env = gymnasium.make(env_id, **options)
        except Exception as error:
            given = f" with env.kwargs={kwargs}" if kwargs else ""
            raise UserError(f"env.factory: gym:{env_id} can't be made{given}: {error}") from error
        #: The number of each action, by its name.
        self.actions = _numbered(actions, self.env.action_space, env_id)
        self.question = f"Which action do you take? Answer with one of: {', '.join(self.actions)}."

    def check(self) -> None:
        """Many environments import what they draw with only when they first draw."""
        try:
            self.reset(seed=0)
        except Exception as error:
            raise UserError(f"env.factory: gym:{self.env_id} can't be shown: {error}") from error

    def reset(self, seed: int) -> list[Image.Image | str]:
        self.seed = seed
        #: The least that a move has paid in this episode.
        self.lowest_reward: float | None = None
        self.env.reset(seed=seed)
        return self.show()

    def step(self, text: str) -> tuple[list[Image.Image | str] | None, float, bool]:
        named = named_in(text, self.actions)
        if len(named) != 1:
            # Where moves cost, nonsense must cost as much.
            if self.lowest_reward is None:
                self.lowest_reward = self.try_first_moves()
            count = "several actions" if named else "no action"
            paid = min(self.lowest_reward, 0.0)
            raise InvalidAction(f"your reply names {count}.", self.shown, paid)
        _, given, terminated, truncated, _ = self.env.step(self.actions[named[0]])
        reward = float(given)
        if self.lowest_reward is None or reward < self.lowest_reward:
            self.lowest_reward = reward
        if terminated or truncated:
            return None, reward, True
        return self.show(), reward, False

    def try_first_moves(self) -> float:
        """The least that one pays. No move has been made yet, so a reset undoes each."""
        rewards = []
        for number in self.actions.values():
            rewards.append(float(self.env.step(number)[1]))
            self.env.reset(seed=self.seed)
        self.show()
        return min(rewards)

    def show(self) -> list[Image.Image | str]:
        self.shown: list[Image.Image | str] = [self.frame(), self.question]
        return self.shown

    def frame(self) -> Image.Image:
        pixels: Any = self.env.render()
        if not isinstance(pixels, np.ndarray):
            raise TypeError(f"it renders {pixels!r:.40}, and needs the render_mode rgb_array")
        return Image.fromarray(pixels.astype(np.uint8)).convert("RGB")

    def close(self) -> None:
        self.env.close()


def gym_factory(env_id: str, kwargs: dict[str, Any], actions: Actions) -> Callable[[], Any]:
    """Imports what the environment needs, once, so that each episode's fork starts with it."""
    # pygame would otherwise look for a display and a sound card, greet, and take over SIGTERM.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    spec = gymnasium.registry.get(env_id)
    if spec and isinstance(spec.entry_point, str):
        with suppress(Exception):  # `gymnasium.make` will say what is missing.
            importlib.import_module(spec.entry_point.partition(":")[0])
            if spec.entry_point.startswith("gymnasium."):
                importlib.import_module("pygame")
    return partial(GymEnvironment, env_id, kwargs, actions)


def _numbered(actions: Actions, space: Any, env_id: str) -> dict[str, int]:
    if not isinstance(space, gymnasium.spaces.Discrete):
        raise UserError(
            f"env.factory: the actions of gym:{env_id} are {space}, not Discrete. Register it with "
            "a wrapper that makes them discrete, or write a class that reads them from the text."
        )
    numbers = range(int(space.start), int(space.start + space.n))
    has = f"gym:{env_id} has {len(numbers)} actions, from {numbers[0]} to {numbers[-1]}"
    if isinstance(actions, list) and len(actions) != len(numbers):
        raise UserError(
            f"env.actions has {len(actions)} names, but {has}. To offer only some, give a dict of "
            "name to number."
        )
    if isinstance(actions, dict) and actions:
        pairs = [*actions.items()]
    else:
        pairs = [*zip(actions or numbers, numbers, strict=True)]
    spellings = [words_of(str(name)) for name, _ in pairs]
    for (name, number), spelling in zip(pairs, spellings, strict=True):
        if type(name) not in (str, int) or not spelling:
            raise UserError(
                f"env.actions: {name!r} is not a name of letters or digits. In YAML, put quotes "
                "around words such as on and no."
            )
        if spellings.count(spelling) > 1:
            raise UserError(f"env.actions: two names read as '{spelling}'.")
        if type(number) is not int or number not in numbers:
            raise UserError(f"env.actions: {name} is {number!r}, but {has}.")
    return {str(name): number for name, number in pairs}
