"""Mistral 3, whose tower is Pixtral's."""

from collections.abc import Mapping
from typing import Any

import torch

from rlvlm.compat.transformers import attend_within_each_image, keep_a_lone_image_token
from rlvlm.models.adapters.base import Adapter, Images, Size, even_grids
from rlvlm.models.forward.sharing.varlen import WINDOWS


class Mistral3(Adapter):
    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.config.spatial_merge_size

    def correct(self, model: Any) -> None:
        attend_within_each_image(model.base_model.vision_tower, WINDOWS)
        keep_a_lone_image_token(model.base_model.multi_modal_projector)

    def image_sizes(self, sizes: list[Size], inputs: Mapping[str, Any]) -> list[Size] | None:
        return [(width, height) for height, width in inputs["image_sizes"].tolist()]

    def random_images(self, tokens: int) -> Images:
        count, rows, columns = even_grids(tokens)
        size = [rows * self.token_side, columns * self.token_side]
        inputs = {
            "pixel_values": torch.randn(count, 3, *size),
            "image_sizes": torch.tensor([size] * count),
        }
        return [rows * columns] * count, inputs

    def export_config(self, config: Any) -> None:
        """Ministral 3 scales its queries by position. vLLM does so only under this other name."""
        rope = config.text_config.rope_parameters
        if beta := rope.get("llama_4_scaling_beta"):
            name = "original_max_position_embeddings"
            config.text_config.llama_4_scaling = {"beta": beta, name: rope[name]}
