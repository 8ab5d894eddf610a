"""Idefics3 and SmolVLM."""

from collections.abc import Mapping
from typing import Any

import torch

from rlvlm.compat.transformers import keep_patch_coordinates_exact
from rlvlm.errors import BadRow
from rlvlm.models.adapters.base import Adapter, Counts, Images, Size


class SmolVLM(Adapter):
    """vLLM 0.32 takes only tiles of the config's size.

    A tile k times smaller reads only every k-th position embedding, so export keeps just those and
    shrinks the config's size: outputs are equal.
    """

    @property
    def tile(self) -> int:
        if self.processor is None:
            return self.config.vision_config.image_size
        return self.processor.image_processor.max_image_size["longest_edge"]

    @property
    def stride(self) -> int:
        stride, rest = divmod(self.config.vision_config.image_size, self.tile)
        return 1 if rest else stride

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        if "video" in media:
            return "it takes no video for this model"
        if (native := self.config.vision_config.image_size) % self.tile:
            return f"it needs a model.processor.max_image_size that divides {native}"
        return None

    def correct(self, model: Any) -> None:
        super().correct(model)
        keep_patch_coordinates_exact(model.base_model.vision_model.embeddings)

    def check_media(self, images: int, videos: int) -> None:
        if images and videos:
            raise BadRow("this model's processor can't take images and video in one prompt")

    def ends_an_image(self, ids: torch.Tensor, start: int, end: int) -> bool:
        """The whole image in small follows its tiles."""
        if self.processor is None:
            return True
        return self.processor.tokenizer.decode(ids[max(start - 16, 0) : start]).endswith(
            "<global-img>"
        )

    def image_sizes(self, sizes: list[Size], inputs: Mapping[str, Any]) -> list[Size] | None:
        tiles = self.processor.image_processor.get_number_of_image_patches
        grids = [tiles(height, width, {}) for width, height in sizes]
        return [(max(cols, 1) * self.tile, max(rows, 1) * self.tile) for _, rows, cols in grids]

    def random_images(self, tokens: int) -> Images:
        counts, inputs = super().random_images(tokens)
        return counts, {"pixel_values": inputs["pixel_values"][None]}

    def export_config(self, config: Any) -> None:
        config.vision_config.image_size //= self.stride

    def export_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if not name.endswith("vision_model.embeddings.position_embedding.weight"):
            return weight
        side = round(len(weight) ** 0.5)
        return weight.view(side, side, -1)[:: self.stride, :: self.stride].flatten(0, 1)
