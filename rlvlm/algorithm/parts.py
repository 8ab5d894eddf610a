"""Finds the advantage and the loss that the settings name, and gives them their options."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rlvlm.algorithm.advantages import ADVANTAGES
from rlvlm.algorithm.losses import LOSSES
from rlvlm.errors import UserError, require
from rlvlm.plugins import files, load_function
from rlvlm.plugins.sources import Sources, read_sources
from rlvlm.settings.algorithm import AlgorithmSettings


@dataclass(frozen=True)
class Loss:
    """One that replaces `algorithm.loss` for a call, in a form that a worker can load."""

    #: As in `algorithm.loss`. For a function from Python it is only a label.
    name: str
    pickled: bytes | None = None
    sources: Sources = field(default_factory=dict)


def advantage_function(settings: AlgorithmSettings) -> partial[torch.Tensor]:
    function = _find("algorithm.advantage", settings.advantage, ADVANTAGES)
    return partial(function, **_named_by(function, settings.kwargs))


def loss_function(settings: AlgorithmSettings, loss: Loss | None = None) -> partial[Any]:
    if loss is None:
        function = _find("algorithm.loss", settings.loss, LOSSES)
    elif loss.pickled:
        function = pickle.loads(loss.pickled)
    else:
        files.keep(loss.sources)
        function = _find("loss", loss.name, LOSSES)
    clipping = {name: getattr(settings, name) for name in ("clip_low", "clip_high", "dual_clip")}
    return partial(function, **_named_by(function, clipping | settings.kwargs))


def sources_of(*specs: str) -> Sources:
    """The files behind those that are `file.py:name` or `module:name`."""
    sources: Sources = {}
    for source in {spec.rpartition(":")[0] for spec in specs} - {""}:
        sources |= read_sources(source)
    return sources


def try_parts(settings: AlgorithmSettings) -> Sources:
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
    rewards, mask = -torch.arange(6.0).view(2, 3).double(), torch.ones(2, 3, dtype=torch.bool)
    _try("algorithm.advantage", "rewards, mask", lambda: advantage(rewards, mask))
    try_loss("algorithm.loss", loss)
    return sources


def try_loss(key: str, loss: Callable[..., Any]) -> None:
    values, mask = -torch.arange(6.0).view(2, 3), torch.ones(2, 3, dtype=torch.bool)

    def per_token() -> Any:
        result = loss(values, values, values[:, :1], mask)
        return result[0] if isinstance(result, tuple) else result

    _try(key, "log_probs, old_log_probs, advantages, mask", per_token)


def _try(key: str, arguments: str, call: Callable[[], Any]) -> None:
    expected = f"{key} must take ({arguments}) and give a tensor shaped like the first"
    try:
        result = call()
    except Exception as error:
        raise UserError(f"{expected}, but it raised {type(error).__name__}: {error}") from error
    if not isinstance(result, torch.Tensor) or result.shape != (2, 3):
        raise UserError(f"{expected}, but for shape (2, 3) it gave {result!r}.")


def _find(key: str, name: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
    require(key, name, name in built_in or ":" in name, f"{', '.join(built_in)} or file.py:name")
    return built_in.get(name) or load_function(name, key)


def _named_by(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in options.items() if takes_all or name in parameters}
