"""Turns what tools and environments give into ids and pixels, to append to an episode."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from rlvlm.chat.conversation import ToolResult, as_parts, with_opening
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.chat.template import open_block
from rlvlm.data.media.images import thumbnail
from rlvlm.data.media.loading import Media
from rlvlm.data.rows import Row
from rlvlm.env.observations import Observation
from rlvlm.episode import Segment
from rlvlm.errors import BadRow
from rlvlm.models.forward.layouts import per_token
from rlvlm.models.spec import named_as


@dataclass
class Encoded:
    segment: Segment
    #: Of the images that the tools or the environment gave.
    thumbnails: list[str]
    #: The start of the next turn that the template has written, such as an open `<think>`.
    prefix: str = ""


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
        turns = [result.message(self._escaped(result.observation)) for result in results]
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
            self.prompts.set_positions(segment)
        return segment, open_block(text)

    def prompt_with_reset(self, row: Row, opening: Observation) -> Encoded:
        """The whole prompt, with what `reset` gave."""
        images = self._images(opening)
        if self._is_far_over(opening, limit := self.prompts.settings.max_prompt_tokens):
            raise BadRow(f"the prompt is far over data.max_prompt_tokens={limit}")
        row = replace(
            row,
            messages=with_opening(row.messages, self._escaped(opening)),
            images=[*row.images, *images],
            image_options=row.image_options + [{}] * len(images),
        )
        return Encoded(self.prompts.encode(row).prompt, [*map(thumbnail, images)])

    def head(self, row: Row, length: int) -> Encoded:
        """The start that a group's prompts share, when their openings differ."""
        whole = self.prompts.encode(row).prompt
        if not length or np.isin(whole.ids[length:], self.spec.media_ids).any():
            raise BadRow("the chat template puts what `reset` gave before the row's own media")
        assert whole.positions is not None
        media = {
            n: value[:, :length] if per_token(n) else value for n, value in whole.media.items()
        }
        head = Segment(whole.ids[:length], positions=whole.positions[:length], media=media)
        return Encoded(head, [])

    def tail(self, row: Row, opening: Observation, start: int) -> Encoded:
        """The rest of one of those prompts, which its episodes then begin with."""
        whole = self.prompt_with_reset(row, opening).segment
        tail = Segment(whole.ids[start:])
        if images := self._images(opening):
            assert whole.positions is not None
            tail.positions = whole.positions[start:] - whole.positions[start]
            marks = self.spec.adapter.placeholder("image") * len(images)
            media = self.prompts.segment(marks, Media(images, [])).media
            tail.media = {n: value[:, :0] if per_token(n) else value for n, value in media.items()}
        return Encoded(tail, [])

    def _escaped(self, observation: Observation) -> list[dict[str, Any]]:
        return self.prompts.escaper.parts(as_parts(observation, sizes=False))

    def _images(self, items: Observation) -> list[Image.Image]:
        images = [item for item in items if not isinstance(item, str)]
        if images and "image" not in self.spec.adapter.modalities():
            raise BadRow(f"it has an image, which model.path={self.spec.path} can't take")
        return images

    def _is_far_over(self, items: Observation, tokens: int) -> bool:
        text = "".join(item for item in items if isinstance(item, str))
        return self.prompts.lengths.is_far_over(text, tokens)


def _without_first_ids(segment: Segment, start: int) -> Segment:
    """Without its first ids, which are text."""
    media = {n: value[:, start:] if per_token(n) else value for n, value in segment.media.items()}
    raw = media if segment.raw_media is segment.media else segment.raw_media
    if raw and "ids" in raw:
        raw = raw | {"ids": raw["ids"][start:]}
    return replace(segment, ids=segment.ids[start:], media=media, raw_media=raw)
