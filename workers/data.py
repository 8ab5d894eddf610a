"""Data workers, which decode and tokenise rows and observations on the driver's node."""

from collections.abc import Callable
from typing import Any

import torch

from rlvlm.data.rows import Row
from rlvlm.env.catalogue import Catalogue
from rlvlm.episode import Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.observations import Encoded, ObservationEncoder
from rlvlm.models.prompts import PromptEncoder
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings


class DataEngine:
    """Each result comes with its two forms of media, apart: the driver fetches only the first."""

    def __init__(
        self, settings: Settings, dtype: torch.dtype, keep_raw: bool, tools: Catalogue | None = None
    ) -> None:
        spec, max_tokens = ModelSpec(settings.model), settings.rollout.longest_completion
        self.encoder = PromptEncoder(spec, settings.data, max_tokens, dtype, tools)
        self.observations, self.keep_raw = ObservationEncoder(self.encoder), keep_raw

    def prepare(self, row: Row) -> tuple[Group | BadRow, Any, Any]:
        try:
            group = self.encoder.encode(row)
        except BadRow as error:
            return error, None, None
        return group, *self._taken(group.prompt)

    def observe(
        self, method: Callable[..., Encoded | None], *args: Any
    ) -> tuple[Encoded | BadRow | None, Any, Any]:
        """`method` is one of `ObservationEncoder`'s."""
        try:
            encoded = method(self.observations, *args)
        except BadRow as error:
            return error, None, None
        return (encoded, *self._taken(encoded.segment)) if encoded else (None, None, None)

    def _taken(self, segment: Segment) -> tuple[Any, Any]:
        media, raw = segment.media, segment.raw_media if self.keep_raw else None
        segment.media = segment.raw_media = None
        return media, raw
