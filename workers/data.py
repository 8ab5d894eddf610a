"""The engine of a data worker: it decodes and tokenises rows."""

from typing import Any

import torch

from rlvlm.data.rows import Row
from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow
from rlvlm.models.prompts import Prompt, PromptEncoder
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings


class DataEngine:
    def __init__(
        self,
        model: ModelSettings,
        data: DataSettings,
        max_tokens: int,
        dtype: torch.dtype,
        keep_raw: bool,
    ) -> None:
        self.encoder = PromptEncoder(ModelSpec(model), data, max_tokens, dtype)
        self.keep_raw = keep_raw

    def prepare(self, row: Row) -> tuple[Prompt | BadRow, dict[str, Any], dict[str, Any]]:
        """Three results, so that the driver can fetch the small one and pass on the others."""
        try:
            encoded = self.encoder.encode(row)
        except BadRow as error:
            return error, {}, {}
        raw = encoded.raw_inputs if self.keep_raw else {}
        return encoded.prompt, encoded.multi_modal_inputs, raw
