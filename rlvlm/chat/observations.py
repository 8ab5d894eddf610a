"""Turns what tools and environments give into ids and pixels, to append to an episode."""

from copy import copy
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rlvlm.chat.conversation import Message, ToolResult, as_parts
from rlvlm.chat.escaping import SEAM
from rlvlm.chat.prompts import PromptEncoder, TooLong
from rlvlm.chat.replies import earlier_reply_text
from rlvlm.chat.template import MARK, open_block
from rlvlm.chat.tool_turns import joined, text_part
from rlvlm.data.media.images import load_image, thumbnail
from rlvlm.data.media.loading import Media
from rlvlm.data.rows import Row
from rlvlm.env.context import RowPart
from rlvlm.env.observations import Observation
from rlvlm.episode import Segment
from rlvlm.errors import BadRow
from rlvlm.models.forward.pictures import per_token
from rlvlm.models.spec import named_as
from rlvlm.tree import common_length


@dataclass
class Encoded:
    segment: Segment
    #: Of the images that the tools or the environment gave.
    thumbnails: list[str]
    #: The start of the next turn that the template has written, such as an open `<think>`.
    prefix: str = ""
    #: For a reply: how many of the last ids before it the template writes only before a new reply.
    replaces_ids: int = 0


class ReplyPlace(NamedTuple):
    """Where an earlier reply stands in an agent's call."""

    #: The last ids of the segment before it, and its `Encoded.prefix`.
    last_ids: tuple[int, ...]
    prefix: str
    follows_result: bool
    #: Whether a user's message comes anywhere after it.
    is_answered: bool


