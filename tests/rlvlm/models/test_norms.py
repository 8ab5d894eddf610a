import copy
import importlib

import pytest
import torch

from rlvlm.models.forward.norms import FORMS, fuse_norms
from rlvlm.workers.runtime.hardware import local_device
from tests.oracle import relative_error

MODULES = "qwen2 qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe "
MODULES += "glm4v llama mistral mistral3 ministral3 pixtral gemma2 gemma3"


def stock_norm(name):
    paths = (f"transformers.models.{module}.modeling_{module}" for module in MODULES.split())
    (kind,) = filter(None, (getattr(importlib.import_module(p), name, None) for p in paths))
    torch.manual_seed(0)
    torch.nn.init.normal_((layer := kind(16, 3e-6)).weight)
    return layer.to(local_device())


def with_gradients(layer, hidden):
    output = layer(hidden)
    gradients = torch.autograd.grad(output.sin().sum(), [hidden, layer.weight])
    return {"output": output, "hidden": gradients[0], "weight": gradients[1]}


@pytest.mark.parametrize("name", FORMS)
def test_a_fused_norm_has_the_values_and_gradients_of_transformers_own(name):
    stock = stock_norm(f"{name}RMSNorm")
    fuse_norms(fused := copy.deepcopy(stock))
    assert "forward" in vars(fused)
    # So small that the epsilon counts.
    hidden = (1e-3 * torch.randn(2, 5, 16)).to(local_device()).requires_grad_()
    found, expected = with_gradients(fused, hidden), with_gradients(stock, hidden)
    for part in expected:
        assert relative_error({part: found[part].detach()}, {part: expected[part].detach()}) < 1e-5
    assert fused(hidden.bfloat16()).dtype == stock(hidden.bfloat16()).dtype


def test_a_models_own_norm_of_the_same_name_is_left_alone():
    fuse_norms(own := type("LlamaRMSNorm", (torch.nn.Identity,), {})())
    assert "forward" not in vars(own)
