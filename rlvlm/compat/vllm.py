"""vLLM 0.32: weights that come from outside, and a shared compile cache."""

import copy
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from vllm.compilation.backends import CompilerManager
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import dummy_loader, register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.platforms import current_platform

LOAD_FORMAT = "rlvlm_empty"
#: On a GPU, these leave a layer's weights as they were loaded.
PLAIN_METHODS = (
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "Qwen4ExpPLEUnquantizedEmbeddingMethod",
)


@register_model_loader(LOAD_FORMAT)
class EmptyLoader(DummyModelLoader):
    """The dummy loader also scrambles buffers that no sync restores, such as Qwen's pixel mean."""

    def load_weights(self, model: Any, model_config: object) -> None:
        kept = {name: value.clone() for name, value in model.named_buffers() if not value.is_meta}
        with mock.patch.object(dummy_loader, "initialize_single_dummy_weight", _fill):
            super().load_weights(model, model_config)
        for name, buffer in model.named_buffers():
            if name in kept:
                buffer.copy_(kept[name])
        if current_platform.is_cpu():
            from rlvlm.compat import vllm_cpu

            vllm_cpu.pack_only_for_decoding(model, model_config)
            vllm_cpu.fuse_norms(model)


def _fill(tensor: Any) -> None:
    """A CPU takes minutes to draw the random numbers of a large n-gram table."""
    if tensor.is_cpu:
        tensor.detach().zero_()
    else:
        initialize_single_dummy_weight(tensor)


def _loads_in_place(layer: Any, on_cpu: bool) -> bool:
    """Whether it still has its weights as they were loaded."""
    if (method := getattr(layer, "quant_method", None)) is None:
        return not hasattr(layer, "process_weights_after_loading")
    if on_cpu:
        is_linear = isinstance(method, UnquantizedLinearMethod)
        is_unpacked = is_linear and getattr(layer, "_cpu_skip_gemm_dispatch", False)
        return is_unpacked or isinstance(layer, VocabParallelEmbedding)
    for kind in type(method).__mro__:
        if kind.__name__ in PLAIN_METHODS or "process_weights_after_loading" in vars(kind):
            return kind.__name__ in PLAIN_METHODS  # A subclass may derive tensors from them.
    return False


class Reload:
    """vLLM's own, from which whole layers may be left out.

    It would load every layer into a new one on the GPU, and copy that back. So it gets only those
    whose weights must be quantised or repacked.
    """

    def __init__(self, model: Any, on_cpu: bool) -> None:
        methods: list[Any] = [
            getattr(part, "quant_method", None) for part in model.modules() if on_cpu
        ]
        self.model, self._on_cpu = model, on_cpu
        self._kernels = [(part, part.moe_kernel) for part in methods if hasattr(part, "moe_kernel")]
        for method, _ in self._kernels:  # On a CPU, experts are repacked only if they have none.
            method.moe_kernel = None
        layers = [layer for layer in model.modules() if not _loads_in_place(layer, on_cpu)]
        with mock.patch.object(model, "modules", lambda: layers):
            layerwise.initialize_layerwise_reload(model)

    def finish(self, config: Any) -> dict[str, int]:
        """Gives the layers that got fewer values than they hold, with how many they got."""
        found = {n: layerwise.get_layerwise_info(layer) for n, layer in self.model.named_modules()}
        unfilled = {n: layer.load_numel for n, layer in found.items() if layer.load_numel}
        layerwise.finalize_layerwise_reload(self.model, config)
        for layer in self.model.modules():
            if self._on_cpu and isinstance(layer, VocabParallelEmbedding):  # A head's packed copy.
                layer.quant_method.process_weights_after_loading(layer)
        for method, kernel in self._kernels:
            method.moe_kernel = method.moe_kernel or kernel
        return unfilled


# It would say so of each frozen layer, at each sync.
layerwise.logger.addFilter(lambda record: "Failed to load weights" not in str(record.msg))


def clear_deepstack_buffers(model: Any) -> None:
    """Zeroes Qwen3-VL's scratch buffers, which hold garbage after a sleep."""
    for scratch in getattr(model, "deepstack_input_embeds", None) or ():
        scratch.zero_()


_save_in_place = CompilerManager.save_to_file


def _save_whole(manager: Any) -> None:
    """vLLM rewrites its cache's index in place, and a replica that reads it meanwhile crashes."""
    aside = copy.copy(manager)
    aside.cache_file_path = f"{manager.cache_file_path}.{uuid.uuid4().hex}"
    _save_in_place(aside)
    with suppress(FileNotFoundError):  # It had nothing new to write.
        Path(aside.cache_file_path).replace(manager.cache_file_path)


CompilerManager.save_to_file = _save_whole


def prepare_qwen4_for_sleep(runner: Any, model: Any) -> None:
    """A sleep keeps only buffers, which leaves out a constant and takes in gigabytes of scratch."""
    state = getattr(runner, "model_state", None)
    if (offsets := getattr(state, "ngram_context_offsets", None)) is not None:
        model.register_buffer("ngram_context_offsets", offsets, persistent=False)
    for layer in model.modules():
        if (scratch := layer._buffers.pop("topk_indices_buffer", None)) is not None:
            layer.topk_indices_buffer = scratch