class ObservationEncoder:
    def __init__(self, prompts: PromptEncoder) -> None:
        self.prompts, self.spec = prompts, prompts.spec

    def encode_results(
        self, row: Row, results: list[ToolResult], last_id: int, max_tokens: int
    ) -> Encoded | None:
        """What comes after a turn that ended in `last_id`. None if it has over `max_tokens` ids."""
        items = [item for result in results for item in result.observation]
        images = self._images(items)
        if self._is_far_over(items, max_tokens):
            return None
        row, turns = self._with_escaped_options(row), []
        for result in results:
            parts = self._escaped(
                result.observation, row.agent_options is not None and not result.tool
            )
            name = result.tool and self.prompts.escaper.text(result.tool)
            turns.append(replace(result, tool=name).message(parts))
        segment, prefix = self.encode_turns(row, turns, media := Media(images, []), last_id)
        if len(segment.ids) > max_tokens:
            return None
        if teacher := self.prompts.teacher:
            with named_as("teacher"):
                teachers = ObservationEncoder(teacher)
                teachers._images([*images])
                if ends := self.spec.ends_shared_with(teacher.spec):
                    last_id = ends.for_teacher(last_id)
                segment.for_teacher = teachers.encode_turns(row, turns, media, last_id)[0]
        return Encoded(segment, [*map(thumbnail, images)], prefix)

    def encode_turns(
        self, row: Row, turns: list[dict[str, Any]], media: Media, last_id: int
    ) -> tuple[Segment, str]:
        """Encodes the turns between two assistant turns.

        Also returns any block, such as `<think>`, with which the template opens the next reply.
        """
        text = self.prompts.template.continuation(row, turns)
        segment = self.prompts.segment(text, media)
        if last_id in self.spec.end_ids:  # The policy sampled an end token, so drop the template's.
            end = self.spec.tokenizer.convert_ids_to_tokens(last_id)
            before, found, after = segment.text.partition(end)
            if found and not before.strip():
                segment = replace(
                    _without_first_ids(segment, [*segment.ids].index(last_id) + 1), text=after
                )
        if media.images or media.videos:
            self.prompts.locate_media(segment, media)
        return segment, open_block(text)

    def prompt(
        self, row: Row, messages: list[Message], max_tokens: int | None, has_prefill: bool
    ) -> Encoded | None:
        """A prompt made of the row's own parts and of others, such as what `reset` gave.

        None if it has over `max_tokens` ids. Without those, `data.max_prompt_tokens` applies.
        """
        items = [item for message in messages for item in message["content"]]
        given = [item for item in items if not isinstance(item, RowPart)]
        encoder, images = self.prompts, self._images(given)
        made = self._row_of(row, messages)
        if not has_prefill:
            encoder = encoder.without_prefill()
        elif row.messages[-1]["role"] == "assistant":
            made.messages.append(row.messages[-1])
        if max_tokens:
            encoder = copy(encoder)
            encoder.settings = replace(encoder.settings, max_prompt_tokens=max_tokens)
            encoder.max_tokens = 0
        try:
            if self._is_far_over(given, limit := encoder.settings.max_prompt_tokens):
                raise TooLong(f"the prompt is far over data.max_prompt_tokens={limit}")
            group = encoder.encode(made)
        except TooLong:
            if max_tokens:
                return None
            raise
        prefix = group.columns.get("completion_prefix", "")
        return Encoded(group.prompt, [*map(thumbnail, images)], prefix)

    def reply(self, row: Row, message: Message, prefix: str) -> Encoded:
        """An assistant's message that a context has changed."""
        prompts = self.prompts
        text = "".join(i.value if isinstance(i, RowPart) else i for i in message["content"])
        turn = prompts.escaper.reply(message | {"content": [text_part(text)]})
        text = earlier_reply_text(prompts.template, row, turn, prefix)
        ids = prompts.reply_ids(prompts.template.finished(row, None), text)
        return Encoded(self._reply_segment(ids, text), [])

    def agents_reply(self, row: Row, message: Message, place: ReplyPlace) -> Encoded:
        """One that an agent has changed, as the template writes an earlier turn, and so as a
        server would show it. Failing that, it is written as the start of a new turn would be."""
        row, prompts = self._with_escaped_options(row), self.prompts
        message = prompts.escaper.from_agent(message)
        turn = message | {"content": [text_part("".join(message["content"]))]}
        texts = prompts.template.before_and_after(
            row, turn, place.follows_result, place.is_answered
        )
        before, whole = map(prompts.plain_ids, texts)
        start = common_length(np.array(before), np.array(whole))
        ends = (n for n in range(start, len(whole)) if whole[n] in self.spec.end_ids)
        ids, replaced = whole[start : next(ends, start - 1) + 1], tuple(before[start:])
        text = self.spec.tokenizer.decode(ids)
        # Some templates write a turn's text after its results.
        words = turn["content"][0]["text"].replace(SEAM, "").rpartition("</think>")[2].strip()
        is_whole = ids and words in text and MARK not in text
        if is_whole and (not replaced or place.last_ids[-len(replaced) :] == replaced):
            return Encoded(self._reply_segment(ids, text), [], replaces_ids=len(replaced))
        return self.reply(row, message, place.prefix)

    def cut_short(self, encoded: Encoded, count: int) -> Encoded:
        """Without its last ids, which open a new reply."""
        segment = encoded.segment
        last_ids, teachers = segment.ids[-count:], segment.for_teacher
        segment = _without_last_ids(segment, count, self.spec.tokenizer.decode(last_ids.tolist()))
        if teachers and np.array_equal(teachers.ids[-count:], last_ids):
            segment.for_teacher = _without_last_ids(teachers, count, "")
        return Encoded(segment, encoded.thumbnails)

    def _reply_segment(self, ids: list[int], text: str) -> Segment:
        segment = Segment(np.array(ids, np.int32), text.replace(SEAM, ""))
        if teacher := self.prompts.teacher:
            ends = self.spec.ends_shared_with(teacher.spec)
            segment.for_teacher = Segment(np.array([*map(ends.for_teacher, ids)] if ends else ids))
        return segment

    def _with_escaped_options(self, row: Row) -> Row:
        return replace(row, agent_options=self.prompts.escaper.from_agent(row.agent_options))

    def with_row_parts(self, row: Row, items: list[Any]) -> Observation:
        """Where a context has moved parts of the prompt behind a reply."""
        found: Observation = []
        for item in items:
            if isinstance(item, RowPart) and item.kind == "video":
                raise BadRow("a video can't come after the first reply")
            if isinstance(item, RowPart) and item.kind == "image":
                image = load_image(row.images[item.value], self.prompts.settings)
                alone = replace(row, image_options=[row.image_options[item.value]])
                found += self.prompts.resized(Media([image], []), alone).images
            else:
                found.append(item.value if isinstance(item, RowPart) else item)
        return found

    def _row_of(self, row: Row, messages: list[Message]) -> Row:
        """The row with those messages and their media."""
        made = self._with_escaped_options(row)
        made = replace(made, messages=[], images=[], image_options=[], videos=[])
        escaper, is_agents = self.prompts.escaper, row.agent_options is not None
        for message in messages:
            parts: list[dict[str, Any]] = []
            for is_rows, run in groupby(message["content"], lambda i: isinstance(i, RowPart)):
                items = list(run)
                if is_rows:
                    parts += [
                        text_part(v) if kind == "text" else {"type": kind} for kind, v in items
                    ]
                elif message["role"] == "tool":  # The prompt's encoder escapes those.
                    parts += as_parts(items, sizes=False)
                else:
                    parts += self._escaped(items, is_agents)
            if not all(isinstance(item, RowPart) for item in message["content"]):
                parts = joined(parts)  # Some templates read only a turn's first text.
            other_keys = escaper.from_agent(message | {"content": None}) if is_agents else message
            made.messages.append(other_keys | {"content": parts or [text_part("")]})
            for item in message["content"]:
                if isinstance(item, Image.Image):
                    made.images.append(item)
                    made.image_options.append({})
                elif isinstance(item, RowPart) and item.kind == "image":
                    made.images.append(row.images[item.value])
                    made.image_options.append(row.image_options[item.value])
                elif isinstance(item, RowPart) and item.kind == "video":
                    made.videos.append(row.videos[item.value])
        return made

    def _escaped(self, observation: Observation, is_agents: bool) -> list[dict[str, Any]]:
        """`is_agents` is for what an agent has written itself, as against a tool's result."""
        escaper, parts = self.prompts.escaper, as_parts(observation, sizes=False)
        return escaper.from_agent(joined(parts)) if is_agents else escaper.parts(parts)

    def _images(self, items: Observation) -> list[Image.Image]:
        images = [item for item in items if not isinstance(item, str)]
        if images and "image" not in self.spec.adapter.modalities():
            raise BadRow(f"it has an image, which model.path={self.spec.path} can't take")
        return images

    def _is_far_over(self, items: Observation, tokens: int) -> bool:
        text = "".join(item for item in items if isinstance(item, str))
        return self.prompts.lengths.is_far_over(text, tokens)


def _without_first_ids(segment: Segment, start: int) -> Segment:
    return _sliced(segment, slice(start, None))


def _without_last_ids(segment: Segment, count: int, text: str) -> Segment:
    positions = None if segment.positions is None else segment.positions[:-count]
    shorter = _sliced(segment, slice(-count))
    return replace(shorter, text=segment.text.removesuffix(text), positions=positions)


def _sliced(segment: Segment, kept: slice) -> Segment:
    """The ids that it leaves out must be text."""
    media = {n: value[:, kept] if per_token(n) else value for n, value in segment.media.items()}
    raw = media if segment.raw_media is segment.media else segment.raw_media
    if raw and "ids" in raw:
        raw = raw | {"ids": raw["ids"][kept]}
    return replace(segment, ids=segment.ids[kept], media=media, raw_media=raw)
