"""What differs between model families. A family without an entry gets the generic `Adapter`."""

from typing import Any

from rlvlm.models.adapters.base import Adapter
from rlvlm.models.adapters.gemma import Gemma2, Gemma3, Gemma4
from rlvlm.models.adapters.glm import Glm4V
from rlvlm.models.adapters.internvl import InternVL
from rlvlm.models.adapters.mistral import Mistral3
from rlvlm.models.adapters.qwen import Qwen2VL, Qwen3VL, Qwen3VLMoe, Qwen35
from rlvlm.models.adapters.qwen4 import Qwen4, Qwen4Text
from rlvlm.models.adapters.smolvlm import SmolVLM

#: The tested families.
ADAPTERS: dict[str, type[Adapter]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "glm4v": Glm4V,
    "idefics3": SmolVLM,
    "internvl": InternVL,
    "llama": Adapter,
    "llava": Adapter,
    "mistral": Adapter,
    "mistral3": Mistral3,
    "qwen2_5_vl": Qwen2VL,
    "qwen2_vl": Qwen2VL,
    "qwen3": Adapter,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen4_exp": Qwen4,
    "qwen4_exp_text": Qwen4Text,
    "smolvlm": SmolVLM,
}
#: These families put a tower on any language model, and count as tested only with these.
BACKBONES = {
    "idefics3": ("llama",),
    "internvl": ("qwen2", "qwen3"),
    "llava": ("llama", "mistral", "qwen2"),
    "mistral3": ("ministral3", "mistral"),
    "smolvlm": ("llama",),
}


def adapter_for(config: Any, processor: Any) -> Adapter:
    family, backbone = config.model_type, config.get_text_config().model_type
    tested = family in ADAPTERS and backbone in BACKBONES.get(family, [backbone])
    return ADAPTERS.get(family, Adapter)(config, processor, tested)
