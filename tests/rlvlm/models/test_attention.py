import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from rlvlm.models.attention import PackedGroups, attend_in_one_call, shared_prefix_attention

SHAPES = st.lists(
    st.tuples(st.integers(1, 6), st.lists(st.integers(0, 5), min_size=1, max_size=4)),
    min_size=1,
    max_size=3,
)


def dense_mask(shapes):
    owners = []
    for group, (prompt, lengths) in enumerate(shapes):
        owners += [(group, -1)] * prompt
        owners += [(group, index) for index, length in enumerate(lengths) for _ in range(length)]
    visible = [[g == h and j in (-1, i) for h, j in owners] for g, i in owners]
    return torch.tensor(visible).tril()


def assert_equal_to_a_dense_mask(attention, shapes, dtype=torch.float32, size=8, **tolerance):
    torch.manual_seed(0)
    mask = dense_mask(shapes)
    sizes = [(4, 8), (2, 8), (2, size)]
    inputs = [torch.randn(len(mask), *part, dtype=dtype, requires_grad=True) for part in sizes]
    groups = PackedGroups.of([[p, *lengths] for p, lengths in shapes], torch.device("cpu"))
    found = attention(*inputs, groups, 0.3)
    by_head = [part.transpose(0, 1) for part in inputs]
    expected = scaled_dot_product_attention(*by_head, mask, scale=0.3, enable_gqa=True)
    expected, upstream = expected.transpose(0, 1), torch.randn_like(found)
    torch.testing.assert_close(found, expected, **tolerance)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
        **tolerance,
    )


# The second is the GPU's.
@pytest.mark.parametrize("attention", [shared_prefix_attention, attend_in_one_call])
@given(SHAPES)
def test_values_and_gradients_equal_a_dense_mask(attention, shapes):
    assert_equal_to_a_dense_mask(attention, shapes)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.bfloat16, 0.04)])
def test_groups_longer_than_the_kernels_tiles(dtype, error):
    shapes = [(530, [300, 1, 70]), (40, [520, 33])]
    assert_equal_to_a_dense_mask(shared_prefix_attention, shapes, dtype, rtol=error, atol=error)


def test_values_may_have_another_size_than_keys():
    assert_equal_to_a_dense_mask(shared_prefix_attention, [(3, [2, 4])], size=6)
