"""How transformers' weights make up Megatron's. Loading, sync and export all read these rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
    #: How several parts' rows alternate: once per tensor-parallel `rank`, per key-value `head` or
    #: `gated head`, or per key head of a recurrent layer, a `delta head`.
    interleave: str | None = None

    @property
    def per_expert(self) -> bool:
        """Whether transformers stacks all experts in one tensor, where Megatron has one each."""
        return "{expert}" in self.names[0]


def _qkv(kind: str, interleave: str = "head") -> Rule:
    parts = tuple(f"self_attn.{letter}_proj.{kind}" for letter in "qkv")
    return Rule((f"self_attention.linear_qkv.{kind}",), parts, axis=0, interleave=interleave)


def _expert(linear: str, part: str) -> Rule:
    local = f"mlp.experts.local_experts.{{expert}}.{linear}.weight"
    return Rule((local, f"mlp.experts.{linear}.weight{{expert}}"), (f"mlp.experts.{part}",))


def _mlp(ours: str, theirs: str) -> tuple[Rule, ...]:
    first = (f"{theirs}.gate_proj.weight", f"{theirs}.up_proj.weight")
    return (
        Rule((f"{ours}.linear_fc1.weight",), first, axis=0, interleave="rank"),
        Rule((f"{ours}.linear_fc2.weight",), (f"{theirs}.down_proj.weight",), axis=1),
    )


def _delta(name: str, *parts: str, axis: int | None, interleave: str | None = None) -> Rule:
    theirs = tuple(f"linear_attn.{part}" for part in parts)
    return Rule((f"self_attention.{name}",), theirs, axis, interleave)


NORMS = (
    Rule(
        ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
        ("input_layernorm.weight",),
    ),
    Rule(
        ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
        ("post_attention_layernorm.weight",),
    ),
)
_OUTPUT = Rule(("self_attention.linear_proj.weight",), ("self_attn.o_proj.weight",), axis=1)
ATTENTION = (_qkv("weight"), _OUTPUT)
GATED_ATTENTION = (_qkv("weight", "gated head"), _OUTPUT)
QKV_BIAS = _qkv("bias")
QK_NORM = (
    Rule(("self_attention.q_layernorm.weight",), ("self_attn.q_norm.weight",)),
    Rule(("self_attention.k_layernorm.weight",), ("self_attn.k_norm.weight",)),
)
_DELTA_INPUTS = tuple(f"in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))
GATED_DELTA = (
    _delta("in_proj.weight", *_DELTA_INPUTS, axis=0, interleave="delta head"),
    _delta("convolution", "conv1d.weight", axis=0, interleave="delta head"),
    _delta("A_log", "A_log", axis=0),
    _delta("dt_bias", "dt_bias", axis=0),
    _delta("norm.weight", "norm.weight", axis=None),
    _delta("out_proj.weight", "out_proj.weight", axis=1),
)
DENSE_MLP = _mlp("mlp", "mlp")
SHARED_EXPERT = (
    *_mlp("mlp.shared_experts", "mlp.shared_expert"),
    Rule(("mlp.shared_experts.gate.weight",), ("mlp.shared_expert_gate.weight",)),
)
EXPERTS = (
    Rule(("mlp.router.weight",), ("mlp.gate.weight",)),
    _expert("linear_fc1", "gate_up_proj"),
    _expert("linear_fc2", "down_proj"),
)
EMBEDDING = Rule(("embedding.word_embeddings.weight",), ("embed_tokens.weight",), axis=0)
FINAL_NORM = Rule(("decoder.final_layernorm.weight",), ("norm.weight",))
HEAD = Rule(("output_layer.weight",), ("lm_head.weight",), axis=0)


@dataclass(frozen=True)
class Interleaving:
    """Alternates the parts' rows in `runs` runs, so that a split keeps matching rows together."""

    runs: int = 1
    #: The order in which to take the first part's rows, if a run's are not next to each other.
    order: Tensor | None = None

    @classmethod
    def of(cls, kind: str | None, text: Any, ranks: int) -> "Interleaving":
        if kind == "gated head":  # Each query is followed by its gate, not by the next query.
            heads = text.num_key_value_heads
            rows = torch.arange(2 * text.num_attention_heads * text.head_dim)
            return cls(heads, rows.view(heads, -1, 2, text.head_dim).transpose(1, 2).flatten())
        if kind == "delta head":  # All heads' queries, then their keys, and then their values.
            heads = text.linear_num_key_heads
            sizes = [heads * text.linear_key_head_dim] * 2
            sizes.append(text.linear_num_value_heads * text.linear_value_head_dim)
            return cls(heads, cls(heads).fuse(torch.arange(sum(sizes)).split(sizes)))
        return cls({"head": text.num_key_value_heads, "rank": ranks, None: 1}[kind])

    def fuse(self, parts: Sequence[Tensor]) -> Tensor:
        if self.order is not None:
            parts = [parts[0][self.order], *parts[1:]]
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part.unflatten(0, (self.runs, -1)) for part in parts], 1).flatten(0, 1)

    def unfuse(self, whole: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        parts = [whole]
        if len(shapes) > 1:
            heights = [shape[0] // self.runs for shape in shapes]
            pieces = whole.unflatten(0, (self.runs, -1)).split(heights, 1)
            parts = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        if self.order is not None:
            parts[0] = parts[0][self.order.argsort()]
        return parts
