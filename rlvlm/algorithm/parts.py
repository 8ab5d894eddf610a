"""Finds the advantage and the loss that the settings name, and gives them their options."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from rlvlm.algorithm.advantages import ADVANTAGES
from rlvlm.algorithm.losses import LOSSES
from rlvlm.errors import UserError, require
from rlvlm.plugins import files, load_function
from rlvlm.plugins.sources import read_sources
from rlvlm.settings.algorithm import AlgorithmSettings


def advantage_function(settings: AlgorithmSettings) -> partial[torch.Tensor]:
    function = _find("advantage", settings.advantage, ADVANTAGES, settings)
    return partial(function, **_named_by(function, settings.kwargs))


def loss_function(settings: AlgorithmSettings) -> partial[Any]:
    function = _find("loss", settings.loss, LOSSES, settings)
    clipping = {name: getattr(settings, name) for name in ("clip_low", "clip_high", "dual_clip")}
    return partial(function, **_named_by(function, clipping | settings.kwargs))


def try_parts(settings: AlgorithmSettings) -> None:
    """Calls both on made-up values, so that a mistake in a user's own shows before the run.

    The source of a user's own then travels with `settings`, so that a worker that starts later
    has this version too. It is no field, and so is never saved as a setting.
    """
    sources = vars(settings)["sources"] = {}
    for source in {spec.rpartition(":")[0] for spec in (settings.advantage, settings.loss)} - {""}:
        sources |= read_sources(source)
    advantage, loss = advantage_function(settings), loss_function(settings)
    if unused := settings.kwargs.keys() - advantage.keywords.keys() - loss.keywords.keys():
        raise UserError(
            f"algorithm.kwargs has {', '.join(sorted(unused))}, which neither "
            f"algorithm.advantage={settings.advantage} nor algorithm.loss={settings.loss} takes."
        )
    values, mask = -torch.arange(6.0).view(2, 3), torch.ones(2, 3, dtype=torch.bool)
    _try("advantage", "rewards, mask", lambda: advantage(values.double(), mask))
    arguments = "log_probs, old_log_probs, advantages, mask"
    _try("loss", arguments, lambda: loss(values, values, values[:, :1], mask))


def _try(part: str, arguments: str, call: Callable[[], Any]) -> None:
    expected = f"algorithm.{part} must take ({arguments}) and give a tensor shaped like the first"
    try:
        result = call()
    except Exception as error:
        raise UserError(f"{expected}, but it raised {type(error).__name__}: {error}") from error
    result = result[0] if part == "loss" and isinstance(result, tuple) else result
    if not isinstance(result, torch.Tensor) or result.shape != (2, 3):
        raise UserError(f"{expected}, but for shape (2, 3) it gave {result!r}.")


def _find(
    part: str, name: str, built_in: Mapping[str, Any], settings: AlgorithmSettings
) -> Callable[..., Any]:
    key = f"algorithm.{part}"
    require(key, name, name in built_in or ":" in name, f"{', '.join(built_in)} or file.py:name")
    files.keep(vars(settings).get("sources", {}))
    return built_in.get(name) or load_function(name, key)


def _named_by(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in options.items() if takes_all or name in parameters}
