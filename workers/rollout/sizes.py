"""The memory of one of a rollout replica's GPUs, by arithmetic."""

import math
from dataclasses import dataclass

from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import beside_changing, key_width, ngram_tables, vision_parameters
from rlvlm.workers.rollout.engine import FEWER_SEQUENCES, MAX_SEQUENCES, RolloutSetup
from rlvlm.workers.sync.kept import SyncPlan

LARGE_GPU = 70 * 2**30
#: Recurrent states for more than `FEWER_SEQUENCES` may take this much of what the weights leave.
RECURRENT_SHARE = 0.25


@dataclass
class RolloutSizes:
    """In bytes."""

    weights: float = 0
    token: float = 0
    #: The sequences that run at once, and the cache that they take whatever their lengths.
    sequences: int = 0
    recurrent: float = 0
    #: Its part of the n-gram tables, which vLLM keeps in host memory.
    tables: float = 0

    @classmethod
    def of(cls, spec: ModelSpec, setup: RolloutSetup, gpu_bytes: float) -> "RolloutSizes":
        split, options = setup.rollout.tensor_parallel, setup.rollout.engine_kwargs
        size, text = setup.dtype.itemsize, spec.config.get_text_config()
        tower = sum(parameter.numel() for parameter in vision_parameters(spec.skeleton))
        tables = sum(table.weight.numel() for table in ngram_tables(spec.skeleton).values())
        language = spec.skeleton.num_parameters() - tower - tables
        weights = size * (language / split + tower)  # Some towers stay whole.
        kinds = getattr(text, "layer_types", None) or [""] * text.num_hidden_layers
        attending = [i for i, kind in enumerate(kinds) if kind != "linear_attention"] or [0]
        cached = 1 if "fp8" in options.get("kv_cache_dtype", "") else size
        token = 2 * cached * sum(key_width(text.per_layer_config[i], split) for i in attending)
        if indexed := kinds.count("indexed_attention"):
            token += size * indexed * text.indexer_head_dim / text.indexer_compress_ratio
        # vLLM wants a block for each sequence. It spans as many layers as cache tokens, and in
        # each it has room for a recurrent layer's state in fp32, and a little for its convolution.
        names = ("num_value_heads", "key_head_dim", "value_head_dim")
        state = 4.2 * math.prod(getattr(text, f"linear_{name}", 0) for name in names) / split
        block, sequences = len(attending) * state, FEWER_SEQUENCES
        if gpu_bytes >= LARGE_GPU:
            share = options.get("gpu_memory_utilization", setup.gpu_memory_share)
            cache = options.get("kv_cache_memory_bytes") or share * gpu_bytes - weights
            room = int(RECURRENT_SHARE * cache / block) if block else MAX_SEQUENCES
            sequences = min(max(room, sequences), MAX_SEQUENCES)
        sequences = options.get("max_num_seqs", sequences)
        return cls(weights, token, sequences, sequences * block, size * tables / split)


def kept_by_vllm(spec: ModelSpec, plan: SyncPlan, sleeps: bool) -> set[str]:
    """The frozen weights that it loads again at each sync, from a copy in host memory."""
    if sleeps:
        return set(plan.frozen) - ngram_tables(spec.skeleton).keys()
    return beside_changing(spec.skeleton, plan.frozen, plan.adapted)
