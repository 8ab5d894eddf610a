"""Checks what a loop gives to a session, so that a mistake raises UserError before any work."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any

import cloudpickle

from rlvlm.algorithm.losses import LOSSES
from rlvlm.algorithm.parts import Loss, loss_function, sources_of, try_loss
from rlvlm.episode import Episode, Group
from rlvlm.errors import UserError, require
from rlvlm.plugins.sending import label_of, pickled_by_value
from rlvlm.settings import Sampling, Settings
from rlvlm.settings.limits import check_limits
from rlvlm.workers.training.engine import TrainingSetup

AGGREGATIONS = ("token_mean", "sequence_mean", "constant", "sum")
#: These divide by the probability with which a token was sampled.
_RATIO_LOSSES = LOSSES.keys() - {"likelihood"}


def listed(name: str, items: Any, about: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UserError(f"{name} is {items!r:.60}, but must be a list of {about}.")
    if not (items := list(items)):
        raise UserError(f"{name} is empty.")
    return items


def checked_groups(groups: Any) -> list[Group]:
    groups = listed("groups", groups, "groups from sample or demonstrate")
    for number, group in enumerate(groups):
        if not isinstance(group, Group):
            raise UserError(
                f"groups[{number}] is {group!r:.60}, not a group from sample or demonstrate."
            )
        if not (group.episodes and all(isinstance(episode, Episode) for episode in group.episodes)):
            raise UserError(f"groups[{number}].episodes must be a list of one episode or more.")
        for index, episode in enumerate(group.episodes):
            if episode.reward is not None:
                name = f"groups[{number}].episodes[{index}].reward"
                episode.reward = finite_number(name, episode.reward)
    if not any(episode.segments for group in groups for episode in group.episodes):
        raise UserError("Every episode of these groups failed before its first turn.")
    if len({group.sampling is None for group in groups}) > 1:
        raise UserError(
            "groups has both samples and demonstrations. Give each kind a call of its own."
        )
    return groups


def require_trainable(groups: list[Group], actor: TrainingSetup, loss: str, step: int) -> None:
    """The actor's log-probs must be those of the distribution that was sampled, or be corrected."""
    for number, group in enumerate(groups):
        if group.sampling and not is_trainable(group.sampling, actor):
            raise UserError(
                f"groups[{number}] was sampled with another temperature, top_p, top_k or min_p "
                "than the actor computes with, so it can't be trained on. Set those under rollout."
            )
        is_stale = any(e.version is not None and e.version < step for e in group.episodes)
        if is_stale and loss in _RATIO_LOSSES:
            correction = actor.algorithm.rollout_correction
            needed = "token or sequence, for old samples"
            require("algorithm.rollout_correction", correction, correction != "none", needed)


def is_trainable(sampling: Sampling, actor: TrainingSetup) -> bool:
    return (sampling.temperature, sampling.truncation) == (actor.temperature, actor.truncation)


def checked_sampling(settings: Settings, n: int | None, changes: dict[str, Any]) -> Sampling:
    known = [field.name for field in fields(Sampling)]
    if unknown := sorted(changes.keys() - known):
        raise UserError(f"sample takes no {unknown[0]}. It takes {', '.join(known)}.")
    changes = {name: value for name, value in (changes | {"n": n}).items() if value is not None}
    for name, value in changes.items():
        kind: Any = {"stop": str | list | tuple, "ignore_eos": bool}.get(name, Real)
        kind = Integral if name in ("n", "top_k", "max_tokens") else kind
        require(name, repr(value), isinstance(value, kind), f"like rollout.{name}")
    if isinstance(stop := changes.get("stop"), str | tuple):
        changes["stop"] = [stop] if isinstance(stop, str) else [*stop]
    if changes.get("temperature") == 0:
        greedy = "1, or temperature=0 would repeat one greedy completion"
        require("n", n, changes.setdefault("n", 1) == 1, greedy)
    sampling = replace(settings.rollout.train_sampling, **changes)
    check_limits(sampling)
    most = settings.rollout.longest_completion
    fits = f"at most {most}, which the engines were started for (rollout.max_tokens)"
    require("max_tokens", sampling.max_tokens, (sampling.max_tokens or 0) <= most, fits)
    return sampling


class Losses:
    """Makes the `Loss` for each name or function that a loop gives."""

    def __init__(self, settings: Settings) -> None:
        self._algorithm, self._has_teacher = settings.algorithm, bool(settings.teacher.path)
        #: A file is read once, so an edit doesn't change a run that is under way.
        self._by_name: dict[str, Loss] = {}

    def checked(self, loss: str | Callable[..., Any] | None) -> Loss | None:
        if loss is None:
            return None
        if isinstance(loss, str):
            if loss not in self._by_name:
                self._by_name[loss] = self._tried(Loss(loss, sources=sources_of(loss)))
            return self._by_name[loss]
        require("loss", f"{loss!r:.60}", callable(loss), "a name or a function")
        return self._tried(Loss(label_of(loss), pickled_by_value(loss, "loss")))

    def _tried(self, loss: Loss) -> Loss:
        try_loss("loss", loss_function(self._algorithm, loss), self._has_teacher)
        return loss


def checked_metrics(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise UserError(f"metrics is {metrics!r:.60}, but must be a dict of numbers.")
    return {
        str(name): value if type(value) is int else _number(f"metrics[{name!r}]", value)
        for name, value in metrics.items()
        if name != "step" and value is not None
    }


def pickled_state(state: Any) -> bytes:
    try:
        return b"" if state is None else cloudpickle.dumps(state)
    except Exception as error:
        raise UserError(f"The state can't be saved, since it can't be pickled: {error}") from error


def checked_weights(weights: Any, settings: Settings) -> list[float]:
    if not (entries := len(settings.data.weights or ())):
        raise UserError(
            "set_weights needs data.weights, with a number for each entry of data.train."
        )
    given = enumerate(listed("weights", weights, "numbers"))
    numbers = [finite_number(f"weights[{index}]", weight) for index, weight in given]
    is_valid = len(numbers) == entries and min(numbers) >= 0 and any(numbers)
    require("weights", numbers, is_valid, f"{entries} numbers of 0 or more, and not all 0")
    return numbers


def finite_number(name: str, value: Any) -> float:
    number = _number(name, value)
    require(name, value, math.isfinite(number), "finite")
    return number


def _number(name: str, value: Any) -> float:
    """Python's numbers, and the scalars of NumPy and torch."""
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UserError(f"{name} is {value!r:.60}, not a number.")
