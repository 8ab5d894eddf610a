"""Qwen4's n-gram tables, whose rows the ranks deal out between them."""

import pytest
import ray
import torch
from safetensors.torch import load_file

from rlvlm.batch import by_episode
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import ngram_tables
from rlvlm.workers.training import client as training_client
from tests.conftest import extra
from tests.engines import RecordingFsdp, made_up_rollout, ready_to_update, training_setup
from tests.oracle import Oracle, relative_error
from tests.rows import mixed_rows
from tests.runs import actor_role, start_groups

pytestmark = pytest.mark.slow
TRAINED = "model.freeze_ngrams=false"


@pytest.fixture
def start(pool, local, tiny, monkeypatch):
    monkeypatch.setitem(training_client.ENGINES, "fsdp", "tests.engines:RecordingFsdp")

    def started(ranks, *overrides):
        setup = training_setup(tiny("qwen4_exp"), "algorithm.rollout_correction=none", *overrides)
        group = start_groups(pool if ranks > 1 else local, actor_role(setup, ranks))[0]
        batch = made_up_rollout(ModelSpec(setup.model), mixed_rows("image video"))
        return group, ready_to_update(batch, setup.algorithm)

    return started


def held_rows(worker):
    return [len(table.weight.to_local()) for table in ngram_tables(worker.engine.model).values()]


def test_a_frozen_table_is_split_left_out_of_checkpoints_and_saved_as_it_came(
    start, tiny, tmp_path
):
    group, batch = start(2)
    rows = [len(table.weight) for table in ngram_tables(Oracle(tiny("qwen4_exp")).model).values()]
    held = ray.get([worker.__ray_call__.remote(held_rows) for worker in group.workers])
    assert held == [[-(-count // 2) for count in rows], [count // 2 for count in rows]]
    group.update(batch, lr=1e-2)
    group.save_checkpoint(tmp_path)
    assert b"ngram_embedding" not in (tmp_path / ".metadata").read_bytes()
    (folder := tmp_path / "model").mkdir()
    group.save_model(folder)
    saved, first = (load_file(f"{path}/model.safetensors") for path in (folder, tiny("qwen4_exp")))
    frozen = [name for name in first if "ple_embedding" in name or "indexer" in name]
    assert sum("shard_" in name for name in frozen) == 10
    assert all(torch.equal(saved[name], first[name]) for name in frozen)
    expected = Oracle(folder).all_log_probs(mixed_rows("image video"), by_episode(batch), 1.0)
    torch.testing.assert_close(group.log_probs(batch), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, []), extra(2, ["actor.context_parallel=2"]), extra(4, ["actor.shard_size=2"])],
)
def test_a_trained_table_gets_the_gradient_of_plain_transformers(
    start, tiny, tmp_path, ranks, layout
):
    (group, batch), oracle = start(ranks, TRAINED, *layout), Oracle(tiny("qwen4_exp"))
    given = by_episode(batch), batch["rewards"], batch["ref_log_probs"].values()
    oracle.grpo(mixed_rows("image video"), *given, 0.04, 1.0)
    expected = {name: table.weight.grad for name, table in ngram_tables(oracle.model).items()}
    group.update(batch, lr=1e-2)
    found = group.call(RecordingFsdp.gradients)[0]
    assert relative_error({name: found[name] for name in expected}, expected) < 1e-5

    group.save_checkpoint(tmp_path)
    for overrides in ([TRAINED], []):  # Earlier releases trained it, with no setting to say so.
        alone, _ = start(1, *overrides)
        alone.load_checkpoint(tmp_path, 1)
        (again := tmp_path / str(len(overrides))).mkdir()
        alone.save_checkpoint(again)
        alone, _ = start(1, *overrides)
        alone.load_checkpoint(again, 1)
        torch.testing.assert_close(*(g.call(RecordingFsdp.state)[0] for g in (alone, group)))
