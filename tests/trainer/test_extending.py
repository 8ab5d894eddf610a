"""A role, a source and a per-token field each work once added in the one place for them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rlvlm
from rlvlm.algorithm.objective import Objective
from rlvlm.batch import TOKEN_FIELDS, TokenField
from rlvlm.episode import Episode, Segment
from rlvlm.trainer.commands import train
from rlvlm.trainer.sources.source import GroupSource
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.placement import Cluster
from rlvlm.workers.training.group import TrainingGroup
from tests.runs import before_call, metrics, rollouts, text_run

pytestmark = pytest.mark.usefixtures("local")

SFT = "def loss(log_probs, old_log_probs, advantages, mask): return -log_probs"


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
    def with_teacher(*args, table=train.role_table):
        rollout, actor = table(*args)
        frozen = replace(actor.setup, trains=False)
        teacher = replace(actor, name="teacher", setup=frozen, stateful=False, starts_alone=True)
        return [rollout, actor, replace(teacher, fills=("ref_log_probs", "teacher"))]

    def lose_the_teacher():
        assert groups[0].name == "teacher" and not groups[0].held
        groups[0].workers[0].dead = True

    groups, load = [], TrainingGroup.load
    monkeypatch.setattr(TrainingGroup, "load", lambda group: groups.append(group) or load(group))
    monkeypatch.setattr(Cluster, "takes_turns", lambda *_: True)
    monkeypatch.setattr(train, "role_table", with_teacher)
    before_call(monkeypatch, Roles, "with_log_probs", 2, lose_the_teacher)
    assert all(line["time/teacher"] > 0 for line in metrics(rlvlm.train(text_run(tiny, tmp_path))))
    assert "Replacing the teacher workers" in capsys.readouterr().out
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


def test_a_new_source_may_give_demonstrations(tiny, tmp_path, monkeypatch):
    class Demonstrations(GroupSource):
        def __init__(self, prompts):
            self.prompts, self.position = prompts, 0

        def take(self, step):
            groups = self.prompts.take()
            for group in groups:
                group.episodes = [Episode([Segment(np.arange(9, 13), "", True)], reward=1.0)]
            return groups

        def exhausted(self):
            return False

    source = train.open_source
    monkeypatch.setattr(train, "open_source", lambda *args: Demonstrations(source(*args).prompts))
    (tmp_path / "sft.py").write_text(SFT)
    run = [*text_run(tiny, tmp_path), f"algorithm.loss={tmp_path}/sft.py:loss", "trainer.steps=3"]
    first, second, third = (line["loss"] for line in metrics(rlvlm.train(run)))
    assert first > second > third > 0


def test_a_new_field_reaches_the_loss_once_declared(tiny, tmp_path, monkeypatch, micro_batches):
    def with_parts(engine, ids, truncated, episode=TransformersEngine._episode, **values):
        return episode(engine, ids, truncated, parts=np.divide.outer(ids, [2, 4]), **values)

    monkeypatch.setattr(TransformersEngine, "_episode", with_parts)
    run = [*text_run(tiny, tmp_path), "actor.micro_batch_tokens=45"]
    with pytest.raises(ValueError, match="parts is not declared"):
        rlvlm.train(run)
    monkeypatch.setitem(TOKEN_FIELDS, "parts", TokenField(torch.float32, shape=(2,)))
    rlvlm.train(run)
    assert len(micro_batches) > 6
    for batch in micro_batches:
        ids = batch["completion_ids"].values()
        assert torch.equal(batch["parts"].values(), torch.stack([ids / 2, ids / 4], 1))
