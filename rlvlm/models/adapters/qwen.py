"""Qwen's families with a tower."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.image_utils import SizeDict

from rlvlm.compat.transformers import (
    add_deep_features_by_index,
    embed_patches_linearly,
    resume_after_videos,
    settle_pixel_limits,
)
from rlvlm.models.adapters.base import Adapter, Counts, Images, VllmMedia, even_grids
from rlvlm.models.forward.sharing.varlen import WINDOWS


class QwenVL(Adapter):
    has_vllm_media = True

    def correct(self, model: Any) -> None:
        tower = model.base_model.visual
        tower.config._attn_implementation = WINDOWS  # Otherwise each window is a call of its own.
        embed_patches_linearly(tower.patch_embed.proj)
        add_deep_features_by_index(model.get_decoder())

    def resize_frame(self, frame: torch.Tensor, count: int) -> torch.Tensor:
        # Here, since it needs torchvision, and the training engines run without that.
        from transformers.image_processing_backends import TorchvisionBackend

        video, options = self.processor.video_processor, self.video_options
        # The size depends on the count of frames. An empty batch of videos gives it for free.
        height, width = video.resize(
            frame.new_empty(0, count, *frame.shape),
            factor=options["patch_size"] * options["merge_size"],
            temporal_factor=options["temporal_patch_size"],
            **options,
        ).shape[-2:]
        size = SizeDict(height=height, width=width)
        return TorchvisionBackend.resize(video, frame, size, options["resample"])

    def vllm_media(self, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> VllmMedia:
        places = {}
        for kind in ("image", "video"):
            if (grids := inputs.get(f"{kind}_grid_thw")) is not None:
                counts = grids.prod(1) // self.patches_per_token
                places[kind] = self.places(ids, kind).split(counts.tolist())
        return dict(inputs), places

    def random_images(self, tokens: int) -> Images:
        vision, (count, rows, columns) = self.config.vision_config, even_grids(tokens)
        grid = torch.tensor([1, rows, columns]).repeat(count, 1)
        grid[:, 1:] *= vision.spatial_merge_size
        width = 3 * vision.temporal_patch_size * vision.patch_size**2
        pixels = torch.randn(int(grid.prod(1).sum()), width)
        return [rows * columns] * count, {"pixel_values": pixels, "image_grid_thw": grid}


class Qwen2VL(QwenVL):
    def settle_processor(self) -> None:
        settle_pixel_limits(self.processor, "image", "video")

    def prompt_positions(
        self, skeleton: Any, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        positions = super().prompt_positions(skeleton, ids, inputs)
        return resume_after_videos(positions, ids == self.config.video_token_id)


class Qwen3VL(QwenVL):
    """Its video processor bounds a whole video's pixels, and ignores the limits for a frame."""

    vllm_video_lead = 1  # It finds each frame by the mark that opens it.

    def settle_processor(self) -> None:
        limits, video = settle_pixel_limits(self.processor, "image"), self.processor.video_processor
        self.frame_options = {key: limits[key] for key in limits.keys() & {"min_pixels"}}
        if most := limits.get("max_pixels"):
            video.cap_pixels_per_frame = True
            video.max_video_tokens = max(1, most // self.token_side**2)
            # The processor never caps a frame below 1.05 times this.
            video.size.shortest_edge = min(video.size.shortest_edge, int(most / 1.05))

    def vllm_processor_options(self) -> dict[str, Any]:
        """Otherwise vLLM sizes its memory on two capped frames, not on a whole video."""
        return {"cap_pixels_per_frame": True} if self.video_options["cap_pixels_per_frame"] else {}


class Qwen3VLMoe(Qwen3VL):
    def export_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        # transformers 5.19 holds and saves experts as [E, out, in]; the Hub and vLLM, [E, in, out].
        fused = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        return weight.transpose(1, 2) if fused else weight


class Qwen35(Qwen3VL):
    fused_experts = True

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        if device == "cpu" and dtype != torch.bfloat16:
            return "on a CPU it runs this model's recurrent layers only in bfloat16"
        return None
