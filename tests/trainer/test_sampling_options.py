"""`rollout.stop`, training on a cut distribution, and the tower's own learning rate."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import rlvlm
from rlvlm.errors import UserError
from rlvlm.settings import Sampling
from tests.conftest import extra
from tests.episodes import call, follow
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row, mixed_rows, read_jsonl
from tests.runs import metrics, recorded_gradients, rollouts, small_run, stop_before

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
#: In the order in which they apply.
CUTS = {
    "min_p": (0.3, tf.MinPLogitsWarper),
    "top_k": (12, tf.TopKLogitsWarper),
    "top_p": (0.6, tf.TopPLogitsWarper),
}


@pytest.fixture
def run(tiny, tmp_path):
    return [*small_run(tiny("qwen3_vl"), tmp_path), "trainer.steps=1"]


@pytest.mark.parametrize("names", ["min_p", extra("top_k"), extra("top_p"), "min_p top_k top_p"])
def test_the_actor_trains_on_the_support_that_was_sampled(tiny, run, monkeypatch, names):
    found, oracle, rows = (
        recorded_gradients(monkeypatch),
        Oracle(tiny("qwen3_vl")),
        mixed_rows("image"),
    )
    own = [f"rollout.{name}={CUTS[name][0]}" for name in names.split()]
    folder, losses = rlvlm.train([*run, *own, "rollout.temperature=0.7"]), []
    for line in rollouts(folder, 1):
        ids = torch.tensor(line["completion_ids"])
        logits = oracle.distribution(rows[line["row"]], ids, 0.7)
        for value, warper in map(CUTS.get, names.split()):
            logits = warper(value)(None, logits)
        losses.append(-line["advantage"] * logits.log_softmax(-1).gather(1, ids[:, None]))
    assert (loss := torch.cat(losses).mean()).isfinite(), "A token outside the support was sampled."
    loss.backward()
    assert relative_error(found[0], gradients(oracle.model)) < 1e-4
    assert metrics(folder)[0]["mismatch/mean_abs"] < 1e-4 and metrics(folder)[0]["kl"] < 1e-9


def test_a_stop_string_ends_a_completion_and_is_trained(run, tmp_path):
    own = ["rollout.max_tokens=60", "rollout.stop=[a,b,c,d,e,f]", f"data.val={tmp_path}/rows.jsonl"]
    own += ["rollout.val.temperature=1", "rollout.val.n=4", "algorithm.kl_coef=0"]
    folder = rlvlm.train([*run, *own])
    for lines in (rollouts(folder, 1), read_jsonl(folder / "validation/step_000000.jsonl")):
        # A special token such as <|im_start|> is kept whole, with its letters.
        lines = [line for line in lines if "<|" not in line["completion"]]
        stopped = [line for line in lines if set(line["completion"]) & set("abcdef")]
        assert len(stopped) > 3
        for line in stopped:
            assert not set(line["completion"][:-1]) & set("abcdef")
            assert not line["truncated"] and all(line["sampled"])
    rlvlm.evaluate([f"run={folder}", "rollout.val.stop=[]"])
    lines = read_jsonl(folder / "eval/completions.jsonl")
    assert any(set(line["completion"][:-1]) & set("abcdef") for line in lines)


def test_a_turn_that_a_stop_string_ends_makes_its_call(run, monkeypatch):
    made = call("zoom", box=[0, 0, 500, 500])
    follow(monkeypatch, lambda row, sample, turn: [f"{made} And on.", "7"][turn])
    own = ["rollout.max_tokens=200", "rollout.stop=['</tool_call>']", "env.tools=[zoom]"]
    folder = rlvlm.train([*run, *own, "algorithm.kl_coef=0"], train_data=[image_row()])
    line = rollouts(folder, 1)[0]
    assert line["completion"] == f"{made}\n7" and line["env"]["errors"] == 0
    assert metrics(folder)[0]["mismatch/mean_abs"] < 1e-4


def test_a_typed_backslash_n_also_matches_a_line_break():
    assert Sampling(stop=[r"\nNext", "end"]).stop_strings == [r"\nNext", "end", "\nNext"]


@pytest.mark.parametrize(("lr", "vision_lr", "rank"), [(1e-3, 1e-5, 0), (0, 1e-3, 0), (1e-3, 0, 4)])
def test_the_tower_moves_at_its_own_rate(tiny, run, tmp_path, lr, vision_lr, rank):
    """Adam's first step moves a weight by the rate itself."""
    own = [f"actor.lr={2 * lr}", f"actor.vision_lr={2 * vision_lr}", "actor.warmup_steps=2"]
    folder = rlvlm.train([*run, *own, f"model.lora.rank={rank}", "algorithm.kl_coef=0"])
    before, after = (
        load_file(f"{p}/model.safetensors") for p in (tiny("qwen3_vl"), folder / "model")
    )
    for sees, rate in ((False, lr), (True, vision_lr)):
        moved = max((after[n] - before[n]).abs().max() for n in before if ("visual" in n) == sees)
        assert bool(moved) == bool(rate) and (rank or moved == pytest.approx(rate, rel=0.02))
    assert metrics(folder)[0]["vision_lr"] == vision_lr


def test_a_resume_may_give_the_tower_its_own_rate(run):
    stop_before(2, run := [*run, "trainer.steps=2", "trainer.save_every=1", "algorithm.kl_coef=0"])
    assert [
        line.get("vision_lr") for line in metrics(rlvlm.train([*run, "actor.vision_lr=0"]))
    ] == [None, 0]


def test_a_model_without_a_tower_has_no_rate_for_one(tiny, run):
    with pytest.raises(UserError, match="actor.vision_lr needs a tower"):
        rlvlm.train([*run, f"model.path={tiny('llama')}", "actor.vision_lr=1e-5"])


def test_a_checkpoint_from_before_the_actor_was_cut_is_told_of_the_change(run, tmp_path, capsys):
    run += ["trainer.steps=2", "trainer.save_every=1", "algorithm.kl_coef=0", "rollout.top_k=5"]
    stop_before(2, run)
    state = json.loads((file := tmp_path / "run/checkpoints/step_000001/state.json").read_text())
    del state["settings"]["rollout"]["min_p"]
    file.write_text(json.dumps(state))
    assert len(metrics(rlvlm.train(run))) == 2
    assert "the actor trains on what rollout.top_p" in capsys.readouterr().out
