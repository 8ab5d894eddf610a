"""The teacher's ranks, which score the student's tokens behind their own form of each prompt."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict

from rlvlm.batch import by_episode, collate, set_tokens
from rlvlm.episode import Episode, Group, Segment
from rlvlm.models.ends import SharedEnds
from rlvlm.settings import ModelSettings
from rlvlm.workers.training.client import TrainingClient

#: The log-prob of an end of the teacher's at which the student goes on. Its probability has gone to
#: the student's ends, and -inf would be no use as an advantage.
UNHEEDED_END = -20.0


class TeacherClient(TrainingClient):
    async def frozen_log_probs(
        self, batch: TensorDict, groups: Sequence[Group], isolate_groups: bool = False
    ) -> torch.Tensor:
        """An image may take another number of tokens here, so values go back by sampled token."""
        ends = self.setup.ends
        views = [(n, view) for n, group in enumerate(groups) for view in _views(group, ends)]
        viewed = collate([view for _, view in views])
        set_tokens(
            viewed,
            "teacher_log_probs",
            await self.log_probs(viewed, True, isolate_groups=isolate_groups),
        )
        by_view = zip(views, by_episode(viewed, "teacher_log_probs"), strict=True)
        by_place = {
            (number, index): values[torch.from_numpy(view.episodes[index].sampled_mask)]
            for (number, view), episodes in by_view
            for index, values in enumerate(episodes)
            if len(values)
        }
        sampled = batch["sampled"].values()
        in_order = torch.cat([by_place[place] for place in sorted(by_place)])
        log_probs = torch.zeros(len(sampled)).masked_scatter(sampled, in_order)
        if ends:
            unheeded = torch.tensor(sorted({*ends.teacher} - {*ends.student}), dtype=torch.long)
            log_probs[sampled & torch.isin(batch["completion_ids"].values(), unheeded)] = (
                UNHEEDED_END
            )
        return log_probs

    def takes_features_of(self, model: ModelSettings) -> bool:
        return True  # It reads only each segment's `for_teacher`.


def _views(group: Group, ends: SharedEnds | None) -> list[Group]:
    """One for each prompt that its episodes have. In each, the other episodes are absent."""
    views: dict[int, Group] = {}
    for index, episode in enumerate(group.episodes):
        if episode.segments:
            segments = [
                _turn(s, ends) if s.sampled else _teachers_copy(s) for s in episode.segments
            ]
            # Where `reset` made the prompts differ, an episode's first copy is its whole prompt.
            prompt = _teachers_copy(group.prompt) if segments[0].sampled else segments.pop(0)
            blank = replace(group, prompt=prompt, episodes=[Episode([]) for _ in group.episodes])
            views.setdefault(id(prompt), blank).episodes[index] = Episode(segments)
    return list(views.values())


def _turn(segment: Segment, ends: SharedEnds | None) -> Segment:
    if ends is None:
        return segment
    ids = [ends.for_teacher(token) for token in segment.ids.tolist()]
    return replace(segment, ids=np.array(ids, segment.ids.dtype))


def _teachers_copy(segment: Segment) -> Segment:
    assert segment.for_teacher
    return segment.for_teacher
