"""Decodes and tokenises rows and observations."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rlvlm.chat.demonstrations import row_encoder
from rlvlm.chat.observations import Encoded, ObservationEncoder
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import Catalogue
from rlvlm.episode import Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings

#: A result, and then its media: the processor's, the raw form, and the teacher's processor's.
RESULTS = 4
#: A result's `raw_media` until `attach_media`, where vLLM takes the tensors. They are stored once.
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


class DataEngine:
    """Each result comes apart from its media, so that the driver fetches only the result."""

    def __init__(
        self, settings: Settings, dtype: torch.dtype, keep_raw: bool, tools: Catalogue | None = None
    ) -> None:
        self.encoder = row_encoder(settings, ModelSpec(settings.model), tools, dtype)
        self.observations, self.keep_raw = ObservationEncoder(self.encoder), keep_raw

    def prepare(
        self, row: Row, stamps: Stamps | None = None
    ) -> tuple[Group | BadRow, Any, Any, Any]:
        """`stamps` are those on the driver's node, if this is another."""
        try:
            if stamps is not None and stamps != file_stamps(row):
                raise BadRow("this node has other files under its names")
            group = self.encoder.encode(row)
        except BadRow as error:
            return error, None, None, None
        return group, *self._taken(group.prompt)

    def observe(
        self, method: Callable[..., Encoded | None], *args: Any
    ) -> tuple[Encoded | BadRow | None, Any, Any, Any]:
        """`method` is one of `ObservationEncoder`'s."""
        try:
            encoded = method(self.observations, *args)
        except BadRow as error:
            return error, None, None, None
        return (encoded, *self._taken(encoded.segment)) if encoded else (None, None, None, None)

    def _taken(self, segment: Segment) -> tuple[Any, Any, Any]:
        twin = segment.for_teacher or segment
        media, raw = segment.media, segment.raw_media if self.keep_raw else None
        teachers = twin.media if segment.for_teacher else None
        segment.media = segment.raw_media = twin.media = twin.raw_media = None
        if raw and raw is media:
            segment.raw_media, raw = SAME_AS_MEDIA, None
        return media, raw, teachers


def attach_media(segment: Segment, references: Sequence[Any]) -> None:
    """Gives a result's segment the references to what was taken from it."""
    segment.media, raw, teachers = references
    segment.raw_media = segment.media if segment.raw_media == SAME_AS_MEDIA else raw
    if segment.for_teacher:
        segment.for_teacher.media = teachers
