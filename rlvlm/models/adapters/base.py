"""What any model family needs, read from its config and processor. A subclass holds the rest."""

import inspect
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rlvlm.compat.transformers import store_patches_by_token

Size = tuple[int, int]
#: The most of each kind of media in one sequence, for the kinds that a run has.
Counts = Mapping[str, int]
#: Each image's count of placeholders, and the model's inputs for all of them.
Images = tuple[list[int], dict[str, torch.Tensor]]
#: Tensors under the names of vLLM's model, and for each kind, each item's places among the ids.
VllmMedia = tuple[dict[str, torch.Tensor], dict[str, tuple[torch.Tensor, ...]]]
USUAL_IMAGE_TOKENS = 1024  # About a megapixel.
#: A processor's tokens for media are the attributes of these names with `_token` after them.
MARKS = ("image", "video", "audio", "boi", "eoi", "fake_image", "vision_start", "vision_end")


class Adapter:
    #: Whether the Hub has a layer's experts as one tensor, though transformers saves them apart.
    fused_experts = False
    #: False if its language layers break the compiler's graph, which a checkpoint can't hold.
    compiles_whole = True
    #: Whether its sequences lie end to end even when they share nothing.
    always_packs = False
    #: Whether its layers read the ids under an image too, as n-grams do.
    reads_placeholders = False
    #: Whether only vLLM 0.32's newer runner can run it.
    needs_newer_runner = False
    #: Whether it implements `vllm_media`.
    has_vllm_media = False
    #: How many ids before its first placeholder vLLM's model expects a video to start.
    vllm_video_lead = 0

    def __init__(self, config: Any, processor: Any, tested: bool = False) -> None:
        self.config = config
        #: None if only the config is known.
        self.processor = processor
        #: A tested family loads a block at a time, and skips `choose_paths`' start-up comparison.
        self.tested = tested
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
        names = ("scale_factor", "spatial_merge_size", "pooling_kernel_size")
        parts = (self.config, getattr(self.config, "vision_config", None))
        return next((getattr(p, n) for p in parts for n in names if hasattr(p, n)), 1) ** 2

    @property
    def two_way_windows(self) -> set[int | None]:
        """The windows (None for full) of the layers in which an image's tokens see each other."""
        return set()

    @cached_property
    def video_options(self) -> dict[str, Any]:
        """What the video processor gets in a call. The tokenizer's options come before its own."""
        video, given = self.processor.video_processor, self.processor.tokenizer.init_kwargs
        of_processor = {
            name: getattr(video, name, None) for name in video.valid_kwargs.__annotations__
        }
        return video._standardize_kwargs(
            **of_processor | {n: given[n] for n in of_processor.keys() & given.keys()}
        )

    def resize_frame(self, frame: torch.Tensor, count: int) -> torch.Tensor:
        """One of a video's `count` frames (3, H, W), exactly as the processor resizes them all."""
        options = {name: self.video_options[name] for name in ("size", "resample")}
        return self.processor.video_processor.resize(frame[None], **options)[0]

    def reserved_tokens(self) -> set[str]:
        """What a row's text must not contain, since the processor or the model acts on it."""
        return {str(getattr(self.processor, f"{name}_token", None) or "") for name in MARKS} - {""}

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        """Why vLLM can't run this model with these media, device and dtype, if known."""
        return None

    @property
    def needs_older_runner(self) -> bool:
        """Whether vLLM 0.32's newer runner would compute something else than the actor."""
        return False

    @property
    def feeds_vllm_tensors(self) -> bool:
        """Whether vLLM gets the actor's tensors. Otherwise it processes the decoded media again."""
        return self.tested and self.has_vllm_media

    def vllm_processor_options(self) -> dict[str, Any]:
        """Those of the processor's options that vLLM reads only from `mm_processor_kwargs`."""
        return {}

    def vllm_media(self, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> VllmMedia:
        """A segment's media, from the actor's inputs."""
        raise NotImplementedError

    def same_prompt(self, from_vllm: list[int], ours: list[int]) -> bool:
        """Whether vLLM has expanded a prompt's media as the processor did."""
        return from_vllm == ours

    def suppressed_ids(self, generation_config: Any) -> list[int]:
        """Ids that vLLM's model never samples, so that the actor must leave them out too."""
        return []

    def correct(self, model: Any) -> None:
        """Patches a loaded transformers model where it is slow, or would differ from vLLM's."""
        store_patches_by_token(model)
        text = model.config.get_text_config()
        if getattr(text, "attn_logit_softcapping", None) and text._attn_implementation == "sdpa":
            text._attn_implementation = "eager"  # sdpa silently leaves the cap out.

    def placeholder(self, kind: str) -> str:
        """What stands for an image or a video, where the chat template takes only text."""
        names = [(f"{kind}_{end}_token_id", f"vision_{end}_token_id") for end in ("start", "end")]
        ends = [
            getattr(self.config, specific, getattr(self.config, both, None))
            for specific, both in names
        ]
        marks = ["" if end is None else self.processor.tokenizer.decode([end]) for end in ends]
        return str(getattr(self.processor, f"{kind}_token", f"<{kind}>")).join(marks)

    def places(self, ids: torch.Tensor, kind: str) -> torch.Tensor:
        """Where the placeholders of all the images, or of all the videos, are."""
        return (ids == getattr(self.config, f"{kind}_token_id")).nonzero()[:, 0]

    def ends_an_image(self, ids: torch.Tensor, start: int, end: int) -> bool:
        """False if the placeholders from `start` to `end` are a tile that others follow."""
        return True

    def check_media(self, images: int, videos: int) -> None:
        """Raises BadRow for a mix of images and videos that the processor would get wrong."""

    def model_inputs(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From the processor's tensors for one prompt, to ones that can join any other prompt's."""
        return inputs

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
        side, patch = (int(np.max(size)) for size in (vision.image_size, vision.patch_size))
        each = (side // patch) ** 2 // self.patches_per_token
        each += getattr(self.config, "vision_feature_select_strategy", None) == "full"
        each = getattr(self.config, "mm_tokens_per_image", each)
        pixels = torch.randn(max(tokens // (each + 1), 1), 3, side, side)
        return [each] * len(pixels), {"pixel_values": pixels}

    def export_config(self, config: Any) -> None:
        """Edits a copy of the config in place, to match the weights from `export_weight`."""

    def is_exported(self, name: str) -> bool:
        """False for a second name of a tied weight that vLLM's model has no place for."""
        return True

    def export_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """A weight as vLLM expects it, in a sync and in a saved folder."""
        return weight


def even_grids(tokens: int, most: int = USUAL_IMAGE_TOKENS) -> tuple[int, int, int]:
    """The count, rows and columns of images that fill `tokens`, with one token after each."""
    count = math.ceil(tokens / most)
    rows = math.isqrt(each := max(tokens // count - 1, 1))
    return count, rows, each // rows
