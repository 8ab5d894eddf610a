"""transformers 5.19: where its models are slow, or differ from vLLM's or from the Hub's files."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion


def under_hub_names(skeleton: Any, name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """By itself, transformers leaves out the `vision_model.` that CLIP towers have on the Hub."""
    if getattr(skeleton, "_weight_conversions", None) is None:
        skeleton._weight_conversions = [
            conversion
            for conversion in get_model_conversion_mapping(skeleton, add_legacy=False)
            if not isinstance(conversion, PrefixChange)
            or conversion.prefix_to_remove == "vision_model"
        ]
    return revert_weight_conversion(skeleton, {name: weight})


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
        own = {edges[key]: value for key, value in limits.items() if kind in kinds}
        part = getattr(processor, f"{kind}_processor")
        part.size = replace(part.size, **size | own)
    return limits


def embed_patches_linearly(convolution: Any) -> None:
    """Qwen's Conv3d covers its whole input, so it is a linear layer, which has faster kernels."""
    convolution.forward = partial(_as_linear, convolution)


def _as_linear(convolution: Any, patches: torch.Tensor) -> torch.Tensor:
    weight, bias = convolution.weight.flatten(1), convolution.bias
    return torch.nn.functional.linear(patches.flatten(1), weight, bias)[..., None, None, None]


def keep_patch_coordinates_exact(embeddings: Any) -> None:
    """Keeps SmolVLM's coordinates in fp32: in bf16, a patch may get its neighbour's position."""
    embeddings.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"pixel_values": named["pixel_values"].float()}),
        with_kwargs=True,
    )
    embeddings.patch_embedding.register_forward_pre_hook(
        lambda layer, args: args[0].to(layer.weight.dtype)
    )
