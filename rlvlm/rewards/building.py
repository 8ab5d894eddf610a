"""In a reward process: imports each function, gives it its options and finds its convention."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import rlvlm.rewards
from rlvlm.errors import UserError
from rlvlm.plugins import load_function
from rlvlm.plugins.signatures import parameters_of, takes_any
from rlvlm.redaction import remember_secrets
from rlvlm.rewards import peers
from rlvlm.rewards.conventions import Caller, is_builtin
from rlvlm.rewards.detection import declares_strings, detect
from rlvlm.rewards.judge import Judge
from rlvlm.rewards.judge_settings import judges_among
from rlvlm.rewards.loading import JUDGE, Reward
from rlvlm.rewards.trial import mentions_content


@dataclass
class _Found:
    reward: Reward
    function: Callable[..., Any]
    #: The class to instantiate, if the function is a method that needs an instance, and its name.
    owner: type | None = None
    method: str = "__call__"
    options: dict[str, Any] = field(default_factory=dict)

    def parameters(self) -> dict[str, inspect.Parameter]:
        return (parameters_of(self.owner) if self.owner else {}) | parameters_of(self.function)

    def takes_any(self) -> bool:
        parameters = self.parameters()
        has_args = self.owner is not None and "args" in parameters
        return has_args or (takes_any(parameters) and not is_builtin(self.function))


def build(rewards: list[Reward], kwargs: Mapping[str, Any]) -> list[Caller]:
    """Also completes each of `rewards`."""
    remember_secrets(kwargs)
    judges, callers = judges_among(rewards, kwargs), dict[str, Caller]()
    for reward in (reward for reward in rewards if reward.name in judges):
        callers[reward.name] = Judge(reward.name, judges[reward.name])
        reward.convention, reward.reason, reward.is_async = "native", "it is built in", True
        reward.wanted = callers[reward.name].wanted
    every = [_find(reward) for reward in rewards if reward.source != JUDGE]
    _share({key: value for key, value in kwargs.items() if key not in judges}, every)
    for found in every:
        caller = _instantiate(found) if found.owner else Caller(found.function, found.options)
        reward, function = found.reward, caller.function
        reward.is_async = any(map(inspect.iscoroutinefunction, (function, found.function)))
        reward.wanted = caller.wanted
        if reward.convention == "auto" and found.owner and peers.is_orm(found.owner):
            reward.convention, reward.reason = "ms_swift", "it is an ORM"
        elif reward.convention == "auto":
            reward.convention, reward.reason = detect(function, reward.name)
            reward.declares_strings = declares_strings(function) or bool(found.owner)
            if reward.convention in ("native", "trl") and not is_builtin(function):
                has_content, reward.indexes_a_message = mentions_content(function)
                # Many published functions are annotated `list[str]`, and read messages.
                reward.undecided = has_content or not reward.declares_strings
            if reward.convention == "native" and found.owner and found.method == "__call__":
                reward.convention, reward.reason = "ms_swift", "it is a class"
        callers[reward.name] = caller
    for reward in rewards:
        if reward.scope == "step" and reward.is_independent:
            raise UserError(
                f"reward.scope: {reward.name} takes one completion at a time, so it can't be given "
                "a whole step. Set its scope to group."
            )
    return [callers[reward.name] for reward in rewards]


def _find(reward: Reward) -> _Found:
    if isinstance(reward.source, bytes):
        function = pickle.loads(reward.source)
    elif ":" in reward.source:
        function = load_function(reward.source, "reward.functions")
    else:
        function = getattr(rlvlm.rewards, reward.source)
    if isinstance(function, type) and any("__call__" in vars(base) for base in function.__mro__):
        return _Found(reward, function.__call__, function)
    name = reward.source.rpartition(":")[2] if isinstance(reward.source, str) else ""
    if "." in name and list(parameters_of(function))[:1] == ["self"]:
        owner, _, method = f"{reward.module}:{name}".rpartition(".")
        kind = load_function(owner, "reward.functions")
        if isinstance(kind, type):
            return _Found(reward, function, kind, method)
    return _Found(reward, function)


def _instantiate(found: _Found) -> Caller:
    """The constructor gets the options that it names, and all of them in `args`, as in ms-swift."""
    assert found.owner
    name, options = found.reward.name, found.options
    constructor, method = parameters_of(found.owner), parameters_of(found.function)
    for_constructor = {key: value for key, value in options.items() if key in constructor}
    rest = {
        key: value for key, value in options.items() if key not in for_constructor or key in method
    }
    if not takes_any(method):
        rest = {key: value for key, value in rest.items() if key in method}
    if "args" in constructor and constructor["args"].kind is not inspect.Parameter.VAR_POSITIONAL:
        for_constructor.setdefault("args", peers.Arguments(options))
    elif takes_any(constructor):
        for_constructor |= {key: value for key, value in options.items() if key not in method}
    try:
        if "tokenizer" in constructor and peers.is_orm(found.owner):
            for_constructor["tokenizer"] = _tokenizer(for_constructor.get("tokenizer"))
        instance = found.owner(**for_constructor)
    except Exception as error:
        raise UserError(
            f"reward.functions: making an instance for {name} failed with {type(error).__name__}: "
            f"{error}. Its options come from reward.kwargs.{name}."
        ) from error
    function = instance if found.method == "__call__" else getattr(instance, found.method)
    return Caller(function, rest)


def _tokenizer(given: Any) -> Any:
    if given is None:
        raise ValueError("it needs the option tokenizer, a model's folder or Hub id")
    if not isinstance(given, str):
        return given
    from transformers import AutoTokenizer  # Here, since it takes seconds.

    return AutoTokenizer.from_pretrained(given)


def _share(kwargs: Mapping[str, Any], every: list[_Found]) -> None:
    by_name = {found.reward.name: found for found in every}
    by_function = {k: v for k, v in kwargs.items() if k in by_name and isinstance(v, Mapping)}
    for key, value in kwargs.items():
        if key not in by_function:
            _give(key, value, every, f"reward.kwargs.{key}")
    for name, arguments in by_function.items():
        for key, value in arguments.items():
            _give(key, value, [by_name[name]], f"reward.kwargs.{name}.{key}")


def _give(key: str, value: Any, every: list[_Found], setting: str) -> None:
    """Passes an option to the rewards that name it, or else to users' own that take any."""
    naming = [found for found in every if key in found.parameters()]
    takers = naming or [found for found in every if found.takes_any()]
    if not takers:
        names = ", ".join(found.reward.name for found in every) or "any function"
        raise UserError(f"{setting}: '{key}' is not an argument of {names}.")
    for found in takers:
        found.options[key] = value
