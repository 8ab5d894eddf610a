"""A role, a source and a per-token field each work once added in the one place for them."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import rlvlm
from rlvlm.algorithm.objective import Objective
from rlvlm.batch import TOKEN_FIELDS, TokenField
from rlvlm.errors import UserError
from rlvlm.trainer import sources
from rlvlm.trainer.commands import train
from rlvlm.trainer.sources.sampling import OnPolicy, RunningAhead
from rlvlm.trainer.sources.source import GroupSource
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.placement import Cluster
from rlvlm.workers.training.client import TrainingClient
from tests.engines import training_setup
from tests.runs import (
    actor_role,
    before_call,
    metrics,
    rollouts,
    start_groups,
    stop_before,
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
    def with_critic(*args, table=train.role_table):
        rollout, actor = table(*args)
        frozen = replace(actor.setup, trains=False)
        critic = replace(actor, name="critic", setup=frozen, stateful=False, starts_alone=True)
        return [rollout, actor, replace(critic, fills=("critic_log_probs", "critic"))]

    def lose_the_critic():
        assert groups[0].name == "critic" and not groups[0].held
        groups[0].workers[0].dead = True

    monkeypatch.setattr(train, "role_table", with_critic)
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


@pytest.fixture
def each_batch_thrice(monkeypatch):
    class Repeating(GroupSource):
        max_staleness = 2

        def __init__(self, inner):
            self.inner, self.position, self.waiting = inner, inner.position, []

        def take(self, step):
            self.waiting = self.waiting or [self.inner.take(step)] * 3
            self.position = self.inner.position
            return self.waiting.pop()

        def exhausted(self):
            return not self.waiting and self.inner.exhausted()

    source = train.open_source
    monkeypatch.setattr(train, "open_source", lambda *args: Repeating(source(*args)))


def test_a_new_source_may_give_old_groups_until_it_is_exhausted(tiny, tmp_path, each_batch_thrice):
    folder = rlvlm.train([*text_run(tiny, tmp_path), "trainer.steps=null", "trainer.epochs=1"])
    assert [line["rollout/staleness"] for line in metrics(folder)] == [0, 1, 2]
    assert rollouts(folder, 1) == rollouts(folder, 3)
    assert metrics(folder)[-1]["mismatch/mean_abs"] > 0.01


def test_old_groups_are_never_trained_on_uncorrected(tiny, tmp_path, each_batch_thrice):
    with pytest.raises(UserError, match="algorithm.rollout_correction=none is not allowed"):
        rlvlm.train([*text_run(tiny, tmp_path), "algorithm.rollout_correction=none"])


def test_running_ahead_adds_its_steps_to_its_sources_staleness():
    assert RunningAhead(mock.Mock(position=0, max_staleness=2), 3).max_staleness == 5


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_new_source_gets_its_state_back_on_resuming(tiny, tmp_path, monkeypatch, ahead):
    class Counting(OnPolicy):
        def take(self, step):
            state, groups = self.state + str(step.number), super().take(step)
            self.state, self.metrics = state, {"steps_taken": int(state)}
            return groups

    def open_source(settings, inputs, roles, progress, source=train.open_source):
        opened = source(settings, inputs, roles, progress)
        getattr(opened, "inner", opened).state = progress.source_state
        return opened

    monkeypatch.setattr(sources, "OnPolicy", Counting)
    monkeypatch.setattr(train, "open_source", open_source)
    run = [*text_run(tiny, tmp_path), "trainer.steps=4", "trainer.save_every=1"]
    run += ["cluster.placement=split", f"trainer.max_staleness={ahead}"]
    stop_before(3, run)
    assert [line["steps_taken"] for line in metrics(rlvlm.train(run))] == [1, 12, 123, 1234]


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
    actor.supervisor.run(lost.loaded)
    assert actor.held == {"weights"} and not lost.workers[0].dead
