"""A plain stand-in for the GPU's flash kernel, so that the code around it runs on a CPU."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rlvlm.models.forward.sharing import attention, varlen


@contextmanager
def flash_on_the_cpu():
    with (
        torch.library._scoped_library("aten", "IMPL") as kernels,
        pytest.MonkeyPatch.context() as patch,
    ):
        kernels.impl("_flash_attention_forward", _forward, "CPU")
        kernels.impl("_flash_attention_backward", _backward, "CPU")
        patch.setattr(varlen, "has_flash_kernel", _always)
        patch.setattr(attention, "has_block_kernel", _never)
        yield


def _always(query, value):
    return True


def _never(query, value):
    return False


def _dense(query, key, value, asking, seen, causal, scale=None, **window):
    """As in flash attention, masks are aligned with each sequence's last key."""
    left, right = (window.get(f"window_size_{side}") for side in ("left", "right"))
    masks = []
    for q, k in zip(asking.diff().tolist(), seen.diff().tolist(), strict=True):
        ahead = 0 if causal else k if right in (None, -1) else right
        masks.append(
            torch.ones(q, k).tril(k - q + ahead).triu(-q if left is None else k - q - left)
        )
    parts, mask = (part.transpose(0, 1) for part in (query, key, value)), torch.block_diag(*masks)
    found = scaled_dot_product_attention(*parts, mask.bool(), scale=scale, enable_gqa=True)
    return found.transpose(0, 1)


def _forward(query, key, value, asking, seen, most_q, most_k, _, causal, debug, **options):
    assert (most_q, most_k) == (asking.diff().max(), seen.diff().max())
    assert asking.dtype == seen.dtype == torch.int32 and query.stride(-1) == key.stride(-1) == 1
    output = _dense(query, key, value, asking, seen, causal, **options)
    state = [torch.empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    log_sums = torch.zeros(query.shape[1], len(query))
    return torch.empty_like(query).copy_(output), log_sums, *state, query.new_empty(0)


def _backward(by_output, query, key, value, _, __, asking, seen, *rest, **options):
    inputs = [part.detach().requires_grad_() for part in (query, key, value)]
    # A kernel runs below autograd, so this turns it on again.
    nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), nothing),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        output = _dense(*inputs, asking, seen, rest[3], **options)
        found = torch.autograd.grad(output, inputs, by_output)
    return tuple(torch.empty_like(x).copy_(grad) for x, grad in zip(inputs, found, strict=True))
