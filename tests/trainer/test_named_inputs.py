"""A user's loss or advantage gets what it names."""

import numpy as np
import pytest
import torch

import rlvlm
from rlvlm.algorithm.advantage_inputs import Played
from rlvlm.algorithm.updates import add_advantages
from rlvlm.batch import by_episode, collate
from rlvlm.episode import Episode, Group, Record, Segment
from rlvlm.errors import TrainingError, UserError
from rlvlm.plugins import load_function
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.workers.runtime.survey import Cluster
from tests.conftest import extra
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import text_row
from tests.runs import recorded_gradients, rollouts, text_run
from tests.screens import SLIDING, screen_rows, screens_session
from tests.sessions import tiny_session

MINE = """
import torch

def everything(log_probs, old, advantages, mask, entropy=None, ref_log_probs=None, *,
               teacher_log_probs, rollout_log_probs):
    weight = 2 * ref_log_probs + 3 * teacher_log_probs + rollout_log_probs
    return weight * log_probs - 40 * entropy

seen = {}

def watching(rewards, mask, lengths, reward_parts, turn_rewards, turn_mask, columns=None):
    seen.update(locals())
    return turn_rewards

def with_nan(rewards, mask, reward_parts):
    return reward_parts["b"]

def with_typo(rewards, mask, columns):
    return rewards * torch.tensor(columns["levle"])

def too_flat(rewards, mask, columns):
    return rewards.flatten()

def unknown(log_probs, old, advantages, mask, values):
    return log_probs
"""


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "mine.py").write_text(MINE)
    return path


@pytest.mark.slow
def test_a_loss_gets_all_four_and_starts_the_reference(tiny, tmp_path, local, monkeypatch, mine):
    found, teacher = recorded_gradients(monkeypatch), tiny("qwen2")
    run = [*text_run(tiny, tmp_path), f"algorithm.loss={mine}:everything", "trainer.steps=1"]
    folder = rlvlm.train([*run, f"teacher.path={teacher}", "algorithm.distill_coef=0"])
    oracle, teachers, terms = Oracle(tiny("llama")), Oracle(teacher), []
    for line in rollouts(folder, 1):
        row, ids = {"prompt": f"Name number {line['row']}."}, torch.tensor(line["completion_ids"])
        log_probs = oracle.log_probs(row, ids)
        entropy = torch.distributions.Categorical(logits=oracle.distribution(row, ids)).entropy()
        weight = 3 * log_probs + 3 * teachers.log_probs(row, ids)
        terms.append(weight.detach() * log_probs - 40 * entropy)
    torch.cat(terms).mean().backward()
    assert relative_error(found[0], gradients(oracle.model)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], extra(["model.lora.rank=2"])], ids=["full", "lora"])
def test_a_loop_starts_the_reference_when_it_first_needs_it(
    tiny, tmp_path, local, monkeypatch, more
):
    def pulled(log_probs, old_log_probs, advantages, mask, ref_log_probs):
        return (log_probs - ref_log_probs).square()

    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    with rlvlm.Session([*tiny_session(tiny("llama"), tmp_path), *more]) as session:
        groups = session.demonstrate([text_row()])
        before = torch.cat(session.log_probs(groups)[0])
        assert session.update(groups, lr=1e-2)["time/reference"] == 0
        expected = float((torch.cat(session.log_probs(groups)[0]) - before).square().mean())
        assert session.forward_backward(groups, pulled)["loss"] == pytest.approx(expected, 1e-3)
        assert expected > 1e-3 and session.optim_step()["time/reference"] > 0
        assert session.update(groups)["time/reference"] == 0
        assert session.sample([text_row()])[0].episodes


@pytest.mark.slow
def test_the_entropy_of_an_episode_that_spans_micro_batches_is_whole(
    tiny, tmp_path, local, monkeypatch
):
    def against_its_mean(log_probs, old_log_probs, advantages, mask, entropy):
        mean = (entropy * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        return log_probs * (entropy - mean + 0.1)

    found, computed = recorded_gradients(monkeypatch), []
    for tokens in (200, 8192):
        run = screens_session(tiny("qwen3_vl"), tmp_path / str(tokens), SLIDING)
        with rlvlm.Session([*run, f"actor.micro_batch_tokens={tokens}"]) as session:
            session.forward_backward(session.sample(screen_rows()[:1]), against_its_mean)
            computed.append(session.optim_step()["actor/tokens_computed"])
    assert computed[0] > computed[1] and relative_error(*found) < 1e-4


def episode(turns, reward, parts, step_rewards=()):
    segments = []
    for length in turns:
        segments += [
            Segment(np.ones(length, np.int32), sampled=True),
            Segment(np.ones(5, np.int32)),
        ]
    record = Record(step_rewards=[*step_rewards])
    return Episode(segments[:-1], reward=reward, reward_parts=parts, record=record)


def advantages_of(name, mine, **settings):
    prompt = Segment(np.ones(2, np.int32), positions=np.arange(2)[:, None])
    episodes = [
        [episode([2, 1], 3.0, {"a": 1, "b": 2}, [0.5, 0]), episode([1], None, {"a": 9, "b": None})],
        [episode([3], 1.0, {"a": 1, "b": None})],
    ]
    columns = [{"level": 1}, {"kind": "x"}]
    groups = [Group(n, prompt, "", columns[n], episodes=episodes[n]) for n in range(2)]
    algorithm = AlgorithmSettings(advantage=f"{mine}:{name}", **settings)
    return add_advantages(collate(groups), algorithm, 8, Played(groups))


def test_an_advantage_gets_what_it_names_and_may_answer_for_each_turn(mine):
    batch = advantages_of("watching", mine, overlong_share=0.5)
    seen = load_function(f"{mine}:watching", "").__globals__["seen"]
    assert seen["lengths"].tolist() == [[3, 0], [3, 0]]
    assert seen["columns"] == {"level": [1, None], "kind": [None, "x"]}
    assert seen["reward_parts"]["a"].tolist() == [[1, 0], [1, 0]]
    assert seen["reward_parts"]["b"].nan_to_num(-1).tolist() == [[2, 0], [-1, 0]]
    assert seen["turn_mask"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [0, 0]]]
    # The first episode's 8 tokens cost it the whole penalty for length, in its last turn.
    assert seen["turn_rewards"].tolist() == [[[0.5, 1.5], [0, 0]], [[1, 0], [0, 0]]]
    first, second = by_episode(batch, "advantages")
    assert first[0].tolist() == [0.5, 0.5, *[0] * 5, 1.5] and second[0].tolist() == [1] * 3
    assert batch["episode_advantages"].tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("with_nan", TrainingError, "part b is NaN where it doesn't apply"),
        ("with_typo", UserError, r"KeyError at .*mine.py:\d+: 'levle'"),
        ("too_flat", UserError, r"gave the shape \(4,\), not a tensor of the shape \(2, 2\)"),
    ],
)
def test_a_mistake_in_an_advantage_is_named(mine, name, kind, message):
    with pytest.raises(kind, match=message):
        advantages_of(name, mine)


@pytest.mark.parametrize(
    ("name", "message"),
    [("everything", "teacher.path is not set"), ("unknown", "it may name entropy, ref_log_probs")],
)
def test_a_loss_that_names_what_the_run_lacks_is_refused(tiny, tmp_path, mine, name, message):
    with pytest.raises(UserError, match=message):
        rlvlm.train([*text_run(tiny, tmp_path), f"algorithm.loss={mine}:{name}"])
