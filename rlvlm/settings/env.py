"""The settings of episodes with tools, an environment or an agent."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from rlvlm.errors import require
from rlvlm.settings.limits import POSITIVE, Count, Limit, Natural, OptionalCount, at_least

#: What the default `env.max_tokens` allows for each observation.
OBSERVATION_TOKENS = 1024


@dataclass
class EnvSettings:
    #: Functions that the model may call: `zoom`, `file.py:name`, `module:name`, or all those of
    #: an MCP server, as `mcp:URL` or `mcp:COMMAND`.
    tools: list[str] = field(default_factory=list)
    #: `file.py:Class`, `module:Class` or Gymnasium's `gym:ID`; or a dict of them, chosen by the
    #: column `environment`.
    factory: Any = None
    #: Your own agent, as `file.py:function` or `module:function`. It plays a whole episode, and
    #: calls the model through an OpenAI-compatible endpoint.
    agent: str | None = None
    #: An agent that is a program in any language, as a list of the program and its arguments.
    command: list[str] = field(default_factory=list)
    #: The largest body of an agent's request, in MB.
    max_request_mb: Annotated[float, POSITIVE] = 64.0
    #: Keyword arguments for the factory, for `gymnasium.make`, or for `env.agent`. With a dict of
    #: factories, they may be given under each one's name.
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: The names of a `gym:ID`'s actions: a list of all in order, or a dict of name to number. Null
    #: calls them by their numbers. With a dict of factories, they may be given under each one's
    #: name.
    actions: Any = None
    #: The most turns of the policy in an episode, or the most calls of an agent.
    max_turns: Count = 8
    #: The most tokens after the prompt, in a turn and all that it sees. Null allows each turn
    #: `rollout.max_tokens`, and 1,024 more.
    max_tokens: OptionalCount = None
    #: An episode ends if a turn would see more images from tools and the environment than this.
    #: An agent's call may have so many, and as many more as its row has.
    max_images: Natural = 32
    #: A turn sees at most this many of those images, `reset`'s too. The row's own stay. Null keeps
    #: all. Demonstrations are shown the same way.
    keep_images: Annotated[int | None, at_least(0)] = None
    #: When there are too many, the oldest so many go at once. More is faster.
    drop_images: Count = 1
    #: The text that takes a dropped image's place.
    dropped_image: str = "[image omitted]"
    #: How many of the images in a demonstration's prompt, counted from the last, stand for what
    #: `reset` gave. Null is as many as its next observation has, if that is a user's turn.
    reset_images: Annotated[int | None, at_least(0)] = None
    #: The deadline of one call of a tool or of an environment's method, and the most time
    #: between two calls of an agent.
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
        return bool(self.tools or self.factory or self.has_agent)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.command)

    @property
    def makes_prompts(self) -> bool:
        """Whether the user's code may write an episode's prompt, and give it a reward."""
        return bool(self.factory or self.has_agent)

    def images_to_drop(self, images: int) -> int:
        """How many of the oldest are left out, when the environment has given so many."""
        if self.keep_images is None or images <= self.keep_images:
            return 0
        return math.ceil((images - self.keep_images) / self.drop_images) * self.drop_images

    def refuse_unfit_for_agent(self) -> None:
        if not self.has_agent:
            return
        agent = "env.agent" if self.agent else "env.command"
        unused: dict[str, Any] = {"tools": self.tools, "factory": self.factory}
        unused |= {"command": self.command} if self.agent else {"kwargs": self.kwargs}
        for name, value in unused.items():
            require(f"env.{name}", value, not value, f"unset, since {agent} plays the episodes")
        trims = f"null, since {agent} chooses what each of its calls sees"
        require("env.keep_images", self.keep_images, self.keep_images is None, trims)

    def validate(self) -> None:
        self.refuse_unfit_for_agent()
        keep, drop = self.keep_images, self.drop_images
        if keep is None:
            require("env.drop_images", drop, drop == 1, "1, unless env.keep_images is set")
        else:
            fits = f"at most env.keep_images={keep}, or the newest image would go too"
            require("env.drop_images", drop, drop <= max(keep, 1), fits)
            fits = f"at most env.max_images={self.max_images}"
            require("env.keep_images", keep, keep <= self.max_images, fits)
        given = self.factory
        names = [*given.values()] if isinstance(given, dict) else [given] if given else []
        valid = all(isinstance(name, str) and ":" in name for name in names)
        forms = "file.py:Class or module:Class, or gym:ID, or a dict of them"
        require("env.factory", given, valid, forms)
        valid = isinstance(self.actions, list | dict | None)
        require("env.actions", self.actions, valid, "a list of names, or a dict of name to number")
        for name, amount in self.resources.items():
            require(f"env.resources.{name}", amount, 0 < amount < math.inf, "a number above 0")
