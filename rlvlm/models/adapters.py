"""What differs between model families. A family without an entry gets the generic `Adapter`."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from rlvlm.compat.transformers import (
    embed_patches_linearly,
    keep_patch_coordinates_exact,
    resume_after_videos,
    settle_pixel_limits,
)
from rlvlm.errors import BadRow
from rlvlm.models.varlen import WINDOWS

Size = tuple[int, int]
#: Each image's count of placeholders, and the model's inputs for all of them.
Images = tuple[list[int], dict[str, torch.Tensor]]
USUAL_IMAGE_TOKENS = 1024  # About a megapixel.


class Adapter:
    def __init__(self, config: Any, processor: Any) -> None:
        self.config = config
        #: None if only the config is known.
        self.processor = processor
        #: A tested family loads a block at a time, and skips `choose_paths`' start-up comparison.
        self.tested = config.model_type in ADAPTERS
        #: Limits on each frame that the processor would ignore, so they are applied before it.
        self.frame_options: dict[str, float] = {}

    def settle_processor(self) -> None:
        """Makes the processor apply the run's options."""

    def modalities(self) -> set[str]:
        if self.processor is None:
            return {"image"} if hasattr(self.config, "vision_config") else set()
        kinds = ("image", "video")
        return {kind for kind in kinds if getattr(self.processor, f"{kind}_processor", None)}

    @property
    def token_side(self) -> int:
        """The pixels along one side of a token, where pictures keep their shape. Otherwise 1."""
        images = self.processor.image_processor
        return images.patch_size * images.merge_size if hasattr(images, "merge_size") else 1

    @property
    def patches_per_token(self) -> int:
        """How many of the tower's positions become one of the language model's."""
        merged = getattr(getattr(self.config, "vision_config", None), "spatial_merge_size", 1)
        return getattr(self.config, "scale_factor", merged) ** 2

    def vllm_obstacle(self, modalities: set[str], device: str, dtype: torch.dtype) -> str | None:
        """Why vLLM can't run this model with these modalities, device and dtype, if known."""
        return None

    def sharing_obstacle(self, longest: int) -> str | None:
        """Why a shared prefix would not be exact for sequences of up to `longest` tokens."""
        text = self.config.get_text_config()
        kinds = set(getattr(text, "layer_types", None) or [])
        if others := kinds - {"full_attention", "sliding_attention"}:
            return f"it has {', '.join(sorted(others))} layers"
        window = getattr(text, "sliding_window", None)
        if window and window < longest and (not kinds or "sliding_attention" in kinds):
            return f"sequences of {longest} tokens exceed its sliding window of {window}"
        return None

    def correct(self, model: Any) -> None:
        """Patches a loaded transformers model where it is slow, or would differ from vLLM's."""

    def placeholder(self, kind: str) -> str:
        """What stands for an image or a video, where the chat template takes only text."""
        if begin := getattr(self.processor, "boi_token", None):  # The processor adds the rest.
            return str(begin)
        ends = [getattr(self.config, f"vision_{end}_token_id", None) for end in ("start", "end")]
        marks = ["" if end is None else self.processor.tokenizer.decode([end]) for end in ends]
        return str(getattr(self.processor, f"{kind}_token", f"<{kind}>")).join(marks)

    def check_media(self, images: int, videos: int) -> None:
        """Raises BadRow for a mix of images and videos that the processor would get wrong."""

    def prompt_positions(
        self, skeleton: Any, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        """Position ids (tokens, axes), from `get_rope_index` in models with several rotary axes."""
        rope_index = getattr(skeleton.base_model, "get_rope_index", None)
        if rope_index is None:
            return torch.arange(len(ids))[:, None]
        given = {"mm_token_type_ids": torch.zeros_like(ids)[None], **inputs}
        names = inspect.signature(rope_index).parameters
        positions, _ = rope_index(ids[None], **{k: v for k, v in given.items() if k in names})
        return positions[:, 0].T.contiguous()

    def completion_positions(self, prompt: torch.Tensor, length: int) -> torch.Tensor:
        """Position ids (length, axes), counted from the prompt's largest id, not its length."""
        return (prompt.max() + 1 + torch.arange(length))[:, None].expand(-1, prompt.shape[1])

    def image_sizes(self, sizes: list[Size], inputs: Mapping[str, Any]) -> list[Size] | None:
        """(width, height) of each image as the model sees it, where that is known."""
        if "image_grid_thw" in inputs:
            patch = self.processor.image_processor.patch_size
            return [(w * patch, h * patch) for _, h, w in inputs["image_grid_thw"].tolist()]
        pixels = inputs.get("pixel_values")
        if pixels is not None and pixels.ndim == 4 and len(pixels) == len(sizes):
            return [(pixels.shape[3], pixels.shape[2])] * len(sizes)
        return None

    def random_images(self, tokens: int) -> Images:
        """As many as fill so many tokens, from the config alone. An untested family has none."""
        if not (self.tested and self.modalities()):
            return [], {}
        vision = self.config.vision_config
        each = (vision.image_size // vision.patch_size) ** 2 // self.patches_per_token
        each += getattr(self.config, "vision_feature_select_strategy", None) == "full"
        each = getattr(self.config, "mm_tokens_per_image", each)
        pixels = torch.randn(max(tokens // (each + 1), 1), 3, vision.image_size, vision.image_size)
        return [each] * len(pixels), {"pixel_values": pixels}

    def export_config(self, config: Any) -> None:
        """Edits a copy of the config in place, to match the weights from `export_weight`."""

    def export_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """A weight as vLLM expects it, in a sync and in a saved folder."""
        return weight


class QwenVL(Adapter):
    def correct(self, model: Any) -> None:
        tower = model.base_model.visual
        tower.config._attn_implementation = WINDOWS  # Otherwise each window is a call of its own.
        embed_patches_linearly(tower.patch_embed.proj)

    def random_images(self, tokens: int) -> Images:
        vision, count = self.config.vision_config, math.ceil(tokens / USUAL_IMAGE_TOKENS)
        rows = math.isqrt(each := max(tokens // count - 1, 1))
        grid = torch.tensor([1, rows, each // rows]).repeat(count, 1)
        grid[:, 1:] *= vision.spatial_merge_size
        width = 3 * vision.temporal_patch_size * vision.patch_size**2
        pixels = torch.randn(int(grid.prod(1).sum()), width)
        return [each // rows * rows] * count, {"pixel_values": pixels, "image_grid_thw": grid}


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

    def settle_processor(self) -> None:
        limits, video = settle_pixel_limits(self.processor, "image"), self.processor.video_processor
        self.frame_options = {key: limits[key] for key in limits.keys() & {"min_pixels"}}
        if most := limits.get("max_pixels"):
            video.cap_pixels_per_frame = True
            video.max_video_tokens = max(1, most // self.token_side**2)
            # The processor never caps a frame below 1.05 times this.
            video.size.shortest_edge = min(video.size.shortest_edge, int(most / 1.05))


class Qwen3VLMoe(Qwen3VL):
    def export_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        # transformers 5.19 holds and saves experts as [E, out, in]; the Hub and vLLM, [E, in, out].
        fused = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        return weight.transpose(1, 2) if fused else weight


class Qwen35(Qwen3VL):
    def vllm_obstacle(self, modalities: set[str], device: str, dtype: torch.dtype) -> str | None:
        if device == "cpu" and dtype != torch.bfloat16:
            return "on a CPU it runs this model's recurrent layers only in bfloat16"
        return None


class Gemma3(Adapter):
    def vllm_obstacle(self, modalities: set[str], device: str, dtype: torch.dtype) -> str | None:
        if device == "cpu" and "image" in modalities:
            return "on a CPU it doesn't let this model's image tokens attend in both directions"
        return None

    def sharing_obstacle(self, longest: int) -> str | None:
        return "its image tokens attend in both directions"


class SmolVLM(Adapter):
    """Idefics3 and SmolVLM.

    vLLM 0.32 takes only tiles of the config's size. A tile k times smaller reads only every k-th
    position embedding, so export keeps just those and shrinks the config's size: outputs are equal.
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

    def vllm_obstacle(self, modalities: set[str], device: str, dtype: torch.dtype) -> str | None:
        if "video" in modalities:
            return "it takes no video for this model"
        if (native := self.config.vision_config.image_size) % self.tile:
            return f"it needs a model.processor.max_image_size that divides {native}"
        return None

    def correct(self, model: Any) -> None:
        keep_patch_coordinates_exact(model.base_model.vision_model.embeddings)

    def check_media(self, images: int, videos: int) -> None:
        if images and videos:
            raise BadRow("this model's processor can't take images and video in one prompt")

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


#: The tested families.
ADAPTERS: dict[str, type[Adapter]] = {
    "gemma3": Gemma3,
    "idefics3": SmolVLM,
    "llama": Adapter,
    "llava": Adapter,
    "qwen2_5_vl": Qwen2VL,
    "qwen2_vl": Qwen2VL,
    "qwen3": Adapter,
    "qwen3_5": Qwen35,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "smolvlm": SmolVLM,
}
