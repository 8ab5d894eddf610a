"""What stops a run, and what the stop leaves in its folder."""

import json
import os
import signal

import openai
import pytest
import torch
from safetensors.torch import load_file

import rlvlm
from rlvlm.trainer.run import probe
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.training.client import TrainingClient
from tests.agent_programs import screen, user
from tests.conftest import extra
from tests.episodes import wandering
from tests.rows import text_row, write_jsonl
from tests.runs import before_call, command, comparable, metrics, small_run, stop_before, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
AHEAD = ["cluster.placement=split", "trainer.max_staleness=2"]
OVERFLOWING = """
def loss(log_probs, old, advantages, mask):
    return -advantages * log_probs * (float("nan") if advantages.max() > 100 else 1)
"""
ASKER = """
import random

class Asker:
    def reset(self, **row):
        return f"Say {random.random()}."

    def step(self, text):
        return "", len(text.encode()) % 3, True
"""


@pytest.fixture
def run(tiny, tmp_path):
    return [*text_run(tiny, tmp_path), "trainer.steps=6", "trainer.keep_checkpoints=1"]


def checkpoints(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/*"))]


def break_syncs(patch, after):
    """The engine still reports each later version, but keeps the weights of that one."""
    load = TransformersEngine._load

    def load_early_versions(engine, buckets):
        if engine.version <= after:
            load(engine, buckets)

    patch.setattr(TransformersEngine, "_load", load_early_versions)


def send(number):
    os.kill(os.getpid(), number)


@pytest.mark.parametrize("after", [0, extra(3)])
def test_a_sync_that_changes_no_weight_stops_a_run_that_samples_ahead(
    run, tmp_path, monkeypatch, capsys, after
):
    break_syncs(monkeypatch, after)
    assert command("train", *run, *AHEAD, "actor.lr=1e-2") == 1
    assert "log-probs differ" in capsys.readouterr().err
    assert checkpoints(tmp_path / "run") == [after + 1] and not (tmp_path / "run/model").exists()


@pytest.mark.parametrize(
    "options",
    [
        extra(["model.dtype=bfloat16", "model.lora.rank=4"]),
        extra(["algorithm.mini_batches=2", "rollout.workers=2"]),
        extra(["rollout.top_k=5", "rollout.temperature=0.5"]),
    ],
    ids=" ".join,
)
def test_samples_that_differ_only_by_their_age_stop_nothing(run, options):
    run += [*AHEAD, "trainer.steps=4", "actor.lr=0.1", *options]
    lines = metrics(rlvlm.train(run))
    assert max(line["mismatch/mean_abs"] for line in lines) > 0.15


@pytest.mark.extra
def test_the_probe_changes_nothing_that_is_trained(run, tmp_path):
    run += [*AHEAD, "actor.lr=1e-2", "algorithm.mini_batches=2"]
    unwatched = [*run, "trainer.max_mismatch=null", f"trainer.output_dir={tmp_path}/unwatched"]
    # Step 2 is the first that is stale. Timing decides which weights sample the later ones.
    found, expected = (comparable(metrics(rlvlm.train(own)))[:2] for own in (run, unwatched))
    assert found == expected and found[1]["mismatch/mean_abs"] > 0.01


@pytest.mark.extra
def test_the_probe_works_with_images_and_an_environment(tiny, tmp_path, monkeypatch):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path), "reward.functions=[]"]
    run += [*AHEAD, "trainer.steps=3", "actor.lr=1e-2"]
    assert metrics(rlvlm.train(run))[-1]["mismatch/mean_abs"] > 0.01
    break_syncs(monkeypatch, 0)
    with pytest.raises(rlvlm.TrainingError, match="log-probs differ"):
        rlvlm.train([*run, f"trainer.output_dir={tmp_path}/broken"])


@pytest.mark.extra
def test_the_probe_works_where_reset_makes_the_prompts(run, tmp_path, monkeypatch):
    (tmp_path / "asker.py").write_text(ASKER)
    run += ["data.train=null", f"env.factory={tmp_path}/asker.py:Asker", "reward.functions=[]"]
    run += [*AHEAD, "trainer.steps=3", "actor.lr=1e-2"]
    assert metrics(rlvlm.train(run))[-1]["mismatch/mean_abs"] > 0.01
    break_syncs(monkeypatch, 0)
    with pytest.raises(rlvlm.TrainingError, match="log-probs differ"):
        rlvlm.train([*run, f"trainer.output_dir={tmp_path}/broken"])
    assert checkpoints(tmp_path / "broken") == [1]


@pytest.mark.extra
def test_the_probe_has_the_images_that_an_agent_sent(tiny, tmp_path, monkeypatch):
    pictures, collate = [], probe.collate

    def watched(groups):
        pictures.extend(len(group.prompt.pictures) for group in groups)
        return collate(groups)

    def agent(seed):
        messages = [user("What is this?", screen(seed))]
        reply = openai.OpenAI().chat.completions.create(model="", messages=messages)
        return len(set(reply.choices[0].message.content))

    monkeypatch.setattr(probe, "collate", watched)
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "data.train=null", "reward.functions=[]"]
    run += [*AHEAD, "trainer.steps=3", "actor.lr=1e-2"]
    assert metrics(rlvlm.train(run, agent=agent))[-1]["mismatch/mean_abs"] > 0.01
    assert set(pictures) == {1}


def test_a_stop_for_mismatch_saves_every_good_step_and_not_the_faulty_one(
    run, tmp_path, monkeypatch
):
    break_syncs(monkeypatch, after=2)  # So step 4 is sampled by the weights of step 2.
    with pytest.raises(rlvlm.TrainingError, match="log-probs differ"):
        rlvlm.train([*run, "trainer.save_every=2", "actor.lr=1e-2"])
    assert checkpoints(tmp_path / "run") == [3] and metrics(tmp_path / "run")[-1]["step"] == 4


@pytest.mark.extra
@pytest.mark.parametrize("mini_batches", [1, 2])
def test_a_run_that_resumes_after_a_mismatch_equals_an_unbroken_one(run, tmp_path, mini_batches):
    run += ["trainer.steps=4", "trainer.save_every=2", "actor.lr=1e-2"]
    run += [f"algorithm.mini_batches={mini_batches}"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    with pytest.MonkeyPatch.context() as patch:
        break_syncs(patch, after=2)
        with pytest.raises(rlvlm.TrainingError, match="log-probs differ"):
            rlvlm.train(run)
    assert checkpoints(tmp_path / "run") == [3]
    resumed = rlvlm.train(run)
    assert comparable(metrics(resumed)) == comparable(metrics(unbroken))
    models = (load_file(folder / "model/model.safetensors") for folder in (resumed, unbroken))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_a_stop_for_non_finite_updates_keeps_the_last_step_that_learnt(run, tmp_path):
    def rising(completions: list[str], step):
        spread = 1000 if step[0] > 2 else 1
        return [step[0] + spread * index for index in range(len(completions))]

    (tmp_path / "loss.py").write_text(OVERFLOWING)
    run += [f"algorithm.loss={tmp_path}/loss.py:loss", f"data.val={tmp_path}/rows.jsonl"]
    run += ["trainer.save_every=1", "trainer.val_every=1", "trainer.best=val/reward"]
    run += ["algorithm=dr_grpo"]  # Its advantages keep the rewards' scale.
    with pytest.raises(rlvlm.TrainingError, match="3 updates in a row"):
        rlvlm.train(run, rewards=[rising])
    folder = tmp_path / "run"
    assert [line["updates/skipped"] for line in metrics(folder)[1:]] == [0, 0, 1, 1, 1]
    assert checkpoints(folder) == [2] and not (folder / "model").exists()
    assert json.loads((folder / "best/best.json").read_text())["step"] == 2


@pytest.mark.extra
def test_a_stop_saves_no_weights_that_have_overflowed(run, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [text_row()] * 3)
    run += ["algorithm=sft", "trainer.save_every=2"]
    stop_before(3, run)
    with pytest.raises(rlvlm.TrainingError, match="3 updates in a row"):
        rlvlm.train([*run, "actor.lr=1e30"])  # Step 3 is finite, and ruins the weights.
    assert checkpoints(tmp_path / "run") == [2]


@pytest.mark.extra
def test_a_short_run_with_no_finite_update_does_not_finish(run, tmp_path):
    (tmp_path / "loss.py").write_text("def f(log_probs, old, advantages, mask): return log_probs/0")
    assert command("train", *run, f"algorithm.loss={tmp_path}/loss.py:f", "trainer.steps=2") == 1
    assert not checkpoints(tmp_path / "run") and not (tmp_path / "run/model").exists()


def test_too_many_unscored_completions_save_and_stop_the_run(run, tmp_path):
    def flaky(completions: list[str], step):
        return [None if step[0] > 1 else 0.5, 0.0, 1.0]

    with pytest.raises(rlvlm.UserError, match="9 of the 27 .* trainer.max_unscored=0.25"):
        rlvlm.train(run, rewards=[flaky])
    assert checkpoints(tmp_path / "run") == [4]


def test_groups_that_dynamic_sampling_drops_count_as_unscored(run, tmp_path):
    def even_rows(completions: list[str], answer):
        return [None if answer[0] % 2 else float(index) for index in range(len(completions))]

    rows = [text_row() | {"answer": index} for index in range(60)]
    run += ["algorithm.dynamic_sampling_rounds=3", "data.shuffle=false"]
    with pytest.raises(rlvlm.UserError, match="trainer.max_unscored"):
        rlvlm.train(run, train_data=rows, rewards=[even_rows])
    assert [line["reward/unscored"] for line in metrics(tmp_path / "run")] == [0, 0, 0]


def test_a_short_run_that_scored_nothing_never_finishes(run, tmp_path):
    (tmp_path / "reward.py").write_text("def checksum(completions: list[str]): return [None] * 3")
    assert [command("train", *run, "trainer.steps=1") for _ in range(2)] == [2, 2]
    assert not (tmp_path / "run/model").exists()


@pytest.mark.parametrize(
    ("number", "owner", "method", "saved"),
    [
        (signal.SIGINT, TrainingClient, "update", 2),
        (signal.SIGHUP, Roles, "with_log_probs", 1),
        extra(signal.SIGINT, Roles, "with_log_probs", 1),
    ],
    ids=["Ctrl-C in an update", "a closed terminal", "Ctrl-C before an update"],
)
def test_a_signal_saves_the_run(run, tmp_path, monkeypatch, number, owner, method, saved):
    usual = signal.signal(signal.SIGHUP, lambda *_: None)  # Unheard, it would end pytest.
    before_call(monkeypatch, owner, method, 2, lambda: send(number))
    try:
        assert command("train", *run) == 128 + number
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert checkpoints(tmp_path / "run") == [saved]


def test_a_stop_waits_for_the_best_model_to_be_written(run, tmp_path, monkeypatch):
    """Otherwise rank 0 would lose its folder, and leave the others in the middle of a gather."""
    before_call(monkeypatch, TrainingClient, "save_model", 1, lambda: send(signal.SIGINT))
    run += [f"data.val={tmp_path}/rows.jsonl", "trainer.best=val/reward"]
    assert command("train", *run) == 130
    assert (tmp_path / "run/best/model.safetensors").is_file()


def test_a_second_ctrl_c_waits_for_no_save_and_python_gets_its_handler_back(
    run, tmp_path, monkeypatch
):
    before_call(monkeypatch, Roles, "with_log_probs", 4, lambda: send(signal.SIGINT))
    before_call(monkeypatch, TrainingClient, "begin_checkpoint", 2, lambda: send(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rlvlm.train([*run, "trainer.save_every=2"])
    finally:
        assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert checkpoints(tmp_path / "run") == [2] and len(metrics(tmp_path / "run")) == 3


@pytest.mark.extra
def test_a_run_under_nohup_ignores_a_closed_terminal(run, monkeypatch):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before_call(monkeypatch, Roles, "with_log_probs", 2, lambda: send(signal.SIGHUP))
    try:
        assert command("train", *run, "trainer.steps=2") == 0
    finally:
        signal.signal(signal.SIGHUP, usual)
