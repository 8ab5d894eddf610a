"""The teacher's ranks, which score the student's tokens behind their own form of each prompt."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict

from rlvlm.batch import collate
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
        viewed = collate([_teachers_view(group, ends) for group in groups])
        values = await self.log_probs(viewed, True, isolate_groups=isolate_groups)
        sampled = batch["sampled"].values()
        in_order = values[viewed["sampled"].values()]
        log_probs = torch.zeros(len(sampled)).masked_scatter(sampled, in_order)
        if ends:
            unheeded = torch.tensor(sorted({*ends.teacher} - {*ends.student}), dtype=torch.long)
            log_probs[sampled & torch.isin(batch["completion_ids"].values(), unheeded)] = (
                UNHEEDED_END
            )
        return log_probs

    def takes_features_of(self, model: ModelSettings) -> bool:
        return True  # It reads only each segment's `for_teacher`.


def _teachers_view(group: Group, ends: SharedEnds | None) -> Group:
    turns: dict[int, Segment] = {}

    def viewed(segment: Segment) -> Segment:
        if not segment.sampled:
            assert segment.for_teacher
            return segment.for_teacher
        if ends is None:
            return segment
        if id(segment) not in turns:
            ids = [ends.for_teacher(token) for token in segment.ids.tolist()]
            turns[id(segment)] = replace(segment, ids=np.array(ids, segment.ids.dtype))
        return turns[id(segment)]

    episodes = [
        Episode(
            [*map(viewed, episode.segments)],
            prompt=episode.prompt and viewed(episode.prompt),
            contexts={place: [*map(viewed, seen)] for place, seen in episode.contexts.items()},
        )
        for episode in group.episodes
    ]
    return replace(group, prompt=viewed(group.prompt), episodes=episodes)
