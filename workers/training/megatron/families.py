"""Which models and parallel sizes the Megatron engine takes, checked before any weights load."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import nn

from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ActorSettings
from rlvlm.workers.training.megatron import weight_map
from rlvlm.workers.training.sharing_check import unknown_layers

_LLAMA = (*weight_map.ATTENTION, *weight_map.DENSE_MLP)
_QWEN3_5 = (*weight_map.GATED_ATTENTION, *weight_map.QK_NORM)
# The rules for each family's attention and MLP. The tower stays transformers' own, and needs none.
FAMILIES: dict[str, tuple[weight_map.Rule, ...]] = {
    "llama": _LLAMA,
    "idefics3": _LLAMA,
    "smolvlm": _LLAMA,
    "qwen2": (*_LLAMA, weight_map.QKV_BIAS),
    "qwen2_5_vl": (*_LLAMA, weight_map.QKV_BIAS),
    "qwen3": (*_LLAMA, *weight_map.QK_NORM),
    "qwen3_5": (*_QWEN3_5, *weight_map.DENSE_MLP),
    "qwen3_5_moe": (*_QWEN3_5, *weight_map.EXPERTS, *weight_map.SHARED_EXPERT),
    "qwen3_vl": (*_LLAMA, *weight_map.QK_NORM),
    "qwen3_vl_moe": (*weight_map.ATTENTION, *weight_map.QK_NORM, *weight_map.EXPERTS),
}


@dataclass(frozen=True)
class Architecture:
    """What the engine needs to know about a language model, whatever its config calls it."""

    rules: tuple[weight_map.Rule, ...]
    text: Any
    #: The transformers name of the language model, with its closing dot.
    prefix: str
    tied: bool
    #: 0 for a dense model.
    experts: int
    #: How many of the first layers have tower features added to their output (Qwen3-VL).
    deepstack: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "Architecture":
        model, config = spec.skeleton, spec.config
        name = next(name for name, module in model.named_modules() if module is model.get_decoder())
        rules, text = FAMILIES[config.model_type], config.get_text_config()
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        deepstack = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ())
        experts = text.num_experts if weight_map.EXPERTS[0] in rules else 0
        return cls(rules, text, f"{name}.", tied, experts, len(deepstack))

    @property
    def hybrid(self) -> bool:
        """Whether it has Qwen3.5's recurrent layers, gated attention and zero-centred norms."""
        return weight_map.GATED_ATTENTION[0] in self.rules

    @property
    def shared_expert(self) -> int:
        """The width of the expert that takes every token, or 0."""
        has_one = weight_map.SHARED_EXPERT[0] in self.rules
        return self.text.shared_expert_intermediate_size if has_one else 0

    def is_recurrent(self, layer: int) -> bool:
        return self.hybrid and self.text.layer_types[layer] == "linear_attention"

    def rules_of(self, layer: int) -> tuple[weight_map.Rule, ...]:
        if not self.is_recurrent(layer):
            return (*weight_map.NORMS, *self.rules)
        mlp = (rule for rule in self.rules if rule.names[0].startswith("mlp."))
        return (*weight_map.NORMS, *weight_map.GATED_DELTA, *mlp)


def check_supported(spec: ModelSpec, actor: ActorSettings, longest: int) -> None:
    if find_spec("megatron") is None:
        raise UserError(
            "actor=megatron needs megatron-core, on Python 3.12 or later. In rlvlm's checkout, "
            "run `pip install '.[megatron]'`, or `scripts/setup --dev` for its own .venv."
        )
    if spec.config.model_type not in FAMILIES:
        raise UserError(
            f"actor=megatron has no weight map for {spec.config.model_type}. "
            f"It takes {', '.join(FAMILIES)}; actor=fsdp takes any model."
        )
    model = Architecture.of(spec)
    if obstacle := unknown_layers(spec) or _variant(model, spec, longest):
        raise UserError(f"actor=megatron can't run this model: {obstacle}. Use actor=fsdp.")
    if spec.settings.lora.rank and spec.peft:
        _require_plain_layers(spec)
    text = model.text
    split = {"key-value heads": text.num_key_value_heads, "vocabulary": text.vocab_size}
    split |= {} if model.experts else {"MLP width": text.intermediate_size}
    split |= {"shared expert's width": model.shared_expert} if model.shared_expert else {}
    split |= {"recurrent key heads": text.linear_num_key_heads} if model.hybrid else {}
    _require_divisor("tensor_parallel", actor.tensor_parallel, split)
    _require_divisor("expert_parallel", actor.expert_parallel, {"experts": model.experts or 1})
    stages, layers = actor.pipeline_parallel, text.num_hidden_layers
    _require_divisor("pipeline_parallel", stages, {"layers": layers})
    if layers // stages < model.deepstack:
        raise UserError(
            f"actor.pipeline_parallel={stages} would move some of the {model.deepstack} deepstack "
            f"layers off the first stage. At most {layers // model.deepstack} would work."
        )


def _variant(model: Architecture, spec: ModelSpec, longest: int) -> str | None:
    """How this model's layers differ from what its family's rules describe, or None."""
    kinds = getattr(model.text, "layer_types", None)
    window = getattr(model.text, "sliding_window", None)
    if window and window < longest and (not kinds or "sliding_attention" in kinds):
        return f"sequences of {longest} tokens exceed its sliding window of {window}"
    if model.text.hidden_act != "silu":
        return f"its activation is {model.text.hidden_act}"
    if model.experts and not getattr(model.text, "norm_topk_prob", True):
        return "its router doesn't normalise the chosen experts' weights"
    for index, layer in enumerate(spec.skeleton.get_decoder().layers):
        described = {name for rule in model.rules_of(index) for name in rule.parts}
        if different := described ^ layer.state_dict().keys():
            return f"its layer {index} differs from the family's in {min(different)}"
    return None


def _require_plain_layers(spec: ModelSpec) -> None:
    """The head and the routers have no layer of their own here, for an adapter to be added to."""
    head = spec.skeleton.get_output_embeddings()
    for name in spec.peft.layers:
        layer = spec.skeleton.get_submodule(name)
        if layer is head or not isinstance(layer, nn.Linear):
            raise spec.peft.folder.error(
                f"is an adapter on {name}, which actor=megatron can't go on training. "
                "Use actor=fsdp, or model.lora.rank=0 to merge it."
            )


def _require_divisor(key: str, size: int, counts: dict[str, int]) -> None:
    divisors = [d for d in range(1, 65) if not any(count % d for count in counts.values())]
    if any(count % size for count in counts.values()):
        listed = ", ".join(f"{name} ({count})" for name, count in counts.items())
        raise UserError(
            f"actor.{key}={size} must divide the model's {listed}. "
            f"These would work: {', '.join(map(str, divisors))}."
        )
