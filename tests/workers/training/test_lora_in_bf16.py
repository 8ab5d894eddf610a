"""A small adapter is far below the spacing of bf16 weights, and must not be rounded away."""

import pytest
import torch
from safetensors.torch import load_file

from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from tests.engines import (
    RecordingFsdp,
    made_up_rollout,
    ready_to_update,
    rollout_setup,
    sync,
    training_setup,
)
from tests.rows import text_row

pytestmark = pytest.mark.usefixtures("one_rank")


def share_received(actor, start, weights):
    """The received change, projected on the adapters' exact update."""
    along = size = 0
    for name, layer in actor.lora.layers.items():
        a, b = (part["default"].weight.detach() for part in (layer.lora_A, layer.lora_B))
        update = 2 * (b @ a).cpu()
        change = weights[f"{name}.weight"].cpu().float() - start[f"{name}.weight"].cpu().float()
        along, size = along + (change * update).sum(), size + update.square().sum()
    return float(along / size)


def test_the_update_reaches_the_rollout_and_the_saved_model(tiny, tmp_path):
    path, bf16 = tiny("llama"), {"dtype": torch.bfloat16}
    actor = RecordingFsdp(training_setup(path, "model.lora.rank=16", **bf16))
    rollout, start = TransformersEngine(rollout_setup(path, **bf16)), actor.state()
    for name, weight in load_file(f"{path}/model.safetensors").items():
        assert torch.equal(start[name], weight.bfloat16())
    batch = ready_to_update(made_up_rollout(actor.spec, [text_row()]), actor.setup.algorithm)
    for step in range(1, 21):
        actor.update(batch, lr=1e-5)
        if step in (1, 5, 20):
            sync(actor, rollout)
            assert 0.9 < share_received(actor, start, rollout.model.state_dict()) < 1.1, step
    actor.save_model(tmp_path / "model")
    for name, weight in load_file(tmp_path / "model/model.safetensors").items():
        assert torch.equal(weight, rollout.model.state_dict()[name].cpu())

    actor.save_adapter(tmp_path / "adapter")
    merged = RecordingFsdp(training_setup(tmp_path / "adapter", **bf16))
    assert 0.9 < share_received(actor, start, merged.state()) < 1.1
