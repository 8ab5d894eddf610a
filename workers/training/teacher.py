"""The teacher's ranks, which score the student's tokens behind their own form of each prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict

from rlvlm.batch import by_episode, collate, set_tokens
from rlvlm.episode import Episode, Group, Segment
from rlvlm.settings import ModelSettings
from rlvlm.workers.training.group import LogProbs, TrainingGroup


class TeacherGroup(TrainingGroup):
    def start_frozen(
        self, batch: TensorDict, groups: Sequence[Group], apart: bool = False
    ) -> LogProbs:
        """An image may take another number of tokens here, so values go back by sampled token."""
        views = [(number, view) for number, group in enumerate(groups) for view in _views(group)]
        seen = collate([view for _, view in views])
        pending = super().start_frozen(seen, groups, apart)

        def merge(results: list[Any]) -> torch.Tensor:
            set_tokens(seen, "teacher_log_probs", pending.merge(results))
            pairs = zip(views, by_episode(seen, "teacher_log_probs"), strict=True)
            found = {
                (number, index): values[torch.from_numpy(view.episodes[index].sampled)]
                for (number, view), own in pairs
                for index, values in enumerate(own)
                if len(values)
            }
            sampled = batch["sampled"].values()
            in_order = torch.cat([found[place] for place in sorted(found)])
            return torch.zeros(len(sampled)).masked_scatter(sampled, in_order)

        return LogProbs(pending.calls, merge)

    def takes_features_of(self, model: ModelSettings) -> bool:
        return True  # It reads only the twins.


def _views(group: Group) -> list[Group]:
    """One for each prompt that its episodes have. In each, the other episodes are absent."""
    views: dict[int, Group] = {}
    for index, episode in enumerate(group.episodes):
        if episode.segments:
            segments = [own if own.sampled else _twin(own) for own in episode.segments]
            # Where `reset` made the prompts differ, an episode's first twin is its whole prompt.
            prompt = _twin(group.prompt) if segments[0].sampled else segments.pop(0)
            blank = replace(group, prompt=prompt, episodes=[Episode([]) for _ in group.episodes])
            views.setdefault(id(prompt), blank).episodes[index] = Episode(segments)
    return list(views.values())


def _twin(segment: Segment) -> Segment:
    assert segment.twin
    return segment.twin
