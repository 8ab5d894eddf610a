"""Decodes and tokenises rows and observations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from rlvlm.chat.conversation import Message, ToolResult
from rlvlm.chat.demonstrations import row_encoder
from rlvlm.chat.observations import Encoded, ObservationEncoder, ReplyPlace
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import Catalogue
from rlvlm.env.stored_images import StoredImage, images_in, load
from rlvlm.episode import Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings
from rlvlm.workers.data.media import MediaInList

#: The forms of a segment's media. Each is a Ray object of its own, which the driver never fetches.
MEDIA, RAW_MEDIA, TEACHERS_MEDIA = "media", "raw_media", "teacher's media"
#: Marks a `raw_media` that is the same tensors as `media`, so that Ray stores them once.
#: `attach_media` replaces the mark with `media`'s reference.
SAME_AS_MEDIA = "media"

Stamps = list[tuple[int, int] | None]


def file_stamps(row: Row) -> Stamps:
    """The size and the time of each file that the row names, or None if there is no such file."""
    stamps: Stamps = []
    for path in (item for item in row.media if isinstance(item, str)):
        try:
            stamps.append(((found := Path(path).stat()).st_size, found.st_mtime_ns))
        except (OSError, ValueError):
            stamps.append(None)
    return stamps


def media_forms(settings: Settings, for_vllm: bool) -> list[str]:
    """Those that some role reads."""
    forms = [MEDIA]
    if for_vllm:
        forms.append(RAW_MEDIA)
    if settings.teacher.path:
        forms.append(TEACHERS_MEDIA)
    return forms


class DataEngine:
    """A method returns its result, and then the media in each of `forms`."""

    def __init__(
        self,
        settings: Settings,
        dtype: torch.dtype,
        forms: Sequence[str],
        tools: Catalogue | None = None,
    ) -> None:
        self._settings, self._forms = settings, forms
        self.encoder = row_encoder(settings, ModelSpec(settings.model), tools, dtype)
        self.observations = ObservationEncoder(self.encoder)

    def prepare(self, row: Row, stamps: Stamps | None = None) -> tuple[Any, ...]:
        """The row's group, or BadRow. On another node, `stamps` are the driver's.

        For a demonstration, one more result lists the media of the segments after its prompt.
        """
        try:
            if stamps is not None and stamps != file_stamps(row):
                raise BadRow("this node's copies of the row's files differ from the driver's")
            group = (self._demonstrations if row.taught else self.encoder).encode(row)
        except BadRow as error:
            return (*self._without_media(error), None) if row.taught else self._without_media(error)
        results = group, *self._detach_media(group.prompt)
        if not row.taught:
            return results
        return *results, [self._detach_media(segment)[0] for segment in _later_segments(group)]

    def encode_many(self, calls: Sequence[tuple[str, tuple]]) -> tuple[Any, ...]:
        """Several of the methods below. Gives a list of their results, and then all their media."""
        answers = []
        for method, args in calls:
            try:
                answers.append(getattr(self, method)(*args))
            except FileNotFoundError as error:  # Its group was cancelled, which the others weren't.
                answers.append(self._without_media(error))
        media = (form for _, *forms in answers for form in forms)
        return [answer[0] for answer in answers], *media

    def observation(
        self,
        row: Row,
        results: list[ToolResult],
        last_id: int,
        max_tokens: int,
        cut_ids: int,
        keeps_files: bool,
    ) -> tuple[Any, ...]:
        """What follows a turn of the policy. Once it is encoded, its images' files can go."""

        def encode() -> Encoded | None:
            with_parts = partial(self.observations.with_row_parts, row)
            loaded = [
                replace(r, observation=with_parts(self._load(r.observation))) for r in results
            ]
            return self.observations.encode_results(row, loaded, last_id, max_tokens)

        encoded = self._encode(encode, cut_ids)
        if isinstance(encoded[0], Encoded) and not keeps_files:
            self.delete([image for result in results for image in images_in(result.observation)])
        return encoded

    def encoding_error(
        self, row: Row, result: ToolResult, last_id: int, max_tokens: int
    ) -> BadRow | None:
        """Why the model can't be shown this one result, if it can't."""
        loaded = replace(result, observation=self._load(result.observation))
        encode = partial(self.observations.encode_results, row, [loaded], last_id, max_tokens)
        return outcome if isinstance(outcome := self._encode(encode)[0], BadRow) else None

    def prompt(
        self,
        row: Row,
        messages: list[Message],
        max_tokens: int | None,
        has_prefill: bool,
        cut_ids: int,
    ) -> tuple[Any, ...]:
        def encode() -> Encoded | None:
            loaded = [message | {"content": self._load(message["content"])} for message in messages]
            return self.observations.prompt(row, loaded, max_tokens, has_prefill)

        return self._encode(encode, cut_ids)

    def reply(self, row: Row, message: Message, prefix: str) -> tuple[Any, ...]:
        return self._encode(partial(self.observations.reply, row, message, prefix))

    def agents_reply(self, row: Row, message: Message, place: ReplyPlace) -> tuple[Any, ...]:
        return self._encode(partial(self.observations.agents_reply, row, message, place))

    def delete(self, images: Sequence[StoredImage]) -> None:
        for image in images:
            Path(image.path).unlink(missing_ok=True)

    @cached_property
    def _demonstrations(self) -> PromptEncoder:
        if self.encoder.supervised:
            return self.encoder
        supervised = replace(self._settings.algorithm, supervised=True)
        settings, encoder = replace(self._settings, algorithm=supervised), self.encoder
        return row_encoder(settings, encoder.spec, encoder.catalogue, encoder.dtype)

    def _load(self, items: Sequence[Any]) -> list[Any]:
        return load(items, self._settings.data)

    def _encode(self, encode: Callable[[], Encoded | None], cut_ids: int = 0) -> tuple[Any, ...]:
        """The result is an Encoded without its last `cut_ids`, a BadRow, or None if too long."""
        try:
            encoded = encode()
        except BadRow as error:
            return self._without_media(error)
        if encoded is None:
            return self._without_media(None)
        if cut_ids:
            encoded = self.observations.cut_short(encoded, cut_ids)
        return encoded, *self._detach_media(encoded.segment)

    def _without_media(self, result: Exception | None) -> tuple[Any, ...]:
        return result, *(None for _ in self._forms)

    def _detach_media(self, segment: Segment) -> list[Any]:
        media = {MEDIA: segment.media, RAW_MEDIA: segment.raw_media, TEACHERS_MEDIA: None}
        segment.media = segment.raw_media = None
        if teachers := segment.for_teacher:
            media[TEACHERS_MEDIA] = teachers.media
            teachers.media = teachers.raw_media = None
        if RAW_MEDIA in self._forms and media[MEDIA] and media[RAW_MEDIA] is media[MEDIA]:
            segment.raw_media, media[RAW_MEDIA] = SAME_AS_MEDIA, None
        return [media[form] for form in self._forms]


def attach_media(segment: Segment, references: Mapping[str, Any]) -> None:
    """Gives a result's segment the reference to each form of its media."""
    segment.media = references[MEDIA]
    is_same = segment.raw_media == SAME_AS_MEDIA
    segment.raw_media = segment.media if is_same else references.get(RAW_MEDIA)
    if segment.for_teacher:
        segment.for_teacher.media = references[TEACHERS_MEDIA]


def attach_later_media(group: Group, reference: Any) -> None:
    """`reference` is to the last result of a demonstration's `prepare`."""
    for number, segment in enumerate(_later_segments(group)):
        segment.media = MediaInList(reference, number)


def _later_segments(group: Group) -> list[Segment]:
    """Those but the prompt that may have media. An observation with none has no positions."""
    return [s for s in group.all_segments() if s is not group.prompt and s.positions is not None]
