"""GLM-4V, whose tower is called as Qwen's is."""

from collections.abc import Mapping
from typing import Any

import torch

from rlvlm.compat.transformers import frames_as_images
from rlvlm.models.adapters.base import Counts, Size
from rlvlm.models.adapters.qwen import QwenVL


class Glm4V(QwenVL):
    """The actor gets a video's frames as images. Only their token type, 2, tells them apart."""

    def reserved_tokens(self) -> set[str]:
        """The processor takes whatever image lies between these two for a frame."""
        ends = [self.config.video_start_token_id, self.config.video_end_token_id]
        return super().reserved_tokens() | {*self.processor.tokenizer.convert_ids_to_tokens(ends)}

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        if media.get("video", 0) > 1:
            return "it takes only one video in a prompt for this model"
        return None

    def model_inputs(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if "video_grid_thw" not in inputs:
            return inputs
        return frames_as_images(inputs, _are_frames(inputs))

    def prompt_positions(
        self, skeleton: Any, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        types = {"mm_token_type_ids": (ids == self.config.image_token_id).long()[None]}
        return super().prompt_positions(skeleton, ids, {**inputs, **types})

    def image_sizes(self, sizes: list[Size], inputs: Mapping[str, Any]) -> list[Size] | None:
        grids = inputs["image_grid_thw"][~_are_frames(inputs)]
        return super().image_sizes(sizes, {"image_grid_thw": grids})


def _are_frames(inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """(pictures,), in the prompt's order. A pair of frames is one picture."""
    runs = inputs["mm_token_type_ids"][0].unique_consecutive()
    return runs[runs > 0] == 2
