"""Turns a demonstration into the episode of a model that had written it."""

from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import ClassVar

import numpy as np
import torch

from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.chat.replies import reply_text
from rlvlm.chat.tool_turns import joined, text_part
from rlvlm.data.media.loading import fitted_media
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import Catalogue, env_name
from rlvlm.episode import Episode, Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings
from rlvlm.settings.env import EnvSettings


@dataclass
class DemonstrationEncoder(PromptEncoder):
    """Ids are appended turn by turn, as in a sampled episode, so that both look the same."""

    #: The most tokens in a prompt and all that follows it.
    longest: int = 2**31
    #: For its window of images.
    env: EnvSettings = field(default_factory=EnvSettings)
    supervised: ClassVar[bool] = True

    def encode(self, row: Row) -> Group:
        """A row that teaches gives a group of one episode."""
        if not row.taught:
            return super().encode(row)
        self.check(row)
        first, last = row.taught[0], row.taught[-1]
        later = (part for turn in row.messages[first : last + 1] for part in turn["content"])
        self._refuse_a_flood(row, "".join(part.get("text", "") for part in later))
        replies = [i for i in range(first, last + 1) if row.messages[i]["role"] == "assistant"]
        environment = self.catalogue and self.catalogue[env_name(self.catalogue, row.columns)]
        if environment and environment.has_context and len(replies) > 1:
            raise BadRow(
                "it has several turns, which can't go through the environment's `context`. Write "
                "a row for each turn, with the messages that the turn sees"
            )
        group = self._prompt(_stretch(self._as_seen_at(row, first), 0, first))
        segments = [self._reply(row, first, group.columns.get("completion_prefix", ""))]
        for before, index in pairwise(replies):
            observation, prefix = self._observation(row, before, index, segments[-1])
            segments += [observation, self._reply(row, index, prefix)]
        episode = Episode(segments, contexts=self._windows(row, replies, group.prompt, segments))
        group.episodes, group.messages = [episode], row.messages[:last]
        tokens = episode.longest_branch(group.prompt)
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

    def _prompt(self, row: Row) -> Group:
        (given := copy(self)).max_tokens = 0  # Its answer needs room, and no sampled one.
        return given._as_prompt(row)

    def _windows(
        self, row: Row, replies: list[int], prompt: Segment, segments: list[Segment]
    ) -> dict[int, list[Segment]]:
        """The context of each learnt turn that sees fewer images than the one before it."""
        if self.env.keep_images is None:
            return {}
        shown, contexts = [prompt, *segments], {}
        dropped = self._dropped_at(row, replies[0])
        # The images of the prompt, and then those of each observation.
        counts = (len(_stretch(row, 0, index).images) for index in replies)
        image_spans = [*pairwise([0, *counts])]
        for turn in (turn for turn, index in enumerate(replies) if index in row.taught):
            before, dropped = dropped, self._dropped_at(row, replies[turn])
            if dropped == before:
                continue
            seen = self._as_seen_at(row, replies[turn])
            for number, (first, end) in enumerate(image_spans[: turn + 1]):
                if max(first, before.stop) >= min(end, dropped.stop):
                    continue  # It has lost no image since the last context.
                if number:
                    between = replies[number - 1], replies[number]
                    segment, _ = self._observation(seen, *between, shown[2 * number - 1])
                else:
                    segment = self._prompt(_stretch(seen, 0, replies[0])).prompt
                shown[2 * number] = replace(segment, raw_media=None)
            contexts[2 * turn] = shown[: 2 * turn + 1]
        return contexts

    def _as_seen_at(self, row: Row, reply: int) -> Row:
        dropped = self._dropped_at(row, reply)
        return _without_images(row, dropped, self.env.dropped_image) if dropped else row

    def _dropped_at(self, row: Row, reply: int) -> range:
        """The numbers of the images that this reply no longer sees."""
        own = self._own_images(row)
        return range(own, own + self.env.images_to_drop(len(_stretch(row, 0, reply).images) - own))

    def _own_images(self, row: Row) -> int:
        """How many of the first images are the row's own, and so are never dropped.

        If a later image is in a user's turn, the prompt's last are like it, and came from `reset`.
        """
        first = next(n for n, message in enumerate(row.messages) if message["role"] == "assistant")
        in_prompt, from_reset = len(_stretch(row, 0, first).images), self.env.reset_images
        if from_reset is None:
            later = next((m for m in row.messages[first:] if _count(m, "image")), None)
            from_reset = 0
            if later and later["role"] == "user":
                from_reset = min(_count(later, "image"), _count(row.messages[first - 1], "image"))
        return max(in_prompt - from_reset, 0)

    def _reply(self, row: Row, index: int, prefix: str) -> Segment:
        start, text = reply_text(self.template, row, row.messages[index], prefix)
        self._refuse_a_flood(row, text)  # Now with its reasoning and its calls.
        ids = self.reply_ids(start, self.escaper.tags(text))
        return Segment(np.array(ids, np.int32), self.spec.decode(ids), index in row.taught)

    def _observation(self, row: Row, before: int, end: int, reply: Segment) -> tuple[Segment, str]:
        """The messages between the reply `before` and the next one, at `end`.

        Also gives the start of that next reply that it ends in, such as an open `<think>`.
        """
        calls = row.messages[before].get("tool_calls", [])
        row = _stretch(row, before + 1, end)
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
        return DemonstrationEncoder(*given, longest=longest, env=settings.env)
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
        counts = [_count(turn, kind) for turn in row.messages]
        return slice(sum(counts[:start]), sum(counts[:end]))

    return replace(
        row,
        messages=row.messages[start:end],
        images=row.images[span("image")],
        image_options=row.image_options[span("image")],
        videos=row.videos[span("video")],
        taught=(),
    )


def _without_images(row: Row, dropped: range, text: str) -> Row:
    """Those of its images become that text."""
    messages, numbers = [], count()
    for message in row.messages:
        parts = [
            text_part(text) if part["type"] == "image" and next(numbers) in dropped else part
            for part in message["content"]
        ]
        messages.append(
            message if parts == message["content"] else message | {"content": joined(parts)}
        )
    kept = [number for number in range(len(row.images)) if number not in dropped]
    images, options = [row.images[n] for n in kept], [row.image_options[n] for n in kept]
    return replace(row, messages=messages, images=images, image_options=options)


def _count(message: dict, kind: str) -> int:
    return sum(part["type"] == kind for part in message["content"])
