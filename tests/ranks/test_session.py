"""A loop of one's own, on several ranks and on Megatron."""

import pytest
import torch

import rlvlm
from rlvlm.workers.runtime.survey import Cluster
from rlvlm.workers.training.client import ENGINES
from tests.conftest import extra
from tests.episodes import wandering
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row, text_row
from tests.sessions import assert_two_calls_add_up, recorded_by, tiny_session

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pooled")]


@pytest.mark.parametrize(
    ("engine", "ranks", "layout"),
    [
        ("fsdp", 2, []),
        ("megatron", 2, []),
        extra("megatron", 1, []),
        extra("megatron", 2, ["actor.tensor_parallel=2"]),
        extra("megatron", 2, ["actor.pipeline_parallel=2"]),
        extra("fsdp", 2, ["actor.context_parallel=2"]),
    ],
)
def test_gradients_add_up_and_a_loss_that_raises_on_one_rank_costs_only_its_step(
    tiny, pool, tmp_path, monkeypatch, engine, ranks, layout
):
    def picky(log_probs, old_log_probs, advantages, mask):
        if (advantages == 5).any():
            raise ValueError("not five")
        return -advantages * log_probs

    monkeypatch.setitem(ENGINES, "fsdp", "tests.engines:RecordingFsdp")
    monkeypatch.setitem(ENGINES, "megatron", "tests.megatron_engine:RecordingMegatron")
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), "trainer.save_every=0"]
    with rlvlm.Session([*run, f"actor={engine}", f"actor.workers={ranks}", *layout]) as session:
        groups = session.sample([text_row()] * 2)
        for episode in (episode for group in groups for episode in group.episodes):
            episode.advantage = 1
        groups[1].episodes[0].advantage = 5
        with pytest.raises(rlvlm.UserError, match="not five"):
            session.forward_backward(groups, picky)
        actor = pool("actor", ranks)
        assert_two_calls_add_up(session, tiny("qwen3_vl"), lambda: recorded_by(actor))


@pytest.mark.extra
def test_environments_on_hosts_of_their_own_give_the_same_episodes(tiny, tmp_path):
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path)]
    with pytest.raises(rlvlm.UserError, match="room for 0 hosts with env.resources={'browser': 1"):
        rlvlm.Session([*run, "env.resources={browser:1}"])
    found = []
    for overrides in ([], ["env.workers=2", "env.resources={CPU:0.1}"]):
        with rlvlm.Session([*run, *overrides]) as session:
            groups = session.sample([text_row(), image_row()])
        found.append([(e.ids, e.reward) for group in groups for e in group.episodes])
    assert found[0] == found[1] and len({reward for _, reward in found[0]}) > 1


@pytest.mark.extra
@pytest.mark.parametrize("layout", [[], ["actor=megatron", "actor.pipeline_parallel=2"]])
def test_a_loss_gets_the_entropy_and_starts_the_reference(
    tiny, pool, tmp_path, monkeypatch, layout
):
    def named(log_probs, old_log_probs, advantages, mask, entropy, ref_log_probs):
        return ref_log_probs * log_probs - 40 * entropy

    monkeypatch.setitem(ENGINES, "fsdp", "tests.engines:RecordingFsdp")
    monkeypatch.setitem(ENGINES, "megatron", "tests.megatron_engine:RecordingMegatron")
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    oracle, rows, terms = Oracle(tiny("qwen3_vl")), [text_row(), image_row()], []
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), "trainer.save_every=0", "actor.workers=2"]
    with rlvlm.Session([*run, *layout]) as session:
        groups = session.sample(rows)
        for episode in (episode for group in groups for episode in group.episodes):
            episode.advantage = 1
        session.forward_backward(groups, named)
        session.optim_step()
        found = recorded_by(pool("actor", 2))
    for row, group in zip(rows, groups, strict=True):
        for ids in (torch.tensor(episode.ids) for episode in group.episodes):
            log_probs, logits = oracle.log_probs(row, ids), oracle.distribution(row, ids)
            entropy = torch.distributions.Categorical(logits=logits.clamp(min=-1e4)).entropy()
            terms.append(log_probs.detach() * log_probs - 40 * entropy)
    torch.cat(terms).mean().backward()
    wanted = gradients(oracle.model)
    assert relative_error({name: found[name] for name in wanted}, wanted) < 1e-4
