"""vLLM 0.32: weights that come from outside, a shared compile cache, and seeds on a CPU."""

import copy
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm.compilation.backends import CompilerManager
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform

LOAD_FORMAT = "rlvlm_empty"


@register_model_loader(LOAD_FORMAT)
class EmptyLoader(DummyModelLoader):
    """The dummy loader also scrambles buffers that no sync restores, such as Qwen's pixel mean."""

    def load_weights(self, model: Any, model_config: object) -> None:
        kept = {name: value.clone() for name, value in model.named_buffers() if not value.is_meta}
        super().load_weights(model, model_config)
        for name, buffer in model.named_buffers():
            if name in kept:
                buffer.copy_(kept[name])


def forget_cpu_expert_kernels(model: Any) -> None:
    """On a CPU, new expert weights are repacked only if they have no kernel yet."""
    for module in model.modules():
        if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
            module.quant_method.moe_kernel = None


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


if current_platform.is_cpu():
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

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
