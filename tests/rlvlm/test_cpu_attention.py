import pytest
import torch
from torch.nn import functional

from rlvlm.compat import cpu_attention
from rlvlm.compat.cpu_attention import attend_by_products, fused_attention


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(cpu_attention, "SCORES", 40)
    monkeypatch.setattr(cpu_attention, "FEWEST_QUERIES", 4)


def parts(dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(2, n, 3, 8, dtype=dtype).transpose(1, 2) for n in (11, 9, 9)]


@pytest.mark.parametrize(("scale", "scores"), [(None, 40), (0.3, 40), (None, 100), (0.3, 200)])
def test_products_give_the_fused_kernels_values_and_gradients(scale, scores, monkeypatch):
    monkeypatch.setattr(cpu_attention, "SCORES", scores)  # Part of a head, one head, and two.
    inputs, saved = [part.requires_grad_() for part in parts()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = attend_by_products(*inputs, scale)
    assert not any(tensor.shape[-1:] == (9,) for tensor in saved), "No scores are kept."
    expected, by_output = fused_attention(*inputs, scale=scale), torch.randn(2, 3, 11, 8)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(o, inputs, by_output) for o in (found, expected))
    )


@pytest.mark.parametrize(("bf16", "amx"), [(True, False), (True, True), (False, False)])
def test_they_replace_it_only_for_a_tower_in_bf16_without_amx(monkeypatch, bf16, amx):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", fused_attention)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    used = []
    monkeypatch.setattr(
        cpu_attention, "attend_by_products", lambda *a: used.append(1) or attend_by_products(*a)
    )
    cpu_attention.speed_up_tower_attention()
    attend, inputs = functional.scaled_dot_product_attention, parts(torch.bfloat16)
    attend(*parts())
    attend(*inputs, is_causal=True)
    attend(*inputs, torch.ones(11, 9, dtype=torch.bool))
    attend(inputs[0][:, :, :1], *inputs[1:])
    assert not used
    found = attend(*inputs, attn_mask=None, dropout_p=0.0, scale=0.3, is_causal=False)
    torch.testing.assert_close(found, fused_attention(*inputs, scale=0.3), atol=0.02, rtol=0.02)
    assert len(used) == (bf16 and not amx)
