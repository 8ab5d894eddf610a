"""Notices the common ways in which a run stops learning, and says what to change."""

from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from rlvlm.settings import Settings

#: Steps that a figure is averaged over, so that one odd batch raises no alarm.
WINDOW = 5


def missing_signal(line: Mapping[str, Any]) -> str | None:
    """Why a step learnt nothing from its data. A KL or entropy term may still have a gradient."""
    if line.get("grad_norm") == 0:
        return "no gradient"
    is_rewarded = line.get("reward/mean") is not None and "distill/kl" not in line
    return "no advantage" if is_rewarded and line.get("groups/no_advantage") == 1 else None


def no_gradient_warning(lines: Iterable[Mapping[str, Any]]) -> str | None:
    """For a whole run, however short."""
    steps = [line for line in lines if "grad_norm" in line]
    if not (steps and all(map(missing_signal, steps))):
        return None
    if not all(line.get("groups/no_advantage", line.get("groups/constant")) == 1 for line in steps):
        return "This run had no gradient in any step, so it has learnt nothing. Look at its loss."
    return (
        "This run had no gradient from its rewards in any step, so it has learnt nothing from "
        "them: every advantage was 0, as when all completions of a prompt get the same reward. "
        "The task may be too easy or too hard, or the reward broken. Look at the report's groups."
    )


class Advisor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._first: list[Mapping[str, Any]] = []
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=WINDOW)
        self._said: set[str] = set()

    def observe(self, line: Mapping[str, Any]) -> list[str]:
        """Takes each line of metrics in turn. Each warning is given once in a run."""
        if not line["step"] or "groups/constant" not in line:  # Demonstrations have none.
            return []
        self._first = [*self._first, line][:WINDOW]
        self._recent.append(line)
        found = self._findings() if len(self._recent) == WINDOW else {}
        new = [text for name, text in found.items() if name not in self._said]
        self._said |= found.keys()
        return new

    def _findings(self) -> dict[str, str]:
        rollout, found = self.settings.rollout, {}
        constant = self._means("groups/constant")[1]
        if constant >= 0.9 and not self.settings.teacher.path:
            found["constant"] = (
                f"In {constant:.0%} of recent groups every completion got the same reward, so "
                "they teach nothing. The task may be too easy or too hard, or the reward broken. "
                "Raise rollout.n or rollout.temperature, or set algorithm.dynamic_sampling_rounds."
            )
        if (truncated := self._means("length/truncated")[1]) > 0.5 and not rollout.ignore_eos:
            found["truncated"] = (
                f"{truncated:.0%} of recent completions were cut off before they ended. "
                f"Raise rollout.max_tokens from {rollout.max_tokens}"
                + (", or env.max_tokens." if self.settings.env.is_used else ".")
            )
        first, recent = self._means("entropy")
        if recent < first / 5:
            found["entropy"] = (
                f"Entropy has fallen from {first:.2g} to {recent:.2g}, so the model barely "
                "explores. Unless the task is solved, lower actor.lr or raise "
                "algorithm.entropy_coef."
            )
        first, recent = self._means("mismatch/mean_abs")
        if recent > max(3 * first, 1e-3):
            stale = ", set trainer.max_staleness=0" if self.settings.trainer.max_staleness else ""
            found["mismatch"] = (
                f"The gap between the rollout's and the actor's log-probs has grown from "
                f"{first:.1e} to {recent:.1e}, which often comes before a collapse. "
                f"Lower actor.lr{stale}, or use algorithm.rollout_correction=sequence."
            )
        return found

    def _means(self, metric: str) -> tuple[float, float]:
        """Over the first steps, and over the latest."""
        windows = self._first, self._recent
        first, recent = (fmean(line.get(metric) or 0 for line in lines) for lines in windows)
        return first, recent
