"""vLLM 0.32 on a CPU: where it is slow, and where it loses a seed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

#: The kernel takes this many values at a time, and refuses a row that leaves some over.
LANES = 8


def pack_only_for_decoding(model: Any, config: Any) -> None:
    """Each sync repacks every matrix for products of a few rows.

    A tower's products have thousands, and an embedding that is not the head has none.
    """
    language = model.get_language_model() if supports_multimodal(model) else model
    for module in set(model.modules()) - set(language.modules()):
        module._cpu_skip_gemm_dispatch = True
    parts = config.hf_config, config.hf_text_config
    if not any(getattr(part, "tie_word_embeddings", False) for part in parts):
        for module in model.modules():
            if type(module) is VocabParallelEmbedding:
                module.quant_method.process_weights_after_loading = lambda layer: None


def fuse_norms(model: Any) -> None:
    """vLLM has one kernel for adding a residual and normalising, but a CPU gets ten operators."""
    for norm in model.modules():
        is_plain = type(norm) is RMSNorm and norm.has_weight and not norm.variance_size_override
        if is_plain and norm.hidden_size % LANES == 0:
            norm.forward = partial(_add_and_normalise, norm)


def _add_and_normalise(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """Overwrites both inputs, as vLLM does on a GPU."""
    parts: tuple[Any, ...] = x, residual, norm.weight
    if residual is None or not all(p.is_contiguous() and p.dtype == x.dtype for p in parts):
        return norm.forward_native(x, residual)
    torch.ops._C.fused_add_rms_norm(*parts, norm.variance_epsilon)
    return x, residual


_sample_all = CPUModelRunner.sample_tokens


def _sample_tokens(runner: Any, *args: Any) -> Any:
    """A prompt that is cut between two steps draws a token too, and vLLM then winds its
    generator back in a way that only a GPU's allows. So it draws without its generator."""
    generators, is_cut = runner.input_batch.generators, runner.discard_request_mask.np
    aside = {index: generators.pop(index) for index in [*generators] if is_cut[index]}
    try:
        return _sample_all(runner, *args)
    finally:
        generators.update(aside)


CPUModelRunner.sample_tokens = _sample_tokens
