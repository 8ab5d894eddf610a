from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlvlm.models.forward.sharing import varlen
from rlvlm.models.forward.sharing.attention import shared_prefix_attention
from rlvlm.models.forward.sharing.trees import PackedTrees
from tests.flash import flash_on_the_cpu
from tests.trees import flat, forests, paths


def dense_mask(forest, window, images):
    """`images` numbers each token's image from 1, or is 0 for text."""
    mask = torch.zeros(len(images), len(images), dtype=torch.bool)
    for path in map(torch.tensor, paths(*forest)):
        place, image = torch.arange(len(path)), images[path]
        seen = (place[:, None] >= place) | ((image[:, None] == image) & (image > 0))
        mask[path[:, None], path] = seen & (place[:, None] - place < (window or len(path)))
    return mask


def random_images(lengths):
    """No image runs on into another node."""
    parts = [torch.rand(count) < 0.6 for count in lengths if count]
    marked = torch.cat([own.index_fill(0, torch.tensor(0), False) for own in parts])
    return (~marked).cumsum(0) * marked


def assert_equal_to_a_dense_mask(
    forest, window=None, cap=None, two_way=False, dtype=torch.float32, size=8, **tolerance
):
    torch.manual_seed(0)
    images = random_images(forest[1])
    mask = dense_mask(forest, window, images * two_way)
    sizes = [(4, 8), (2, 8), (2, size)]
    inputs = [torch.randn(len(mask), *part, dtype=dtype, requires_grad=True) for part in sizes]
    groups = PackedTrees.of(*forest, torch.device("cpu"), images > 0, [window] * two_way)
    found = shared_prefix_attention(*inputs, groups, 0.3, window, cap)
    query, key, value = (x.float().repeat_interleave(4 // x.shape[1], 1) for x in inputs)
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
    scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(~mask, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).to(dtype)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(found, expected, **tolerance)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
        **tolerance,
    )


@pytest.mark.parametrize("kernels", [nullcontext, flash_on_the_cpu], ids=["cpu", "gpu"])
@pytest.mark.parametrize("two_way", [False, True])
@given(forests(), st.sampled_from([None, 1, 2, 5]), st.sampled_from([None, None, 0.5]))
def test_values_and_gradients_equal_a_dense_mask(kernels, two_way, forest, window, cap):
    with kernels(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "TILE", 3)
        assert_equal_to_a_dense_mask(forest, window, cap, two_way)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.bfloat16, 0.04)])
def test_groups_longer_than_the_kernels_tiles(dtype, error, window):
    forest = flat([530, 300, 1, 70], [40, 520, 33])
    assert_equal_to_a_dense_mask(forest, window, dtype=dtype, rtol=error, atol=error)


def test_values_may_have_another_size_than_keys():
    assert_equal_to_a_dense_mask(flat([3, 2, 4]), size=6)
