import pickle

import torch

from rlvlm.weights import Weight, in_buckets


def test_buckets_are_bounded_and_a_larger_tensor_travels_alone():
    weights = [Weight((str(size),), torch.zeros(size)) for size in (4, 5, 2, 30, 1)]
    buckets = [[weight.names[0] for weight in bucket] for bucket in in_buckets(weights, 40)]
    assert buckets == [["4", "5"], ["2"], ["30"], ["1"]]


def test_a_weight_pickles_bit_for_bit():
    for tensor in (torch.randn(3, 5).bfloat16().T, torch.tensor(2.5), torch.arange(4)):
        copy = pickle.loads(pickle.dumps(Weight(("a", "b"), tensor)))
        assert copy.names == ("a", "b")
        torch.testing.assert_close(copy.tensor, tensor, rtol=0, atol=0)
