"""The GPU's attention under `torch.compile`, with a plain stand-in for its flash kernel."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend

from rlvlm.models.forward.norms import fuse_norms
from rlvlm.models.structure import blocks, compile_blocks
from scripts.gpu_check import models
from tests.conftest import extra
from tests.engines import RecordingFsdp, made_up_rollout, ready_to_update, training_setup
from tests.flash import flash_on_the_cpu
from tests.oracle import relative_error
from tests.rows import mixed_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]


@pytest.fixture(autouse=True)
def compiling():
    """Megatron on a CPU turns the compiler off for its whole process."""
    with torch.compiler.set_stance("default"):
        yield


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        extra("qwen3_vl", "aot_eager"),
        extra("qwen2_5_vl", "aot_eager"),
        extra("qwen3_vl", "inductor"),
        extra("gemma3", "aot_eager"),
    ],
)
def test_layers_compile_whole_and_once_and_give_the_same_gradients(
    tiny, monkeypatch, family, backend
):
    setup = training_setup(tiny(family), "algorithm.kl_coef=0")
    eager, compiled = RecordingFsdp(setup), RecordingFsdp(setup)
    counter, rows = CompileCounterWithBackend(backend), mixed_rows("image")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    compile_blocks(blocks(compiled.model))
    graphs = []
    for count, lengths in [(3, (5, 2, 9)), (2, (17, 4, 3, 30)), (len(rows), (8, 21)), (3, (40, 6))]:
        batch = ready_to_update(
            made_up_rollout(eager.spec, rows[-count:], lengths), setup.algorithm
        )
        eager.update(batch, 0.0)
        with flash_on_the_cpu():
            compiled.update(batch, 0.0)
        assert relative_error(compiled.gradients(), eager.gradients()) < 1e-5
        graphs.append(counter.frame_count)
    # A tower's first layer may get a graph of its own, and so may its layers without windows.
    most = 7 if family == "gemma3" else 5  # It has two kinds of decoder layer.
    assert 2 <= graphs[0] == graphs[-1] <= most, graphs


@pytest.mark.parametrize(
    ("rank", "overrides"),
    [(0, {"replay_routing": True}), (4, {}), extra(0, {"gradient_checkpointing": False})],
)
def test_a_deeper_model_compiles_nothing_more(tmp_path, monkeypatch, rank, overrides):
    """A patch that torch tells apart from layer to layer would cost minutes on a real model."""
    sizes = models.tiny(torch.float32)
    sizes = replace(sizes, text=sizes.text | {"num_hidden_layers": 4}, budget=512)
    setup = models.setup_for(sizes, tmp_path, "qwen3_vl_moe", **overrides)
    lora = replace(setup.model.lora, rank=rank)
    engine = RecordingFsdp(replace(setup, model=replace(setup.model, lora=lora)))
    fuse_norms(engine.model)
    counter = CompileCounter()
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    compile_blocks(blocks(engine.model.get_decoder()))
    with flash_on_the_cpu():
        engine.log_probs(models.batch_for(engine.spec, sizes))
    assert counter.frame_count == 1


def test_where_it_cannot_compile_the_run_says_so(tiny):
    assert (
        "not compiled"
        in RecordingFsdp(training_setup(tiny("llama"), "actor.compile=true")).notes[0]
    )
