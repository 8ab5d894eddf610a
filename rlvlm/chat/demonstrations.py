"""Turns a demonstration into the episode of a model that had written it."""

from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch

from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.chat.replies import reply_text
from rlvlm.data.media.loading import fitted_media
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import Catalogue
from rlvlm.episode import Episode, Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings


@dataclass
class DemonstrationEncoder(PromptEncoder):
    """Ids are appended turn by turn, as in a sampled episode, so that both look the same."""

    #: The most tokens in a prompt and all that follows it.
    longest: int = 2**31
    supervised: ClassVar[bool] = True

    def encode(self, row: Row) -> Group:
        """A row that teaches gives a group of one episode."""
        if not row.taught:
            return super().encode(row)
        self.check(row)
        first, last = row.taught[0], row.taught[-1]
        later = (part for turn in row.messages[first : last + 1] for part in turn["content"])
        self._refuse_a_flood(row, "".join(part.get("text", "") for part in later))
        (given := copy(self)).max_tokens = 0  # Its answer needs room, and no sampled one.
        group = PromptEncoder.encode(given, _stretch(row, 0, first))
        segments = [self._reply(row, first, group.columns.get("completion_prefix", ""))]
        replies = [i for i in range(first, last + 1) if row.messages[i]["role"] == "assistant"]
        for before, index in pairwise(replies):
            calls = row.messages[before].get("tool_calls", [])
            between = _stretch(row, before + 1, index)
            observation, prefix = self._observation(between, calls, segments[-1])
            segments += [observation, self._reply(row, index, prefix)]
        group.episodes, group.messages = [Episode(segments)], row.messages[:last]
        tokens = len(group.prompt.ids) + len(group.episodes[0].id_array)
        if tokens > self.spec.context_length:
            raise BadRow(f"its {tokens} tokens exceed the model's context")
        if tokens > self.longest:
            raise BadRow(f"with its answer it has {tokens} tokens, over {self._limit()}")
        return group

    def _most_tokens(self, row: Row) -> int:
        return self.longest if row.taught else super()._most_tokens(row)

    def _too_long(self, row: Row, characters: int) -> BadRow:
        if not row.taught:
            return super()._too_long(row, characters)
        return BadRow(f"it has {characters:,} characters or more, far over {self._limit()}")

    def _limit(self) -> str:
        more = "env.max_tokens" if self.catalogue else "rollout.max_tokens"
        return f"the {self.longest} tokens of data.max_prompt_tokens and {more} together"

    def _refuse_a_flood(self, row: Row, text: str) -> None:
        if self.lengths.is_far_over(text, self.longest):
            raise self._too_long(row, len(text))

    def _reply(self, row: Row, index: int, prefix: str) -> Segment:
        start, text = reply_text(self.template, row, row.messages[index], prefix)
        self._refuse_a_flood(row, text)  # Now with its reasoning and its calls.
        text = self.escaper.tags(text)
        before, whole, alone = (self.plain_ids(piece) for piece in (start, start + text, text))
        # Some tokenizers put a space before a text, and some merge across the join.
        ids = whole[len(before) :] if whole[: len(before)] == before else alone
        return Segment(np.array(ids, np.int32), self.spec.decode(ids), index in row.taught)

    def _observation(self, row: Row, calls: list[dict], reply: Segment) -> tuple[Segment, str]:
        """And the start of the next reply that it ends in, such as an open `<think>`."""
        turns = [dict(turn) for turn in self.escaped(row).messages]
        names = [call["function"]["name"] for call in calls]
        by_id = {call["id"]: call["function"]["name"] for call in calls if "id" in call}
        for index, turn in enumerate(turn for turn in turns if turn["role"] == "tool"):
            in_order = names[index] if index < len(names) else "tool"
            turn.setdefault("name", by_id.get(turn.get("tool_call_id"), in_order))
        media = self.resized(fitted_media(row, self.settings, [self.fitted])[0], row)
        segment, prefix = ObservationEncoder(self).encode_turns(
            row, turns, media, int(reply.ids[-1])
        )
        return replace(segment, raw_media=None), prefix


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
        return DemonstrationEncoder(*given, longest=longest)
    return PromptEncoder(*given, _teacher_encoder(settings, catalogue))


def _teacher_encoder(settings: Settings, catalogue: Catalogue | None) -> PromptEncoder | None:
    if not settings.teacher.path:
        return None
    spec = ModelSpec(settings.teacher.model(settings.model))
    data = replace(settings.data, max_prompt_tokens=spec.context_length, template_kwargs={})
    encoder = PromptEncoder(spec, data, settings.rollout.max_tokens, catalogue=catalogue)
    # Added after the check that a template reads each, which only the student's must pass.
    data.template_kwargs = settings.data.template_kwargs
    return encoder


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
