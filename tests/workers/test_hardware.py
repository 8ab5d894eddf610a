import pytest
import torch

from rlvlm.errors import UserError
from rlvlm.workers.runtime.hardware import Hardware


def test_auto_follows_the_hardware():
    bare, full = Hardware("cpu", bf16=False, vllm=False), Hardware("cuda", bf16=True, vllm=True)
    assert [h.compute_dtype("auto") for h in (bare, full)] == [torch.float32, torch.bfloat16]
    assert [h.rollout_engine("auto") for h in (bare, full)] == ["transformers", "vllm"]
    with pytest.raises(UserError, match="use rollout=transformers"):
        bare.rollout_engine("vllm")
