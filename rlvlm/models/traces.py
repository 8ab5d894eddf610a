"""Turns a demonstration into the episode of a model that had written it."""

from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from rlvlm.data.media.loading import fitted_media
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import Catalogue
from rlvlm.episode import Episode, Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.observations import ObservationEncoder
from rlvlm.models.prompts import PromptEncoder
from rlvlm.models.replies import reply_text
from rlvlm.models.spec import ModelSpec
from rlvlm.models.teacher import teacher_encoder
from rlvlm.settings import Settings


@dataclass
class TraceEncoder(PromptEncoder):
    """Ids are appended turn by turn, as in a sampled episode, so that both look the same."""

    #: The most tokens in a prompt and all that follows it.
    longest: int = 2**31

    def encode(self, row: Row) -> Group:
        """A row that teaches gives a group of one episode."""
        if not row.taught:
            return super().encode(row)
        self.check(row)
        first, last = row.taught[0], row.taught[-1]
        (given := copy(self)).max_tokens = 0  # Its answer needs room, and no sampled one.
        group = PromptEncoder.encode(given, _stretch(row, 0, first))
        segments = [self._reply(row, first, group.columns.get("completion_prefix", ""))]
        replies = [i for i in range(first, last + 1) if row.messages[i]["role"] == "assistant"]
        for before, index in pairwise(replies):
            calls = row.messages[before].get("tool_calls", [])
            segments += [self._observation(_stretch(row, before + 1, index), calls, segments[-1])]
            segments += [self._reply(row, index)]
        group.episodes, group.messages = [Episode(segments)], row.messages[:last]
        tokens = len(group.prompt.ids) + len(group.episodes[0].ids)
        if tokens > self.spec.context_length:
            raise BadRow(f"its {tokens} tokens exceed the model's context")
        if tokens > self.longest:
            more = "env.max_tokens" if self.catalogue else "rollout.max_tokens"
            raise BadRow(
                f"with its answer it has {tokens} tokens, over the {self.longest} of "
                f"data.max_prompt_tokens and {more} together"
            )
        return group

    def _reply(self, row: Row, index: int, prefix: str = "") -> Segment:
        start, text = reply_text(self.template, row, row.messages[index], prefix)
        before, whole, alone = self.spec.tokenizer(
            [start, start + text, text], add_special_tokens=False
        )["input_ids"]
        # Some tokenizers put a space before a text, and some merge across the join.
        ids = whole[len(before) :] if whole[: len(before)] == before else alone
        return Segment(np.array(ids, np.int32), self.spec.decode(ids), index in row.taught)

    def _observation(self, row: Row, calls: list[dict], reply: Segment) -> Segment:
        turns = [dict(turn) for turn in self.escaped(row).messages]
        names = [call["function"]["name"] for call in calls]
        by_id = {call["id"]: call["function"]["name"] for call in calls if "id" in call}
        for index, turn in enumerate(turn for turn in turns if turn["role"] == "tool"):
            in_order = names[index] if index < len(names) else "tool"
            turn.setdefault("name", by_id.get(turn.get("tool_call_id"), in_order))
        media = self.resized(fitted_media(row, self.settings, [self.fitted])[0], row)
        segment, _ = ObservationEncoder(self).between(row, turns, media, int(reply.ids[-1]))
        return replace(segment, raw_media=None)


def row_encoder(
    settings: Settings,
    spec: ModelSpec,
    catalogue: Catalogue | None,
    dtype: torch.dtype = torch.float32,
) -> PromptEncoder:
    """The one that a run's settings call for."""
    given = spec, settings.data, settings.rollout.longest_completion, dtype, catalogue
    if settings.algorithm.supervised:
        longest = settings.data.max_prompt_tokens + settings.longest_trained
        return TraceEncoder(*given, longest=longest)
    return PromptEncoder(*given, teacher_encoder(settings, catalogue))


def _stretch(row: Row, start: int, end: int) -> Row:
    """Those of its messages, with their own media."""

    def span(kind: str) -> slice:
        counts = [sum(part["type"] == kind for part in turn["content"]) for turn in row.messages]
        return slice(sum(counts[:start]), sum(counts[:end]))

    return replace(
        row,
        messages=row.messages[start:end],
        images=row.images[span("image")],
        image_options=row.image_options[span("image")],
        videos=row.videos[span("video")],
        taught=(),
    )
