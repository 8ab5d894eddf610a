"""RMSNorm by torch's fused kernel. transformers' own makes seven passes, most of them in fp32."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn


def _scaled(layer: Any, hidden: Tensor) -> Tensor:
    if hidden.dtype != layer.weight.dtype:
        return type(layer).forward(layer, hidden)
    return nn.functional.rms_norm(hidden, hidden.shape[-1:], layer.weight, layer.variance_epsilon)


def _zero_centred(layer: Any, hidden: Tensor) -> Tensor:
    """In fp32, since 1 + weight in bf16 would lose most of a small weight."""
    scale = 1 + layer.weight.float()
    return nn.functional.rms_norm(hidden.float(), scale.shape, scale, layer.eps).type_as(hidden)


#: By the layer's class, without its ending `RMSNorm`.
FORMS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    **dict.fromkeys(["Qwen2", "Qwen2VL", "Qwen2_5_VL", "Qwen3", "Qwen3Moe"], _scaled),
    **dict.fromkeys(["Qwen3VLText", "Qwen3VLMoeText", "Glm4v", "Llama"], _scaled),
    **dict.fromkeys(["Mistral", "Mistral3", "Ministral3", "Pixtral"], _scaled),
    **dict.fromkeys(["Qwen3_5", "Qwen3_5Moe", "Gemma2", "Gemma3"], _zero_centred),
}


def fuse_norms(model: nn.Module) -> None:
    """For a GPU. A CPU has no such kernel."""
    for layer in model.modules():
        form = FORMS.get(type(layer).__name__.removesuffix("RMSNorm"))
        # A model's own code may have another formula under the same name.
        if form and type(layer).__module__.startswith("transformers.models."):
            # With a partial, torch.compile would compile each layer anew.
            layer.forward = MethodType(form, layer)
