"""The memory of one of a rollout replica's GPUs, by arithmetic."""

import math
from dataclasses import dataclass

from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import key_width, vision_parameters
from rlvlm.workers.rollout.engine import MAX_SEQUENCES, RolloutSetup


@dataclass
class RolloutSizes:
    """In bytes."""

    weights: float
    token: float
    #: The sequences that run at once, and the cache that they take whatever their lengths.
    sequences: int
    recurrent: float

    @classmethod
    def of(cls, spec: ModelSpec, setup: RolloutSetup) -> "RolloutSizes":
        split, options = setup.rollout.tensor_parallel, setup.rollout.engine_kwargs
        size, text = setup.dtype.itemsize, spec.config.get_text_config()
        tower = sum(parameter.numel() for parameter in vision_parameters(spec.skeleton))
        weights = (
            spec.skeleton.num_parameters() - tower
        ) / split + tower  # Some towers stay whole.
        kinds = getattr(text, "layer_types", None) or [""] * text.num_hidden_layers
        attending = [i for i, kind in enumerate(kinds) if kind != "linear_attention"] or [0]
        cached = 1 if "fp8" in options.get("kv_cache_dtype", "") else size
        token = 2 * cached * sum(key_width(text.per_layer_config[i], split) for i in attending)
        # vLLM wants a block for each sequence. It spans as many layers as cache tokens, and in
        # each it has room for a recurrent layer's state in fp32, and a little for its convolution.
        names = ("num_value_heads", "key_head_dim", "value_head_dim")
        state = 4.2 * math.prod(getattr(text, f"linear_{name}", 0) for name in names) / split
        sequences = options.get("max_num_seqs", MAX_SEQUENCES)
        return cls(weights * size, token, sequences, sequences * len(attending) * state)
