"""transformers 5.19: where its models are slow, or differ from vLLM's or from the Hub's files."""

import sys
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, partial, wraps
from inspect import unwrap
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.integrations import moe
from transformers.models.auto import tokenization_auto

from rlvlm.compat.torch import with_zeros_for_idle_experts

RECURRENT_KERNELS = {
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
}


def under_hub_names(
    skeleton: Any, name: str, weight: torch.Tensor, fused_experts: bool
) -> dict[str, torch.Tensor]:
    """By itself, transformers leaves out the `vision_model.` that CLIP towers have on the Hub."""
    if fused_experts and ".experts." in name:
        return {name: weight}
    if getattr(skeleton, "_weight_conversions", None) is None:
        skeleton._weight_conversions = [
            conversion
            for conversion in get_model_conversion_mapping(skeleton, add_legacy=False)
            if not isinstance(conversion, PrefixChange)
            or conversion.prefix_to_remove == "vision_model"
        ]
    return revert_weight_conversion(skeleton, {name: weight})


def tokenizer_follows_name(config: Any) -> bool:
    """For some Hub ids, transformers ignores the tokenizer's class. A copy has another name."""
    names = tokenization_auto.MODEL_IDS_TO_TOKENIZERS_BACKEND
    return any(fnmatch(config.name_or_path.lower(), pattern) for pattern in names)


def resume_after_videos(positions: torch.Tensor, video: torch.Tensor) -> torch.Tensor:
    """Qwen2-VL's text should follow a video's last time step, not its height or width."""
    for end in ((video[:-1] & ~video[1:]).nonzero().flatten() + 1).tolist():
        positions[end:] += positions[:end].max() + 1 - positions[end].min()
    return positions


def settle_pixel_limits(processor: Any, *kinds: str) -> dict[str, int]:
    """Writes `size` into Qwen's processors, and the pixel limits, which it gives, into `kinds`.

    `from_pretrained` leaves them with the tokenizer, from where they would be passed to each
    call, with a FutureWarning.
    """
    given = processor.tokenizer.init_kwargs
    edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    size = given.pop("size", None) or {}
    limits = {key: value for key in edges if (value := given.pop(key, None))}
    for kind in ("image", "video"):
        bounds = {edges[key]: value for key, value in limits.items() if kind in kinds}
        part = getattr(processor, f"{kind}_processor")
        part.size = replace(part.size, **size | bounds)
    return limits


def embed_patches_linearly(convolution: Any) -> None:
    """Qwen's Conv3d covers its whole input, so it is a linear layer, which has faster kernels."""
    convolution.forward = partial(_as_linear, convolution)


def _as_linear(convolution: Any, patches: torch.Tensor) -> torch.Tensor:
    weight, bias = convolution.weight.flatten(1), convolution.bias
    return torch.nn.functional.linear(patches.flatten(1), weight, bias)[..., None, None, None]


def store_patches_by_token(model: Any) -> None:
    """SigLIP's tokens are a transposed view of this output, which every layer would copy twice."""
    for name, layer in model.named_modules():
        if name.endswith(".patch_embedding") and isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(
                lambda _, args, patches: patches.contiguous(memory_format=torch.channels_last)
            )


def keep_patch_coordinates_exact(embeddings: Any) -> None:
    """Keeps SmolVLM's coordinates in fp32: in bf16, a patch may get its neighbour's position."""
    embeddings.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"pixel_values": named["pixel_values"].float()}),
        with_kwargs=True,
    )
    embeddings.patch_embedding.register_forward_pre_hook(
        lambda layer, args: args[0].to(layer.weight.dtype)
    )


def pass_frame_counts(model: Any) -> None:
    """Gemma 4 fails on any video: `forward` leaves out the counts that `get_video_features` needs.

    They only split the features by video, and `forward` joins those again.
    """
    model.get_video_features = partial(_as_one_video, model)


def _as_one_video(model: Any, frames: torch.Tensor, places: torch.Tensor, **options: Any) -> Any:
    counts = torch.tensor([len(frames)], device="cpu")
    return type(model).get_video_features(model, frames, places, counts, **options)


def frames_as_images(
    inputs: dict[str, torch.Tensor], are_frames: torch.Tensor
) -> dict[str, torch.Tensor]:
    """GLM-4V fails on a batch with both images and video, since they have the same placeholder.

    It encodes and places each pair of frames as it does an image, so the outputs are equal.
    """
    inputs = dict(inputs)
    videos, frames = inputs.pop("video_grid_thw"), inputs.pop("pixel_values_videos")
    grids = videos.new_ones(len(are_frames), 3)
    grids[are_frames, 1:] = videos[:, 1:].repeat_interleave(videos[:, 0], 0)
    grids[~are_frames] = inputs.get("image_grid_thw", grids[:0])
    of_frames = are_frames.repeat_interleave(grids.prod(1))
    pixels = frames.new_empty(len(of_frames), frames.shape[1])
    pixels[of_frames], pixels[~of_frames] = frames, inputs.get("pixel_values", frames[:0])
    return inputs | {"pixel_values": pixels, "image_grid_thw": grids}


def attend_within_each_image(tower: Any, attention: str) -> None:
    """Pixtral would score every pair of patches in a batch, and mask those of different images."""

    def with_spans(tower: Any, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        patches = (named["image_sizes"] // tower.patch_size).prod(1)
        offsets = torch.nn.functional.pad(patches.cumsum(0), (1, 0)).int()
        return args, named | {"cu_seq_lens_q": offsets, "max_length_q": int(patches.max())}

    def unmasked(*args: Any, **named: Any) -> Any:
        return AttentionInterface()[attention](*args[:4], **named)

    AttentionInterface.register(name := f"{attention}_unmasked", unmasked)
    tower.config._attn_implementation = name
    tower.register_forward_pre_hook(with_spans, with_kwargs=True)


def keep_a_lone_image_token(projector: Any) -> None:
    """Mistral 3 squeezes the first axis of its projector's output, which may be the tokens'."""
    projector.register_forward_hook(lambda _, args, features: features[None])


def add_deep_features_by_index(decoder: Any) -> None:
    """Qwen3-VL indexes with a mask after each of its first layers, and so waits for the GPU."""
    if hasattr(decoder, "_deepstack_process"):
        decoder._deepstack_process = with_deep_features


def with_deep_features(
    hidden: torch.Tensor, marked: torch.Tensor, features: torch.Tensor
) -> torch.Tensor:
    """`hidden` (sequences, tokens, width), with a row of `features` added at each marked token."""
    places = marked.flatten().nonzero_static(size=len(features))[:, 0]
    return hidden.flatten(0, 1).index_add(0, places, features.to(hidden.dtype)).view_as(hidden)


@cache
def fuse_only_in_bf16_on_gpus(module_name: str) -> None:
    """A recurrent model calls its fused kernels wherever they are installed, even on a CPU."""

    def chosen(fused: Any) -> Any:
        @wraps(fused)
        def call(first: torch.Tensor, *args: Any, **named: Any) -> Any:
            fits = first.is_cuda and first.dtype == torch.bfloat16
            return (fused if fits else unwrap(fused))(first, *args, **named)

        return call

    module = sys.modules[module_name]
    for name in RECURRENT_KERNELS & vars(module).keys():
        setattr(module, name, chosen(getattr(module, name)))


def _guarded_mm(tokens: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return _grouped_mm(tokens, with_zeros_for_idle_experts(weights, offs), offs)


# Every family's experts go through this one function.
_grouped_mm, moe._grouped_mm = moe._grouped_mm, _guarded_mm
