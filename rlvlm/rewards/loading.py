"""Turns the settings into named, weighted functions that another process can load."""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle

import rlvlm.rewards
from rlvlm.compat.cloudpickle import FileNamePickler
from rlvlm.errors import UserError
from rlvlm.plugins import load_function
from rlvlm.rewards.conventions import is_builtin
from rlvlm.rewards.detection import detect, parameters_of
from rlvlm.rewards.settings import RewardSettings

#: Functions or their names, given from Python in place of `reward.functions`.
Functions = Sequence[Callable[..., Any] | str] | None


@dataclass
class Reward:
    name: str
    function: Callable[..., Any]
    #: The function's spec or its pickle, from which `resolve` rebuilds it in another process.
    source: str | bytes
    weight: float
    convention: str
    reason: str
    kwargs: dict[str, Any] = field(default_factory=dict)


def load_rewards(settings: RewardSettings, functions: Functions) -> list[Reward]:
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
        function = resolve(entry) if isinstance(entry, str) else entry
        names = (_name(entry), *(f"{_name(entry)}_{count + 2}" for count in range(i)))
        name = next(name for name in names if all(reward.name != name for reward in rewards))
        source = entry if isinstance(entry, str) else _pickle(entry, name)
        weight = settings.weights[i] if settings.weights else 1.0
        stated = settings.conventions[i] if settings.conventions else "auto"
        convention, reason = detect(function, name) if stated == "auto" else (stated, "as stated")
        rewards.append(Reward(name, function, source, weight, convention, reason))
    _share_kwargs(settings.kwargs, rewards)
    return rewards


def resolve(source: str | bytes) -> Callable[..., Any]:
    if isinstance(source, bytes):
        return cloudpickle.loads(source)
    if source in rlvlm.rewards.__all__:
        return getattr(rlvlm.rewards, source)
    if ":" not in source:
        raise UserError(
            f"reward.functions: '{source}' should be file.py:name, module:name, or one of "
            f"{', '.join(rlvlm.rewards.__all__)}."
        )
    return load_function(source, "reward.functions")


def _name(entry: Callable | str) -> str:
    if isinstance(entry, str):
        return entry.rpartition(":")[2]
    if isinstance(entry, partial):
        return _name(entry.func)
    return getattr(entry, "__name__", type(entry).__name__).strip("<>")


def _pickle(function: Callable[..., Any], name: str) -> bytes:
    inner = function.func if isinstance(function, partial) else function
    module = sys.modules.get(getattr(inner, "__module__", ""))
    # A module that was loaded from a path can't be imported by name in another process.
    if module and module.__name__ != "__main__":
        package = module.__name__.partition(".")[0]
        if not any(finder.find_spec(package, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
    try:
        FileNamePickler(pickled := io.BytesIO()).dump(function)
        return pickled.getvalue()
    except Exception as error:
        raise UserError(
            f"reward.functions: {name} can't be sent to another process ({error}). "
            "Put it in a file and give it as file.py:name."
        ) from error


def _share_kwargs(kwargs: Mapping[str, Any], rewards: list[Reward]) -> None:
    by_name = {reward.name: reward for reward in rewards}
    own = {k: v for k, v in kwargs.items() if k in by_name and isinstance(v, Mapping)}
    for key, value in kwargs.items():
        if key not in own:
            _give(key, value, rewards, f"reward.kwargs.{key}")
    for name, arguments in own.items():
        for key, value in arguments.items():
            _give(key, value, [by_name[name]], f"reward.kwargs.{name}.{key}")


def _give(key: str, value: Any, rewards: list[Reward], setting: str) -> None:
    """Passes an option to the rewards that name it, or else to users' own with `**kwargs`."""
    takers = [reward for reward in rewards if key in parameters_of(reward.function)] or [
        reward
        for reward in rewards
        if not is_builtin(reward.function)
        and any(p.kind is p.VAR_KEYWORD for p in parameters_of(reward.function).values())
    ]
    if not takers:
        names = ", ".join(reward.name for reward in rewards)
        raise UserError(f"{setting}: '{key}' is not an argument of {names}.")
    for reward in takers:
        reward.kwargs[key] = value
