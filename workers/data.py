"""Data workers, which decode and tokenise rows on the driver's node."""

from typing import Any

import torch

from rlvlm.data.rows import Row
from rlvlm.episode import Group
from rlvlm.errors import BadRow
from rlvlm.models.prompts import PromptEncoder
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings


class DataEngine:
    def __init__(self, settings: Settings, dtype: torch.dtype, keep_raw: bool) -> None:
        spec, max_tokens = ModelSpec(settings.model), settings.rollout.longest_completion
        self.encoder = PromptEncoder(spec, settings.data, max_tokens, dtype)
        self.keep_raw = keep_raw

    def prepare(self, row: Row) -> tuple[Group | BadRow, Any, Any]:
        """The group and its two forms of media, apart: the driver fetches only the first."""
        try:
            group = self.encoder.encode(row)
        except BadRow as error:
            return error, None, None
        media, raw = group.prompt.media, group.prompt.raw_media if self.keep_raw else None
        group.prompt.media = group.prompt.raw_media = None
        return group, media, raw
