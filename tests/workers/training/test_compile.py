"""The GPU's attention under `torch.compile`, with a plain stand-in for its flash kernel."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import scaled_dot_product_attention

from rlvlm.models import attention, varlen
from rlvlm.models.structure import blocks, compile_blocks
from tests.conftest import extra
from tests.engines import RecordingFsdp, made_up_rollout, ready_to_update, training_setup
from tests.oracle import relative_error
from tests.rows import mixed_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]


def dense(query, key, value, asking, seen, causal, scale):
    """As in flash attention, a causal mask ends at each sequence's last key."""
    sizes = zip(asking.diff().tolist(), seen.diff().tolist(), strict=True)
    mask = torch.block_diag(*(torch.ones(q, k).tril(k - q if causal else k) for q, k in sizes))
    parts = (part.transpose(0, 1) for part in (query, key, value))
    found = scaled_dot_product_attention(*parts, mask.bool(), scale=scale, enable_gqa=True)
    return found.transpose(0, 1)


def forward(query, key, value, asking, seen, most_q, most_k, _, causal, debug, scale=None):
    assert (most_q, most_k) == (asking.diff().max(), seen.diff().max())
    assert asking.dtype == seen.dtype == torch.int32 and query.stride(-1) == key.stride(-1) == 1
    output = torch.empty_like(query).copy_(dense(query, key, value, asking, seen, causal, scale))
    state = [torch.empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return output, torch.zeros(query.shape[1], len(query)), *state, query.new_empty(0)


def backward(by_output, query, key, value, _, __, asking, seen, *rest, scale=None, **unused):
    inputs = [part.detach().requires_grad_() for part in (query, key, value)]
    # A kernel runs below autograd, so this turns it on again.
    nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), nothing),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        output = dense(*inputs, asking, seen, rest[3], scale)
        found = torch.autograd.grad(output, inputs, by_output)
    return tuple(torch.empty_like(x).copy_(grad) for x, grad in zip(inputs, found, strict=True))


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
        with (
            torch.library._scoped_library("aten", "IMPL") as kernels,
            monkeypatch.context() as on_gpu,
        ):
            kernels.impl("_flash_attention_forward", forward, "CPU")
            kernels.impl("_flash_attention_backward", backward, "CPU")
            on_gpu.setattr(varlen, "has_flash_kernel", always)
            on_gpu.setattr(attention, "shared_prefix_attention", attention.attend_in_one_call)
            compiled.update(batch, 0.0)
        assert relative_error(compiled.gradients(), eager.gradients()) < 1e-5
        graphs.append(counter.frame_count)
    # A tower's first layer may get a graph of its own, and so may its layers without windows.
    assert 2 <= graphs[0] == graphs[-1] <= 5, graphs


def always(query, value):
    return True


def test_where_it_cannot_compile_the_run_says_so(tiny):
    assert (
        "not compiled"
        in RecordingFsdp(training_setup(tiny("llama"), "actor.compile=true")).notes[0]
    )
