"""Gemma 2, 3 and 4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from rlvlm.compat.transformers import pass_frame_counts
from rlvlm.models.adapters.base import Adapter, Counts, Images, Size, VllmMedia, even_grids

BOTH_WAYS = "on a CPU it doesn't let this model's image tokens attend in both directions"
#: Gemma 4's usual budgets of tokens.
IMAGE_TOKENS, FRAME_TOKENS = 280, 70
VLLM_NAMES = {
    "image_position_ids": "pixel_position_ids",
    "video_position_ids": "pixel_position_ids_videos",
    "num_frames_per_video": "video_frame_counts",
}


class Gemma2(Adapter):
    compiles_whole = False  # Capped scores are computed in a loop.

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        if not self.config.tie_word_embeddings:
            return "it can't give this model a head of its own"
        return None

    def is_exported(self, name: str) -> bool:
        return not (name == "lm_head.weight" and self.config.tie_word_embeddings)


class Gemma3(Adapter):
    @property
    def two_way_windows(self) -> set[int | None]:
        return {None, self.config.text_config.sliding_window}

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        return BOTH_WAYS if device == "cpu" and media else None


class Gemma4(Adapter):
    """Each image is scaled to fill a budget of tokens, and its patches are padded up to that."""

    compiles_whole = False  # Its layers leave their keys in a dict.
    has_vllm_media = True

    @property
    def two_way_windows(self) -> set[int | None]:
        text = self.config.text_config
        return {text.sliding_window} if text.use_bidirectional_attention == "vision" else set()

    @property
    def budget(self) -> int:
        if self.processor is None:
            return getattr(self.config.vision_config, "default_output_length", IMAGE_TOKENS)
        return self.processor.image_processor.max_soft_tokens

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        if device == "cpu" and media and self.two_way_windows:
            return BOTH_WAYS
        frames = self.processor and self.processor.video_processor.max_soft_tokens
        if "video" in media and frames not in (None, FRAME_TOKENS):
            return (
                f"it gives each frame of a video {FRAME_TOKENS} tokens, "
                f"and model.processor.max_soft_tokens is {frames}"
            )
        return None

    @property
    def needs_older_runner(self) -> bool:
        """In the newer, an image that is longer than the window attends only one way."""
        return any(self.budget > window for window in self.two_way_windows if window)

    def resize_frame(self, frame: torch.Tensor, count: int) -> torch.Tensor:
        options = self.video_options
        pooled = options["pooling_kernel_size"]
        patches = options["max_soft_tokens"] * pooled**2
        resize = self.processor.video_processor.aspect_ratio_preserving_resize
        return resize(frame, options["patch_size"], patches, pooled, options["resample"])

    def vllm_media(self, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> VllmMedia:
        places = {}
        for kind in ("image", "video"):
            if (positions := inputs.get(f"{kind}_position_ids")) is not None:
                tokens = (positions >= 0).all(-1).sum(-1) // self.patches_per_token
                frames = inputs["num_frames_per_video"].tolist() if kind == "video" else 1
                counts = [int(of_video.sum()) for of_video in tokens.split(frames)]
                places[kind] = self.places(ids, kind).split(counts)
        return {VLLM_NAMES.get(name, name): value for name, value in inputs.items()}, places

    def suppressed_ids(self, generation_config: Any) -> list[int]:
        return generation_config.suppress_tokens or []

    def correct(self, model: Any) -> None:
        pass_frame_counts(model.base_model)

    def image_sizes(self, sizes: list[Size], inputs: Mapping[str, Any]) -> list[Size] | None:
        patches = inputs["image_position_ids"].amax(1) + 1
        return [(w, h) for w, h in (patches * self.config.vision_config.patch_size).tolist()]

    def random_images(self, tokens: int) -> Images:
        vision, (count, rows, columns) = self.config.vision_config, even_grids(tokens, self.budget)
        axes = [torch.arange(size * vision.pooling_kernel_size) for size in (columns, rows)]
        places, patches = torch.cartesian_prod(*axes), self.budget * self.patches_per_token
        places = pad(places, (0, 0, 0, patches - len(places)), value=-1).repeat(count, 1, 1)
        pixels = torch.rand(count, patches, 3 * vision.patch_size**2)
        return [rows * columns] * count, {"pixel_values": pixels, "image_position_ids": places}

    def export_config(self, config: Any) -> None:
        config.vision_config.default_output_length = self.budget  # vLLM counts tokens by this.
