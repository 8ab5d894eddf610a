"""Lets one process run one vLLM engine after another."""

from copy import deepcopy
from unittest import mock

import torch
from torch.nn.functional import linear
from vllm import SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from rlvlm.models.adapters.base import Adapter
from rlvlm.workers.rollout.vllm_engine import VllmEngine
from rlvlm.workers.rollout.vllm_inputs import engine_input

_running = []


def _spoil_weights(model):
    for parameter in model.parameters():
        parameter.data.fill_(9)


class Engine(VllmEngine):
    def spoil_scratch_buffers(self):
        """As a sleep does on a GPU."""
        self.llm.apply_model(lambda model: [b.fill_(9) for b in model.deepstack_input_embeds])

    def drop_weights(self):
        """As a sleep does on a GPU."""
        self.llm.apply_model(_spoil_weights)

    def packed_layers(self):
        """Those whose weights a CPU has copied for its kernels."""
        (found,) = self.llm.apply_model(
            lambda model: [
                name
                for name, layer in model.named_modules()
                if getattr(layer, "cpu_linear", linear) is not linear
            ]
        )
        return found

    def fused_norms(self):
        """How often a short prompt reaches the kernel."""
        kernel = torch.ops._C.fused_add_rms_norm
        with mock.patch.object(torch.ops._C, "fused_add_rms_norm", side_effect=kernel) as spy:
            self.llm.generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
        return spy.call_count

    def tokens_of_the_sizing_video(self):
        """Of the made-up video that vLLM runs at its start, to find how much memory is left."""
        made_up = self.llm.renderer.get_mm_processor().get_dummy_mm_inputs({"video": 1})
        return made_up["mm_placeholders"]["video"][0].get_num_embeds()

    def holds_one_copy_of(self, prompt):
        """Of a video that two open requests each brought along."""
        first, second = (engine_input(self.llm, self.spec, [deepcopy(prompt)]) for _ in range(2))
        return first["mm_kwargs"]["video"][0] is second["mm_kwargs"]["video"][0]


def in_turn(setup):
    while _running:
        _running.pop().llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
    _running.append(Engine(setup))
    return _running[0]


def with_raw_media(setup):
    """As for a family that has no adapter."""
    with mock.patch.object(Adapter, "feeds_vllm_tensors", False):
        engine = in_turn(setup)
    engine.spec.adapter.has_vllm_media = False
    return engine
