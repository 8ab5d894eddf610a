"""Says whether a group has anything left to learn, on rewards whose scale isn't known."""

import math
from collections.abc import Mapping, Sequence

from rlvlm.episode import Episode, Group
from rlvlm.rewards.loading import ENV_PART
from rlvlm.settings import EvalSettings
from rlvlm.trainer.logs.completions import graded_part


class BestScores:
    """A function doesn't declare its top score, so the best that the run has seen stands for it.

    A solved episode is correct, as `rlvlm eval` counts that, and has the best of every score that
    counts. Those are the graded part, and each weighted reward unless `eval.part` names the one
    that matters. An `eval.threshold` other than the default is the user's own word on what is
    good enough, and is then all that is asked.
    """

    def __init__(self, grading: EvalSettings, weights: Mapping[str, float]) -> None:
        self.grading = grading
        self.weights = {ENV_PART: 1.0} | {name: w for name, w in weights.items() if w}
        #: By the name of the score.
        self.best: dict[str, float] = {}
        #: The lowest graded score so far.
        self.lowest: float | None = None
        self._has_stated_threshold = grading.threshold != EvalSettings.threshold
        #: The graded part of the groups that were last observed. None is the total.
        self._part: str | None = None

    def observe(self, groups: Sequence[Group]) -> bool:
        """Gives whether a score beat the best, so that what seemed solved before was not."""
        episodes = [episode for group in groups for episode in group.episodes]
        parts = {name for episode in episodes for name in episode.reward_parts}
        self._part = graded_part(parts, self.grading) if parts else None
        if self._has_stated_threshold:
            return False
        # Until a higher score is seen, the threshold is taken as the top of the graded scale.
        self.best.setdefault(self._graded_name, self.grading.threshold)
        before = dict(self.best)
        for episode in filter(_is_scored, episodes):
            for name, score in self._scores(episode).items():
                self.best[name] = max(score, self.best.get(name, score))
            if (graded := self._graded(episode)) is not None:
                self.lowest = graded if self.lowest is None else min(graded, self.lowest)
        return any(not _reaches(score, self.best[name]) for name, score in before.items())

    def is_solved(self, group: Group) -> bool:
        """For a group that was just observed."""
        return all(map(self._is_best, group.episodes))

    def _is_best(self, episode: Episode) -> bool:
        graded = self._graded(episode)
        if not _is_scored(episode) or graded is None or graded < self.grading.threshold:
            return False
        if self._has_stated_threshold:
            return True
        if graded == self.lowest and graded > self.grading.threshold:
            return False  # The only score of an unknown scale may as well be its worst.
        scores = self._scores(episode)
        return all(_reaches(score, self.best[name]) for name, score in scores.items())

    def _scores(self, episode: Episode) -> dict[str, float]:
        """Those that must be at their best. Higher is better in each."""
        scores: dict[str, float] = {}
        if (graded := self._graded(episode)) is not None:
            scores[self._graded_name] = graded
        if self.grading.part is None:
            for name, weight in self.weights.items():
                if (value := episode.reward_parts.get(name)) is not None:
                    scores[name] = weight * value
        return scores

    def _graded(self, episode: Episode) -> float | None:
        return episode.reward_parts.get(self._part) if self._part else episode.reward

    @property
    def _graded_name(self) -> str:
        return f"graded {self._part or 'total'}"


def _is_scored(episode: Episode) -> bool:
    """A failed episode's reward is a penalty, and says nothing of the scale."""
    return episode.reward is not None and not episode.penalty_cause


def _reaches(score: float, best: float) -> bool:
    return score >= best or math.isclose(score, best, rel_tol=1e-6)
