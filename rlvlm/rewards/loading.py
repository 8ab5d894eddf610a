"""Turns the settings into named, weighted functions that another process can load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import rlvlm.rewards
from rlvlm.errors import UserError
from rlvlm.plugins.sending import home_of, name_of, pickled
from rlvlm.rewards.conventions import ONE_AT_A_TIME
from rlvlm.settings.reward import RewardSettings

#: Functions or their names, given from Python in place of `reward.functions`.
Functions = Sequence[Callable[..., Any] | str] | None
#: The reward part that an environment gives.
ENV_PART = "env"
JUDGE = "judge"
BUILT_IN = (*rlvlm.rewards.__all__, JUDGE)


@dataclass
class Reward:
    """The driver never imports the function. A reward process fills in what depends on it."""

    name: str
    #: The function's spec or its pickle.
    source: str | bytes
    weight: float
    convention: str
    #: For a function from Python, the module or script that defines it.
    home: str = ""
    #: As in `reward.scope`. None if it wasn't stated, which means `group`.
    scope: str | None = None
    reason: str = "as stated"
    is_async: bool = False
    #: Whether a trial has yet to show if it wants strings or message lists.
    undecided: bool = False
    #: Whether its signature means strings, and whether its code has the like of `c[0]["content"]`.
    declares_strings: bool = False
    indexes_a_message: bool = False
    #: Of the source of a user's file or module, and of what that imports.
    digest: str | None = None
    #: Those of `extras` that it names.
    wanted: set[str] = field(default_factory=set)

    @property
    def is_independent(self) -> bool:
        """Whether each completion has a call of its own."""
        return self.convention in ONE_AT_A_TIME or self.source == JUDGE

    @property
    def module(self) -> str:
        """The first half of `file.py:name` or `module:name`. Empty if it wasn't given so."""
        return self.source.rpartition(":")[0] if isinstance(self.source, str) else ""

    def describe(self) -> str:
        text = f"{self.name}: weight {self.weight:g}, {self.convention} convention ({self.reason})"
        if self.is_independent or self.source in BUILT_IN:
            return text
        return f"{text}, called once for each {self.scope or 'group'}"

    @property
    def may_want_the_step(self) -> bool:
        """Other trainers would give it a whole batch, and its user hasn't said what it needs."""
        return not (self.scope or self.is_independent or self.source in BUILT_IN)


def list_rewards(
    settings: RewardSettings, functions: Functions, beside_env: bool = False, needed: bool = True
) -> list[Reward]:
    """`beside_env` says that an environment gives a reward of its own."""
    given = settings.functions if functions is None else functions
    if needed and not (given or beside_env):
        raise UserError("reward.functions: give at least one function, an env.factory or an agent.")
    lists: dict[str, list[Any]]
    lists = {"weights": settings.weights, "conventions": settings.conventions}
    for key, values in (lists | {"scope": settings.scope}).items():
        if values and len(values) != len(given):
            raise UserError(
                f"reward.{key}: {len(values)} given for {len(given)} functions. Give one for each."
            )
    rewards: list[Reward] = []
    for i, entry in enumerate(given):
        if not isinstance(entry, str) and not callable(entry):
            raise UserError(f"reward.functions: {entry!r} is neither a function nor a name.")
        if isinstance(entry, str) and ":" not in entry and entry not in BUILT_IN:
            raise UserError(
                f"reward.functions: '{entry}' should be file.py:name, module:name, or one of "
                f"{', '.join(BUILT_IN)}."
            )
        names = (name_of(entry), *(f"{name_of(entry)}_{count + 2}" for count in range(i + 1)))
        taken = [reward.name for reward in rewards] + [ENV_PART] * beside_env
        name = next(name for name in names if name not in taken)
        source = entry if isinstance(entry, str) else pickled(entry, "reward.functions", name)
        weight = settings.weights[i] if settings.weights else 1.0
        convention = settings.conventions[i] if settings.conventions else "auto"
        scope = settings.scope[i] if settings.scope else None
        rewards.append(Reward(name, source, weight, convention, home_of(entry), scope))
    return rewards
