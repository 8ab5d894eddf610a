"""How transformers' weights make up Megatron's. Loading, sync and export all read these rules."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rule:
    #: Megatron's name with local layers, then with Transformer Engine's if that differs.
    names: tuple[str, ...]
    #: The transformers weights that make up the Megatron weight.
    parts: tuple[str, ...]
    #: The axis that tensor parallelism splits, if any.
    axis: int | None = None
    #: How several parts' rows alternate: once per key-value `head` or per tensor-parallel `rank`.
    interleave: str | None = None

    @property
    def per_expert(self) -> bool:
        """Whether transformers stacks all experts in one tensor, where Megatron has one each."""
        return "{expert}" in self.names[0]


def _qkv(kind: str) -> Rule:
    parts = tuple(f"self_attn.{letter}_proj.{kind}" for letter in "qkv")
    return Rule((f"self_attention.linear_qkv.{kind}",), parts, axis=0, interleave="head")


def _expert(linear: str, part: str) -> Rule:
    local = f"mlp.experts.local_experts.{{expert}}.{linear}.weight"
    return Rule((local, f"mlp.experts.{linear}.weight{{expert}}"), (f"mlp.experts.{part}",))


ATTENTION = (
    Rule(
        ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
        ("input_layernorm.weight",),
    ),
    _qkv("weight"),
    Rule(("self_attention.linear_proj.weight",), ("self_attn.o_proj.weight",), axis=1),
    Rule(
        ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
        ("post_attention_layernorm.weight",),
    ),
)
QKV_BIAS = _qkv("bias")
QK_NORM = (
    Rule(("self_attention.q_layernorm.weight",), ("self_attn.q_norm.weight",)),
    Rule(("self_attention.k_layernorm.weight",), ("self_attn.k_norm.weight",)),
)
DENSE_MLP = (
    Rule(("mlp.linear_fc1.weight",), ("mlp.gate_proj.weight", "mlp.up_proj.weight"), 0, "rank"),
    Rule(("mlp.linear_fc2.weight",), ("mlp.down_proj.weight",), axis=1),
)
EXPERTS = (
    Rule(("mlp.router.weight",), ("mlp.gate.weight",)),
    _expert("linear_fc1", "gate_up_proj"),
    _expert("linear_fc2", "down_proj"),
)
EMBEDDING = Rule(("embedding.word_embeddings.weight",), ("embed_tokens.weight",), axis=0)
FINAL_NORM = Rule(("decoder.final_layernorm.weight",), ("norm.weight",))
HEAD = Rule(("output_layer.weight",), ("lm_head.weight",), axis=0)


def fuse(parts: Sequence[Tensor], runs: int) -> Tensor:
    """Alternates the parts' rows in `runs` runs, so that a split keeps matching rows together."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.unflatten(0, (runs, -1)) for part in parts], 1).flatten(0, 1)


def unfuse(whole: Tensor, shapes: Sequence[torch.Size], runs: int) -> list[Tensor]:
    if len(shapes) == 1:
        return [whole]
    pieces = whole.unflatten(0, (runs, -1)).split([shape[0] // runs for shape in shapes], 1)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
