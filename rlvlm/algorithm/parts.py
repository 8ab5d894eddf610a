"""Finds the advantage and the loss that the settings name, and gives them their options."""

import inspect
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from os.path import abspath
from typing import Any

import torch

from rlvlm.algorithm.advantages import ADVANTAGES
from rlvlm.algorithm.losses import LOSSES
from rlvlm.errors import UserError, require
from rlvlm.plugins import files, load_function
from rlvlm.plugins.signatures import parameters_of
from rlvlm.plugins.sources import Sources, is_library, read_sources
from rlvlm.settings.algorithm import AlgorithmSettings

#: What a user's function gets, beside its positional arguments, if it has a parameter of that name.
LOSS_INPUTS = ("entropy", "ref_log_probs", "teacher_log_probs", "rollout_log_probs")
ADVANTAGE_INPUTS = (
    "lengths",
    "reward_parts",
    "reward_weights",
    "turn_rewards",
    "turn_mask",
    "columns",
)


@dataclass(frozen=True)
class Loss:
    """One that replaces `algorithm.loss` for a call, in a form that a worker can load."""

    #: As in `algorithm.loss`. For a function from Python it is only a label.
    name: str
    pickled: bytes | None = None
    sources: Sources = field(default_factory=dict)
    #: The driver's, where the libraries that a pickled function uses may be.
    import_path: tuple[str, ...] = field(default_factory=lambda: tuple(map(abspath, sys.path)))


def advantage_function(settings: AlgorithmSettings) -> partial[torch.Tensor]:
    function = _find("algorithm.advantage", settings.advantage, ADVANTAGES)
    return partial(function, **_named_by(function, settings.kwargs))


def loss_function(settings: AlgorithmSettings, loss: Loss | None = None) -> partial[Any]:
    if loss is None:
        function = _find("algorithm.loss", settings.loss, LOSSES)
    elif loss.pickled:
        sys.path += [entry for entry in loss.import_path if entry not in sys.path]
        function = pickle.loads(loss.pickled)
    else:
        files.keep(loss.sources)
        function = _find("loss", loss.name, LOSSES)
    clipping = {name: getattr(settings, name) for name in ("clip_low", "clip_high", "dual_clip")}
    return partial(function, **_named_by(function, clipping | settings.kwargs))


def inputs_named(function: partial[Any], names: Sequence[str]) -> list[str]:
    """Those of the names that it has as parameters, unless `algorithm.kwargs` gives them values."""
    parameters = parameters_of(function.func)
    return [name for name in names if name in parameters and name not in function.keywords]


def loss_inputs(settings: AlgorithmSettings, loss: Loss | None = None) -> list[str]:
    return inputs_named(loss_function(settings, loss), LOSS_INPUTS)


def needs_reference(settings: AlgorithmSettings, loss: Loss | None = None) -> bool:
    return settings.kl_coef > 0 or "ref_log_probs" in loss_inputs(settings, loss)


def describe_error(error: Exception) -> str:
    """With the place of the last line that ran, if that is in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if not is_library(frame.filename)] or frames
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error}"


def sources_of(*specs: str) -> Sources:
    """The files behind those that are `file.py:name` or `module:name`."""
    sources: Sources = {}
    for source in {spec.rpartition(":")[0] for spec in specs} - {""}:
        sources |= read_sources(source)
    return sources


def try_parts(settings: AlgorithmSettings, has_teacher: bool) -> Sources:
    """Calls both on made-up values, so that a mistake in a user's own shows before the run.

    Gives the source that it tried, so that a worker that starts later has this version too.
    """
    sources = sources_of(settings.advantage, settings.loss)
    if sources:
        files.keep(sources)
    advantage, loss = advantage_function(settings), loss_function(settings)
    if unused := settings.kwargs.keys() - advantage.keywords.keys() - loss.keywords.keys():
        raise UserError(
            f"algorithm.kwargs has {', '.join(sorted(unused))}, which neither "
            f"algorithm.advantage={settings.advantage} nor algorithm.loss={settings.loss} takes."
        )
    _try_advantage(advantage)
    try_loss("algorithm.loss", loss, has_teacher)
    return sources


def try_loss(key: str, loss: partial[Any], has_teacher: bool) -> None:
    values, mask = -torch.arange(6.0).view(2, 3), torch.ones(2, 3, dtype=torch.bool)
    named = dict.fromkeys(inputs_named(loss, LOSS_INPUTS), values)
    if "teacher_log_probs" in named and not has_teacher:
        raise UserError(f"{key} names teacher_log_probs, but teacher.path is not set.")
    if "entropy" in named:
        named["entropy"] = -values

    def per_token() -> Any:
        result = loss(values, values, values[:, :1], mask, **named)
        return result[0] if isinstance(result, tuple) else result

    _try(key, "log_probs, old_log_probs, advantages, mask", LOSS_INPUTS, per_token)


def _try_advantage(advantage: partial[torch.Tensor]) -> None:
    rewards, mask = -torch.arange(6.0).view(2, 3).double(), torch.ones(2, 3, dtype=torch.bool)
    turn_rewards = rewards[..., None].repeat(1, 1, 4) / 4
    made_up = {"lengths": 1 - rewards, "turn_rewards": turn_rewards}
    made_up["turn_mask"] = torch.ones(2, 3, 4, dtype=torch.bool)
    named = {name: made_up.get(name) for name in inputs_named(advantage, ADVANTAGE_INPUTS)}

    def per_episode() -> Any:
        if not named.keys() <= made_up.keys():  # Parts and columns can't be made up.
            inspect.signature(advantage).bind(rewards, mask, **named)
            return rewards
        result = advantage(rewards, mask, **named)
        return result[..., 0] if getattr(result, "shape", None) == turn_rewards.shape else result

    _try("algorithm.advantage", "rewards, mask", ADVANTAGE_INPUTS, per_episode)


def _try(key: str, arguments: str, inputs: Sequence[str], call: Callable[[], Any]) -> None:
    expected = f"{key} must take ({arguments}) and give a tensor shaped like the first"
    others = f"After those, it may name {', '.join(inputs)} and the keys of algorithm.kwargs."
    try:
        result = call()
    except Exception as error:
        raise UserError(
            f"{expected}, but it raised {type(error).__name__}: {error}. {others}"
        ) from error
    if not isinstance(result, torch.Tensor) or result.shape != (2, 3):
        raise UserError(f"{expected}, but for shape (2, 3) it gave {result!r}.")


def _find(key: str, name: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
    require(key, name, name in built_in or ":" in name, f"{', '.join(built_in)} or file.py:name")
    return built_in.get(name) or load_function(name, key)


def _named_by(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in options.items() if takes_all or name in parameters}
