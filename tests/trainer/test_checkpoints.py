"""Stopping, resuming and exporting, with the real driver."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import rlvlm
from rlvlm.trainer.sources.mixture import Mixture
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.training.client import TrainingClient
from tests.conftest import extra
from tests.rows import text_row, write_jsonl
from tests.runs import (
    before_call,
    command,
    comparable,
    metrics,
    rollouts,
    small_run,
    stop_before,
    text_run,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]


@pytest.fixture
def run(tiny, tmp_path):
    return [*text_run(tiny, tmp_path), "trainer.steps=4", "trainer.save_every=1"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "stop", [2, extra(3), extra(4)], ids=["mid-epoch", "at an epoch's end", "later"]
)
def test_epochs_resume_in_the_same_order_past_a_late_bad_row(run, tmp_path, stop):
    rows = [text_row() | {"prompt": "x" * length} for length in (1, 200, 2, 3, 4)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    run += ["trainer.steps=null", "trainer.epochs=2", "trainer.prompts_per_step=2"]
    run += ["data.max_prompt_tokens=100", "check.scan_s=0", "data.on_bad_row=skip"]
    run += ["actor.lr_schedule=linear"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    stop_before(stop, run)
    resumed = rlvlm.train(run)
    assert comparable(metrics(resumed)) == comparable(metrics(unbroken))
    assert rollouts(resumed, 4) == rollouts(unbroken, 4)


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [
        (Roles, "with_log_probs", 3, 2),
        (TrainingClient, "update", 3, 3),
        (RolloutClient, "load_weights", 3, 3),
        (RolloutClient, "stream", 2, 2),
    ],
    ids=["before the update", "in it", "after it", "in validation"],
)
def test_sigterm_saves_and_exits(run, tmp_path, owner, method, call, saved):
    run += ["trainer.save_every=0", f"data.val={tmp_path}/rows.jsonl", "trainer.val_every=2"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    assert not (unbroken / "checkpoints").exists()
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, owner, method, call, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert command("train", *run) == 143
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == [f"step_{saved:06d}"]
    assert comparable(metrics(rlvlm.train(run))) == comparable(metrics(unbroken))


def test_what_does_not_go_with_a_checkpoint_is_refused(run, tiny, tmp_path, capsys):
    stop_before(3, run)
    folder, longer = tmp_path / "run", write_jsonl(tmp_path / "more.jsonl", [text_row()] * 4)
    before = contents(folder)
    shutil.copytree(tiny("llama"), moved := tmp_path / "moved")
    for override, cause in [
        (f"model.path={tiny('qwen2')}", "isn't the model"),
        ("model.lora.rank=4", "model.lora.rank was 0 and is now 4"),
        ("actor=megatron", "actor.engine was fsdp"),
        ("trainer.seed=1", "trainer.seed was 0"),
        (f"data.train={longer}", "had 3 rows and now has 4"),
        ("trainer.steps=1", "past trainer.steps=1"),
    ]:
        assert command("train", *run, override) == 2
        assert cause in capsys.readouterr().err
    assert contents(folder) == before
    path = folder / "checkpoints/step_000002/state.json"
    path.write_text(json.dumps(json.loads(before[path]) | {"format_version": 99}))
    assert command("train", *run) == 2
    assert "has format 99" in capsys.readouterr().err

    path.write_bytes(before[path])
    assert command("train", *run, f"model.path={moved}", "actor.lr=0.01") == 0
    assert "actor.lr was 0.001 and is now 0.01" in capsys.readouterr().out
    assert [line["lr"] for line in metrics(folder)] == [1e-3, 1e-3, 1e-2, 1e-2]


def flip_a_bit(checkpoint):
    data = bytearray((file := next(checkpoint.glob("actor/*.distcp"))).read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda checkpoint: (checkpoint / "actor/.metadata").unlink(),
        lambda checkpoint: (checkpoint / "state.json").write_text("{"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, tmp_path, capsys, damage):
    stop_before(4, run)
    folder = tmp_path / "run"
    expected = comparable(metrics(folder))
    damage(folder / "checkpoints/step_000003")
    shutil.copytree(folder, hopeless := tmp_path / "hopeless")
    assert comparable(metrics(rlvlm.train(run)))[:3] == expected
    said = capsys.readouterr().out
    assert "an earlier one is used" in said and "Resuming after step 2" in said
    assert len(list(folder.glob("checkpoints/step_000003.damaged-*"))) == 1

    damage(hopeless / "checkpoints/step_000002")
    assert command("train", *run, f"trainer.output_dir={hopeless}") == 2
    assert "No whole one is left" in capsys.readouterr().err


def test_a_finished_run_is_never_overwritten_but_can_go_on(run, tmp_path, capsys):
    folder = rlvlm.train([*run, "trainer.steps=2"])
    before = contents(folder)
    for overrides in (["trainer.steps=2"], ["trainer.steps=1"], ["actor.lr=0.1"]):
        assert command("train", *run, *overrides) == 2
        assert "finished run" in capsys.readouterr().err and contents(folder) == before
    assert [line["step"] for line in metrics(rlvlm.train(run))] == [1, 2, 3, 4]
    kept = (folder / "finished/step_000002/model/model.safetensors").read_bytes()
    path = folder / "model/model.safetensors"
    assert kept == before[path] != path.read_bytes()


def test_without_a_checkpoint_only_the_same_run_starts_again(run, tmp_path, capsys):
    stop_before(3, run := [*run, "trainer.save_every=0"])
    assert command("train", *run, "actor.lr=0.1") == 2
    assert "other settings (actor.lr was" in capsys.readouterr().err
    assert [line["step"] for line in metrics(rlvlm.train(run))] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "option", ["model.lora.rank=4", "model.freeze_vision=true", "model.dtype=bfloat16"]
)
def test_export_gives_the_model_that_the_run_saved(tiny, tmp_path, one_rank, capsys, option):
    shutil.copytree(tiny("qwen3_vl"), base := tmp_path / "base")
    folder = rlvlm.train([*small_run(base, tmp_path), "algorithm.kl_coef=0", option])
    checkpoint, exported = folder / "checkpoints/step_000002", tmp_path / "exported"
    base.rename(moved := tmp_path / "moved")
    assert command("export", checkpoint, exported) == 2
    assert "--model" in capsys.readouterr().err
    assert command("export", checkpoint, exported, "--model", moved) == 0
    models = (load_file(path / "model.safetensors") for path in (exported, folder / "model"))
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert command("export", checkpoint, exported, "--model", moved) == 2
    assert command("export", tmp_path, tmp_path / "other") == 2


def test_an_error_inside_the_atomic_section_saves_no_half_of_the_step(run, tmp_path):
    def fail():
        raise rlvlm.UserError("Anywhere else, this would save the run.")

    run += ["trainer.save_every=2"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, RolloutClient, "load_weights", 4, fail)
        assert command("train", *run) == 2
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000002"]
    assert comparable(metrics(rlvlm.train(run))) == comparable(metrics(unbroken))


def test_a_step_is_saved_though_the_next_row_then_fails(run, tmp_path, monkeypatch):
    def fail():
        raise rlvlm.UserError("The next row is bad.")

    look_ahead_fails = lambda: before_call(monkeypatch, Mixture, "exhausted", 1, fail)  # noqa: E731
    before_call(monkeypatch, TrainingClient, "update", 2, look_ahead_fails)
    run += ["trainer.steps=null", "trainer.epochs=9", "trainer.save_every=0"]
    assert command("train", *run) == 2
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000002"]
