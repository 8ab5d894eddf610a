"""A role and a per-token field each work once added in the one place for them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rlvlm
from rlvlm.algorithm.objective import Objective
from rlvlm.batch import TOKEN_FIELDS, TokenField
from rlvlm.trainer.run import run as run_module
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.placement import Cluster
from rlvlm.workers.training.client import TrainingClient
from tests.engines import training_setup
from tests.runs import (
    actor_role,
    before_call,
    metrics,
    start_groups,
    text_run,
)

pytestmark = pytest.mark.usefixtures("local")

LARGE = [2**24, 2**53]  # Past these, float32 and float64 lose whole numbers.


@pytest.fixture
def micro_batches(monkeypatch):
    """What the loss was given."""
    seen, objective = [], Objective.__call__
    monkeypatch.setattr(
        Objective, "__call__", lambda *args: seen.append(args[1]) or objective(*args)
    )
    return seen


def test_a_new_role_is_started_offloaded_replaced_and_timed(
    tiny, tmp_path, monkeypatch, capsys, micro_batches
):
    def with_critic(*args, table=run_module.role_table, **named):
        rollout, actor = table(*args, **named)
        frozen = replace(actor.setup, trains=False)
        critic = replace(actor, name="critic", setup=frozen, stateful=False, starts_alone=True)
        return [rollout, actor, replace(critic, fills=("critic_log_probs", "critic"))]

    def lose_the_critic():
        assert groups[0].name == "critic" and not groups[0].held
        groups[0].workers[0].dead = True

    monkeypatch.setattr(run_module, "role_table", with_critic)
    groups, load = [], TrainingClient.load
    monkeypatch.setattr(TrainingClient, "load", lambda group: groups.append(group) or load(group))
    with pytest.raises(ValueError, match="critic_log_probs is not declared"):
        rlvlm.train(text_run(tiny, tmp_path))
    assert not groups, "It is refused before a model is loaded."
    monkeypatch.setitem(TOKEN_FIELDS, "critic_log_probs", TokenField(torch.float32))
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    before_call(monkeypatch, Roles, "with_log_probs", 2, lose_the_critic)
    assert all(line["time/critic"] > 0 for line in metrics(rlvlm.train(text_run(tiny, tmp_path))))
    assert "Replacing the critic workers" in capsys.readouterr().out
    names = "critic_log_probs", "rollout_log_probs"
    gaps = [torch.sub(*(batch[name].values() for name in names)) for batch in micro_batches]
    assert gaps[0].abs().max() < 1e-5 and gaps[-1].abs().max() > 0.01


def test_a_new_field_reaches_the_loss_once_declared(tiny, tmp_path, monkeypatch, micro_batches):
    def with_parts(engine, ids, truncated, episode=TransformersEngine._episode, **values):
        return episode(engine, ids, truncated, parts=np.add.outer(ids, LARGE), **values)

    monkeypatch.setattr(TransformersEngine, "_episode", with_parts)
    run = [*text_run(tiny, tmp_path), "actor.micro_batch_tokens=45"]
    with pytest.raises(ValueError, match="parts is not declared"):
        rlvlm.train(run)
    monkeypatch.setitem(TOKEN_FIELDS, "parts", TokenField(torch.int64, shape=(2,)))
    rlvlm.train(run)
    assert len(micro_batches) > 6
    for batch in micro_batches:
        ids = batch["completion_ids"].values()
        assert torch.equal(batch["parts"].values(), ids[:, None] + torch.tensor(LARGE))


def test_replacing_a_role_that_is_apart_offloads_no_other(tiny, local, monkeypatch):
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    role = actor_role(training_setup(tiny("llama"), trains=False))
    apart = replace(role, name="apart", demand=replace(role.demand, apart=True))
    actor, lost = start_groups(local, role, apart)
    actor.hold({"weights"})
    actor.supervisor.restarts.limit, lost.workers[0].dead = 1, True
    lost.run(lost.inner.loaded)
    assert actor.held == {"weights"} and not lost.workers[0].dead
