import pytest
import torch

from rlvlm.errors import UserError
from rlvlm.workers.hardware import Hardware
from rlvlm.workers.placement import group_sizes


@pytest.mark.parametrize(
    ("asked", "placement", "gpus", "sizes"),
    [
        ([None, None], "colocated", 0, [1, 1]),
        ([3, 2], "split", 0, [3, 2]),
        ([None, 2], "colocated", 8, [8, 2]),
        ([2, None], "split", 8, [2, 6]),
    ],
)
def test_group_sizes(asked, placement, gpus, sizes):
    found = group_sizes(dict(zip(["rollout", "actor"], asked, strict=True)), placement, gpus)
    assert list(found.values()) == sizes


def test_a_request_that_the_gpus_cannot_hold_is_refused_with_the_numbers():
    with pytest.raises(UserError, match="actor.workers=3 needs 5 GPUs, but the cluster has 4"):
        group_sizes({"rollout": 2, "actor": 3}, "split", 4)


def test_auto_follows_the_hardware():
    bare, full = Hardware("cpu", bf16=False, vllm=False), Hardware("cuda", bf16=True, vllm=True)
    assert [h.compute_dtype("auto") for h in (bare, full)] == [torch.float32, torch.bfloat16]
    assert [h.rollout_engine("auto") for h in (bare, full)] == ["transformers", "vllm"]
    with pytest.raises(UserError, match="use rollout=transformers"):
        bare.rollout_engine("vllm")
