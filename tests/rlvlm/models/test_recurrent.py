"""The shared convolution and delta rule, against each plain sequence computed a token at a time."""

import pytest
import torch
from hypothesis import example, given
from torch.nn.functional import normalize, pad

from rlvlm.models.forward.sharing import recurrent
from rlvlm.models.forward.sharing.trees import PackedTrees
from tests.trees import flat, forests, paths


def assert_equal_to_plain_sequences(shared, plain, forest, shapes, *weights):
    torch.manual_seed(0)
    lengths = forest[1]
    inputs = [torch.rand(sum(lengths), *shape, requires_grad=True) for shape in shapes]
    found = shared(*inputs, *weights, PackedTrees.of(*forest, torch.device("cpu")))
    outputs = [
        plain(*(part[path] for part in inputs), *weights)[len(path) - length :]
        for path, length in zip(paths(*forest), lengths, strict=True)
    ]
    expected, upstream, wanted = torch.cat(outputs), torch.randn_like(found), [*inputs, *weights]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, wanted, upstream),
        torch.autograd.grad(expected, wanted, upstream),
        rtol=1e-4,
        atol=1e-4,
    )


@given(forests())
def test_the_convolution(forest):
    def plain(x, weight):
        return (pad(x, (0, 0, 3, 0)).unfold(0, 4, 1) * weight).sum(-1)

    weight = torch.randn(5, 4, requires_grad=True)
    assert_equal_to_plain_sequences(recurrent.shared_convolution, plain, forest, [(5,)], weight)


def token_by_token(query, key, value, decay, beta, state=0):
    outputs = []
    query, key = (normalize(x.repeat_interleave(2 // x.shape[1], 1), dim=-1) for x in (query, key))
    for q, k, v, g, b in zip(query, key, value, decay, beta, strict=True):
        state = state * g.exp()[:, None, None]
        news = b[:, None] * (v - (k[..., None] * state).sum(1))
        state = state + k[..., None] * news[:, None]
        outputs.append((q[..., None] * state).sum(1) / q.shape[-1] ** 0.5)
    return torch.stack(outputs), state


def like_fla(
    *inputs, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, chunk_indices
):
    """flash-linear-attention's contract: one row of sequences end to end, and a state for each."""
    assert output_final_state and use_qk_l2norm_in_kernel and cu_seqlens.dtype == torch.long
    starts = [
        [n, at // 64] for n, size in enumerate(cu_seqlens.diff()) for at in range(0, size, 64)
    ]
    assert chunk_indices.tolist() == starts and chunk_indices.dtype == torch.long
    parts = [part.squeeze(0).split(cu_seqlens.diff().tolist()) for part in inputs]
    states = [0] * len(parts[0]) if initial_state is None else initial_state
    runs = (token_by_token(*own) for own in zip(*parts, states, strict=True))
    outputs, states = zip(*runs, strict=True)
    return torch.cat(outputs)[None], torch.stack(states)


@pytest.mark.parametrize("fused", [False, True])
@given(forests())
@example(flat([1, 2], [9, 3], [5, 9]))  # Each prompt ends in another call.
def test_the_delta_rule(fused, forest):
    def shared(query, key, value, decay, beta, groups):
        return recurrent.shared_delta_rule(query + 1, key + 1, value, -decay / 4, beta, groups)

    def plain(query, key, value, decay, beta):
        return token_by_token(query + 1, key + 1, value, -decay / 4, beta)[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrent, "CHUNK", 2)
        patch.setattr(recurrent, "STRETCH", 2)
        if fused:
            patch.setattr(recurrent, "is_fused", lambda values, package: True)
            patch.setattr(recurrent, "_kernel", lambda name, fused: like_fla)
        shapes = [(1, 4), (1, 4), (2, 3), (2,), (2,)]
        assert_equal_to_plain_sequences(shared, plain, forest, shapes)


def test_a_gpus_longer_chunks_round_far_less_than_bf16(monkeypatch):
    """One head forgets at once and one hardly at all, and the keys are much alike."""
    torch.manual_seed(0)
    inputs = [torch.randn(700, 2, 16) + 1 for _ in range(3)]
    inputs += [-torch.rand(700, 2) * torch.tensor([30, 0.01]), torch.rand(700, 2)]
    monkeypatch.setattr(recurrent, "CHUNK", recurrent.GPU_CHUNK)
    found = recurrent.shared_delta_rule(
        *inputs, PackedTrees.of(*flat([300, 400]), torch.device("cpu"))
    )
    torch.testing.assert_close(found, token_by_token(*inputs)[0], rtol=1e-4, atol=1e-4)


def test_a_kernel_package_that_fails_to_import_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "broken_kernels.py").write_text("raise RuntimeError('another Triton')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(recurrent, "_in_bf16_on_a_gpu", lambda values: True)
    assert recurrent.is_fused(None, "json") and not recurrent.is_fused(None, "broken_kernels")
