"""The settings of episodes with tools or an environment."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from rlvlm.errors import require
from rlvlm.settings.limits import Count, Limit, Natural, OptionalCount

#: What the default `env.max_tokens` allows for each observation.
OBSERVATION_TOKENS = 1024


@dataclass
class EnvSettings:
    #: Functions that the model may call: `zoom`, `file.py:name` or `module:name`.
    tools: list[str] = field(default_factory=list)
    #: `file.py:Class`, `module:Class` or Gymnasium's `gym:ID`; or a dict of them, chosen by the
    #: column `environment`.
    factory: Any = None
    #: Keyword arguments for the factory, or for `gymnasium.make`. With a dict of factories, they
    #: may be given under each one's name.
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: The names of a `gym:ID`'s actions: a list of all in order, or a dict of name to number. Null
    #: calls them by their numbers. With a dict of factories, they may be given under each one's
    #: name.
    actions: Any = None
    #: The most turns of the policy in an episode.
    max_turns: Count = 8
    #: The most tokens after the prompt. Null allows each turn `rollout.max_tokens`, and 1,024 more.
    max_tokens: OptionalCount = None
    #: The most images that tools and the environment may add to an episode.
    max_images: Natural = 32
    #: The deadline of one call of a tool or of an environment's method.
    timeout_s: Annotated[float, Limit(lambda seconds: 0 < seconds <= 1e6, "up to 1e6")] = 60.0
    #: How many episodes may be in their environments, or in a tool, at once. Each has a process.
    concurrency: Count = 1024
    #: Let later episodes use an environment's process, with all that earlier ones left in it.
    reuse_processes: bool = False
    #: How many hosts run tools and environments, spread over the nodes. Null is one, which without
    #: `env.resources` is on the driver's node.
    workers: OptionalCount = None
    #: The Ray resources that each of those hosts asks for, such as `{CPU: 8, browser: 1}`.
    resources: dict[str, float] = field(default_factory=dict)

    @property
    def is_used(self) -> bool:
        return bool(self.tools or self.factory)

    def validate(self) -> None:
        given = self.factory
        names = [*given.values()] if isinstance(given, dict) else [given] if given else []
        valid = all(isinstance(name, str) and ":" in name for name in names)
        forms = "file.py:Class or module:Class, or gym:ID, or a dict of them"
        require("env.factory", given, valid, forms)
        valid = isinstance(self.actions, list | dict | None)
        require("env.actions", self.actions, valid, "a list of names, or a dict of name to number")
        for name, amount in self.resources.items():
            require(f"env.resources.{name}", amount, 0 < amount < math.inf, "a number above 0")
