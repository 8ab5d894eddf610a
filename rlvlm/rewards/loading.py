"""Turns the settings into named, weighted functions that another process can load."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import cloudpickle

import rlvlm.rewards
from rlvlm.compat.cloudpickle import dumps
from rlvlm.errors import UserError
from rlvlm.plugins.sources import is_library
from rlvlm.rewards.settings import RewardSettings

#: Functions or their names, given from Python in place of `reward.functions`.
Functions = Sequence[Callable[..., Any] | str] | None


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
    reason: str = "as stated"
    is_async: bool = False
    #: Whether it may yet turn out to want message lists, and whether its signature denies that.
    undecided: bool = False
    declares_strings: bool = False
    #: Of the source of a user's file or module, and of what that imports.
    digest: str | None = None

    @property
    def module(self) -> str:
        """The first half of `file.py:name` or `module:name`. Empty if it wasn't given so."""
        return self.source.rpartition(":")[0] if isinstance(self.source, str) else ""

    def describe(self) -> str:
        return f"{self.name}: weight {self.weight:g}, {self.convention} convention ({self.reason})"


def list_rewards(settings: RewardSettings, functions: Functions) -> list[Reward]:
    given = settings.functions if functions is None else functions
    if not given:
        raise UserError("reward.functions: give at least one function.")
    for key, values in (("weights", settings.weights), ("conventions", settings.conventions)):
        if values and len(values) != len(given):
            raise UserError(
                f"reward.{key}: {len(values)} given for {len(given)} functions. Give one for each."
            )
    rewards: list[Reward] = []
    for i, entry in enumerate(given):
        if not isinstance(entry, str) and not callable(entry):
            raise UserError(f"reward.functions: {entry!r} is neither a function nor a name.")
        if isinstance(entry, str) and ":" not in entry and entry not in rlvlm.rewards.__all__:
            raise UserError(
                f"reward.functions: '{entry}' should be file.py:name, module:name, or one of "
                f"{', '.join(rlvlm.rewards.__all__)}."
            )
        names = (_name(entry), *(f"{_name(entry)}_{count + 2}" for count in range(i)))
        name = next(name for name in names if all(reward.name != name for reward in rewards))
        source = entry if isinstance(entry, str) else _pickle(entry, name)
        weight = settings.weights[i] if settings.weights else 1.0
        convention = settings.conventions[i] if settings.conventions else "auto"
        rewards.append(Reward(name, source, weight, convention, _home(entry)))
    return rewards


def _name(entry: Callable | str) -> str:
    if isinstance(entry, str):
        return entry.rpartition(":")[2].rpartition(".")[2]
    if isinstance(entry, partial):
        return _name(entry.func)
    return getattr(entry, "__name__", type(entry).__name__).strip("<>")


def _module(function: Callable[..., Any]) -> ModuleType | None:
    inner = function.func if isinstance(function, partial) else function
    return sys.modules.get(getattr(inner, "__module__", ""))


def _home(entry: Callable | str) -> str:
    module = None if isinstance(entry, str) else _module(entry)
    file = getattr(module, "__file__", None)
    if not module or not file or is_library(file) or module.__name__.startswith("rlvlm."):
        return ""
    return file if module.__name__ == "__main__" else module.__name__


def _pickle(function: Callable[..., Any], name: str) -> bytes:
    module = _module(function)
    # A module that was loaded from a path can't be imported by name in another process.
    if module and module.__name__ != "__main__":
        package = module.__name__.partition(".")[0]
        if not any(finder.find_spec(package, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
    try:
        return dumps(function)
    except Exception as error:
        raise UserError(
            f"reward.functions: {name} can't be sent to another process ({error}). "
            "Put it in a file and give it as file.py:name."
        ) from error
