"""Which models and parallel sizes the Megatron engine takes, checked before any weights load."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ActorSettings
from rlvlm.workers.training.megatron import weight_map

_LLAMA = (*weight_map.ATTENTION, *weight_map.DENSE_MLP)
# The rules for each family's decoder layer. The tower stays transformers' own, and needs none.
FAMILIES: dict[str, tuple[weight_map.Rule, ...]] = {
    "llama": _LLAMA,
    "idefics3": _LLAMA,
    "smolvlm": _LLAMA,
    "qwen2": (*_LLAMA, weight_map.QKV_BIAS),
    "qwen2_5_vl": (*_LLAMA, weight_map.QKV_BIAS),
    "qwen3": (*_LLAMA, *weight_map.QK_NORM),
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
    if obstacle := spec.adapter.sharing_obstacle(longest) or _variant(model, spec):
        raise UserError(f"actor=megatron can't run this model: {obstacle}. Use actor=fsdp.")
    text = model.text
    split = {"key-value heads": text.num_key_value_heads, "vocabulary": text.vocab_size}
    split |= {} if model.experts else {"MLP width": text.intermediate_size}
    _require_divisor("tensor_parallel", actor.tensor_parallel, split)
    _require_divisor("expert_parallel", actor.expert_parallel, {"experts": model.experts or 1})
    stages, layers = actor.pipeline_parallel, text.num_hidden_layers
    _require_divisor("pipeline_parallel", stages, {"layers": layers})
    if layers // stages < model.deepstack:
        raise UserError(
            f"actor.pipeline_parallel={stages} would move some of the {model.deepstack} deepstack "
            f"layers off the first stage. At most {layers // model.deepstack} would work."
        )


def _variant(model: Architecture, spec: ModelSpec) -> str | None:
    """How this model's layers differ from what its family's rules describe, or None."""
    if model.text.hidden_act != "silu":
        return f"its activation is {model.text.hidden_act}"
    if model.experts and not getattr(model.text, "norm_topk_prob", True):
        return "its router doesn't normalise the chosen experts' weights"
    described = {name for rule in model.rules for name in rule.parts}
    for index, layer in enumerate(spec.skeleton.get_decoder().layers):
        if different := described ^ layer.state_dict().keys():
            return f"its layer {index} differs from the family's in {min(different)}"
    return None


def _require_divisor(key: str, size: int, counts: dict[str, int]) -> None:
    divisors = [d for d in range(1, 65) if not any(count % d for count in counts.values())]
    if any(count % size for count in counts.values()):
        listed = ", ".join(f"{name} ({count})" for name, count in counts.items())
        raise UserError(
            f"actor.{key}={size} must divide the model's {listed}. "
            f"These would work: {', '.join(map(str, divisors))}."
        )
