"""An actor that replays the routes of a rollout, after its routers were disturbed."""

import pytest
import torch

import rlvlm
from rlvlm.algorithm.updates import add_advantages
from tests import megatron_probes as probes
from tests.conftest import extra
from tests.engines import (
    MAX_TOKENS,
    RecordingFsdp,
    ready_to_update,
    training_setup,
)
from tests.oracle import relative_error
from tests.ranks import test_megatron
from tests.routes import disturbed, routed_rollout
from tests.runs import metrics, small_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]
start = test_megatron.start
REPLAY = "actor.replay_routing=true"


@pytest.mark.parametrize("lengths", [(5, 1, 9), (5, 1, 10)])  # One of the totals is odd.
def test_the_experts_get_exactly_the_given_tokens(start, tiny, tmp_path, lengths):
    batch, given = routed_rollout(tiny("qwen3_vl_moe"), lengths)
    group = start(disturbed(tiny("qwen3_vl_moe"), tmp_path), "TPxPP", REPLAY)
    probes.on_each(group, probes.watch_dispatches)

    def unlike_the_rollout(frozen):
        group.log_probs(batch, frozen)
        by_rank = [own for (own,) in probes.on_each(group, probes.dispatched)]
        used = torch.stack([torch.cat(by_rank[:2]), torch.cat(by_rank[2:])], 1)[: len(given)]
        return (used != given).flatten(1).any(1)

    free = given[:, 0, 0] < 0
    assert torch.equal(unlike_the_rollout(frozen=False), free)
    assert unlike_the_rollout(frozen=True)[~free].float().mean() > 0.1


@pytest.mark.parametrize(
    ("model", "layout", "options"),
    [
        ("qwen3_vl_moe", "TPxPP", []),
        extra("qwen3_vl_moe", "TPxEPxDP", ["actor.gradient_checkpointing=false"]),
        extra("qwen3_vl_moe", "PP", ["actor.share_prefix=false"]),
        extra("qwen3_vl_moe", "EP", ["model.lora.rank=4"]),
        extra("qwen3_5_moe", "TPxPP", []),
    ],
)
def test_gradients_and_the_share_that_differs_equal_fsdps(
    start, tiny, tmp_path, model, layout, options
):
    """Each group is a micro-batch, so several are in flight, and are computed again later."""
    batch, path = routed_rollout(tiny(model))[0], disturbed(tiny(model), tmp_path)
    group = start(path, layout, REPLAY, "actor.micro_batch_tokens=100", *options)
    fsdp = RecordingFsdp(training_setup(path, REPLAY, *options))
    for _ in range(2):  # The second count must not include the first.
        expected = fsdp.update(ready_to_update(batch.clone(), fsdp.setup.algorithm), 1e-4)
        found = group.update(add_advantages(batch.clone(), fsdp.setup.algorithm, MAX_TOKENS), 1e-4)
        gradients = group.call(RecordingFsdp.gradients)[0]
        print(f"They differ by {(error := relative_error(gradients, fsdp.gradients())):.1e}")
        assert error < 1e-5
        for name in (name for name in gradients if name.endswith("mlp.gate.weight")):
            assert relative_error({name: gradients[name]}, {name: fsdp.gradients()[name]}) < 1e-4
        assert 0.1 < found["actor/routing_differs"] < 0.9
        assert found["actor/routing_differs"] == expected["rerouted"] / expected["replayed"]


@pytest.mark.extra
def test_on_policy_a_run_replays_what_its_routers_would_choose(pooled, tiny, tmp_path):
    run = [*small_run(tiny("qwen3_5_moe"), tmp_path), "actor=megatron", "actor.workers=4", REPLAY]
    run += [test_megatron.TP, test_megatron.PP, "algorithm.kl_coef=0", "actor.lr=1e-2"]
    lines = metrics(rlvlm.train(run))
    assert [line["actor/routing_differs"] for line in lines] == [0, 0]
    assert max(line["mismatch/mean_abs"] for line in lines) < 1e-4
