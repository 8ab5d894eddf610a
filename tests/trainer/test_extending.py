"""A role, a source and a per-token field each work once added in the one place for them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rlvlm
from rlvlm.algorithm.objective import Objective
from rlvlm.batch import TOKEN_FIELDS, TokenField
from rlvlm.trainer.commands import train
from rlvlm.trainer.sources.source import GroupSource
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from tests.runs import metrics, rollouts, text_run

pytestmark = pytest.mark.usefixtures("local")


@pytest.fixture
def micro_batches(monkeypatch):
    """What the loss was given."""
    seen, objective = [], Objective.__call__
    monkeypatch.setattr(
        Objective, "__call__", lambda *args: seen.append(args[1]) or objective(*args)
    )
    return seen


def test_a_new_role_is_started_timed_and_fills_its_field(
    tiny, tmp_path, monkeypatch, micro_batches
):
    def with_teacher(*args, table=train.role_table):
        rollout, actor = table(*args)
        frozen = replace(actor.setup, trains=False)
        teacher = replace(actor, name="teacher", setup=frozen, stateful=False)
        return [rollout, actor, replace(teacher, fills=("ref_log_probs", "teacher"))]

    monkeypatch.setattr(train, "role_table", with_teacher)
    assert all(line["time/teacher"] > 0 for line in metrics(rlvlm.train(text_run(tiny, tmp_path))))
    gaps = [(b["ref_log_probs"].values() - b["rollout_log_probs"].values()) for b in micro_batches]
    assert gaps[0].abs().max() < 1e-5 and gaps[-1].abs().max() > 0.01


def test_a_new_source_may_give_old_groups(tiny, tmp_path, monkeypatch):
    class Repeating(GroupSource):
        max_staleness = 2

        def __init__(self, inner):
            self.inner, self.position, self.groups = inner, inner.position, []

        def take(self, step):
            self.groups = self.groups or self.inner.take(step)
            return self.groups

        def exhausted(self):
            return False

    source = train.open_source
    monkeypatch.setattr(train, "open_source", lambda *args: Repeating(source(*args)))
    folder = rlvlm.train([*text_run(tiny, tmp_path), "trainer.steps=3"])
    assert rollouts(folder, 1) == rollouts(folder, 3)
    assert [line["rollout/staleness"] for line in metrics(folder)] == [0, 1, 2]
    assert metrics(folder)[-1]["mismatch/mean_abs"] > 0.01


def test_a_new_field_reaches_the_loss_once_declared(tiny, tmp_path, monkeypatch, micro_batches):
    def with_halves(engine, ids, truncated, episode=TransformersEngine._episode, **values):
        return episode(engine, ids, truncated, halves=np.divide(ids, 2), **values)

    monkeypatch.setattr(TransformersEngine, "_episode", with_halves)
    run = [*text_run(tiny, tmp_path), "actor.micro_batch_tokens=45"]
    with pytest.raises(ValueError, match="halves is not declared"):
        rlvlm.train(run)
    monkeypatch.setitem(TOKEN_FIELDS, "halves", TokenField(torch.float32))
    rlvlm.train(run)
    assert len(micro_batches) > 6
    for batch in micro_batches:
        assert torch.equal(batch["halves"].values(), batch["completion_ids"].values() / 2)
