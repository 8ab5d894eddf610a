import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from rlvlm.models.attention import PackedGroup, shared_prefix_attention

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


@given(SHAPES)
def test_values_and_gradients_equal_a_dense_mask(shapes):
    torch.manual_seed(0)
    mask = dense_mask(shapes)
    inputs = [torch.randn(len(mask), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    groups = [PackedGroup.of(prompt, lengths, torch.device("cpu")) for prompt, lengths in shapes]
    found = shared_prefix_attention(*inputs, groups, 0.3)
    by_head = [part.transpose(0, 1) for part in inputs]
    expected = scaled_dot_product_attention(*by_head, mask, scale=0.3, enable_gqa=True)
    expected, upstream = expected.transpose(0, 1), torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )
