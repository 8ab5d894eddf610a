"""The real driver and engines, in this process."""

import json
import runpy
import sys
from statistics import fmean

import pytest
import yaml
from datasets import Dataset
from PIL import Image

import rlvlm
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.runtime.placement import Cluster
from rlvlm.workers.runtime.supervisor import RoleClient
from rlvlm.workers.training.client import TrainingClient
from tests.conftest import ROOT, cases
from tests.rows import image_row, read_jsonl, text_row, write_jsonl
from tests.runs import (
    assert_recipe_runs,
    command,
    comparable,
    metrics,
    no_sync,
    rollouts,
    small_run,
    text_run,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
ALGORITHMS = ["grpo", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "rloo"]
RECIPES = sorted(path.stem for path in (ROOT / "configs/recipe").glob("*.yaml"))


@pytest.fixture
def run(tiny, tmp_path):
    return text_run(tiny, tmp_path)


@pytest.fixture
def seeing(tiny, tmp_path):
    """With images and a reference."""
    return small_run(tiny("qwen3_vl"), tmp_path)


def test_a_run_writes_its_files(seeing, tmp_path):
    validation = [f"data.val={tmp_path}/rows.jsonl", "trainer.val_every=2"]
    folder = rlvlm.train([*seeing, *validation, "trainer.steps=3", "rollout.temperature=0.6"])
    lines = metrics(folder)
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert [line["step"] for line in lines if "val/reward" in line] == [0, 2, 3]
    phases = ["step", "data", "rollout", "reward", "reference", "update", "sync", "tokens_per_s"]
    names = ["loss", "grad_norm", "entropy", "clip_fraction", "length/mean", "length/truncated"]
    names += ["groups/constant", "reward/checksum", "memory/actor_peak_gib"]
    for line in lines[1:]:
        assert {*names, *(f"time/{phase}" for phase in phases)} <= line.keys()
        assert line["mismatch/mean_abs"] < 1e-5
        sampled = rollouts(folder, line["step"])
        assert sorted(c["row"] for c in sampled) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        assert all(c["reward"] == sum(c["completion_ids"]) % 7 / 7 for c in sampled)
        assert line["reward/mean"] == pytest.approx(fmean(c["reward"] for c in sampled))
        assert sum(c["advantage"] for c in sampled) == pytest.approx(0, abs=1e-9)
    assert lines[1]["kl"] == 0 < lines[2]["kl"]
    assert yaml.safe_load((folder / "config.yaml").read_text())["rollout"]["temperature"] == 0.6
    assert (folder / "model/model.safetensors").exists()


def test_a_seed_fixes_the_run(run, tmp_path):
    def train(name, *overrides):
        return comparable(
            metrics(rlvlm.train([*run, f"trainer.output_dir={tmp_path / name}", *overrides]))
        )

    assert train("a") == train("b") != train("c", "trainer.seed=1")


def test_each_epoch_takes_each_good_row_once_and_skipped_rows_are_listed(run, tmp_path):
    rows = [text_row() | {"prompt": "x" * length} for length in (1, 200, 2, 3, 4)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    late = [
        "data.max_prompt_tokens=100",
        "check.scan_s=0",
        "trainer.steps=null",
        "trainer.epochs=2",
    ]
    folder = rlvlm.train([*run, *late, "data.on_bad_row=skip"])
    seen = [c["row"] for step in (1, 2, 3) for c in rollouts(folder, step) if c["sample"] == 0]
    assert sorted(seen[:4]) == sorted(seen[4:]) == [0, 2, 3, 4]
    assert [metrics(folder)[-1][name] for name in ("step", "data/skipped_rows")] == [3, 1]
    assert [line["row"] for line in read_jsonl(folder / "bad_rows_train.jsonl")] == [1]
    with pytest.raises(rlvlm.UserError, match="row 1 .* over data.max_prompt_tokens"):
        rlvlm.train([*run, *late, f"trainer.output_dir={tmp_path}/strict"])


def test_stale_rollout_weights_stop_the_run_unless_the_limit_is_off(run, tmp_path, monkeypatch):
    monkeypatch.setattr(RolloutClient, "load_weights", no_sync)
    with pytest.raises(rlvlm.TrainingError, match="Likely causes"):
        rlvlm.train(run)
    assert [line["mismatch/mean_abs"] > 0.01 for line in metrics(tmp_path / "run")] == [False, True]
    off = rlvlm.train([*run, "trainer.max_mismatch=null", f"trainer.output_dir={tmp_path}/off"])
    assert (off / "model").exists()


def test_groups_that_take_turns_on_a_device_train_the_same(seeing, tmp_path, monkeypatch, capsys):
    """An offloaded tensor has no storage even on a CPU, so using one out of turn would fail."""
    run = [
        *seeing,
        f"data.val={tmp_path}/rows.jsonl",
        "trainer.val_every=1",
        "trainer.save_every=1",
    ]
    expected = metrics(rlvlm.train([*run, f"trainer.output_dir={tmp_path}/resident"]))
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    seen, hold = set(), RoleClient.hold

    async def watched(group, parts):
        await hold(group, parts)
        held[group.name] = group.held
        seen.add(" ".join(sorted(f"{name}.{part}" for name in held for part in held[name])))

    held = {}
    monkeypatch.setattr(RoleClient, "hold", watched)
    assert comparable(metrics(rlvlm.train([*run, "cluster.sync=ipc"]))) == comparable(expected)
    assert seen == {
        *("", "rollout.weights", "rollout.cache rollout.weights", "reference.weights"),
        *("actor.weights", "actor.optimizer actor.weights", "actor.weights rollout.weights"),
    }


def test_non_finite_updates_are_counted_and_several_stop_the_run(run, tmp_path):
    (tmp_path / "loss.py").write_text(
        "def f(log_probs, old, advantages, mask): return log_probs / 0"
    )
    with pytest.raises(rlvlm.TrainingError, match="3 updates in a row"):
        rlvlm.train(
            [*run, f"algorithm.loss={tmp_path}/loss.py:f", "trainer.steps=9", "algorithm.kl_coef=1"]
        )
    found = [(m["updates/skipped"], m["loss"], m["kl"]) for m in metrics(tmp_path / "run")]
    assert found == [(1, None, 0)] * 3


def test_a_users_loss_and_advantage_train_like_the_built_in_ones(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(log_probs, old, advantages, mask): return -advantages * (log_probs - old).exp()\n"
        "def advantage(rewards, mask): return rewards - rewards.mean(1, keepdim=True)\n"
    )
    own = [f"algorithm.{part}={tmp_path}/mine.py:{part}" for part in ("loss", "advantage")]
    theirs = rlvlm.train([*run, "algorithm=dr_grpo", *own])
    ours = rlvlm.train([*run, "algorithm=dr_grpo", f"trainer.output_dir={tmp_path}/ours"])
    assert metrics(theirs)[-1]["grad_norm"] == pytest.approx(metrics(ours)[-1]["grad_norm"], 1e-4)


def test_a_reward_that_breaks_late_stops_the_run_and_saves_it(run, tmp_path):
    def brittle(completions: list[str], answer, step, **columns):
        return [1 / answer[0] / (2 - step[0])] * len(completions)

    rows = [text_row() | {"answer": answer} for answer in (1, 1, 1, 0, 0, 0)]
    with pytest.raises(rlvlm.UserError, match="ZeroDivisionError"):
        overrides = [*run, "data.shuffle=false", "trainer.val_every=1"]
        rlvlm.train(
            overrides, train_data=rows, val_data=rows[:1] * 16 + rows[-1:], rewards=[brittle]
        )
    lines = metrics(tmp_path / "run")
    assert [line["val/failed"] for line in lines] == pytest.approx([1 / 17] * 2)
    assert (tmp_path / "run/checkpoints/step_000001/state.json").exists()


def test_a_reward_that_never_scores_saves_and_stops_the_run(run, tmp_path):
    def nothing(completions: list[str], **columns):
        return [None] * len(completions)

    with pytest.raises(rlvlm.UserError, match="3 steps in a row"):
        rlvlm.train([*run, "trainer.steps=9"], rewards=[nothing])
    assert len(metrics(tmp_path / "run")) == 3
    assert (tmp_path / "run/checkpoints/step_000003/state.json").exists()


def test_the_schedule_follows_the_rows_that_resampling_uses_up(run):
    def constant(completions: list[str], **columns):
        return [0.0] * len(completions)

    overrides = [
        "algorithm.dynamic_sampling_rounds=1",
        "actor.lr_schedule=linear",
        "trainer.steps=null",
    ]
    folder = rlvlm.train([*run, *overrides], train_data=[text_row()] * 18, rewards=[constant])
    assert [line["lr"] for line in metrics(folder)] == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])


def test_unscored_completions_are_counted_and_have_no_advantage(run):
    def some(completions: list[str], **columns):
        return [None, 0.0, 1.0]

    folder = rlvlm.train(run, rewards=[some])
    assert (metrics(folder)[0]["reward/unscored"], metrics(folder)[0]["reward/mean"]) == (3, 0.5)
    advantages = [line["advantage"] for line in rollouts(folder, 1)[:3]]
    assert advantages == pytest.approx([0, -(0.5**0.5), 0.5**0.5], rel=1e-5)


@pytest.mark.parametrize(
    ("useful", "rounds", "rows"), [([0, 4, 7], 2, [0, 4, 7]), ([4], 3, [4, 0, 1])]
)
def test_dynamic_sampling_replaces_constant_groups_within_its_bound(run, useful, rounds, rows):
    def varied(completions: list[str], answer, **columns):
        return [float(index if answer[0] in useful else 0) for index in range(len(completions))]

    overrides = ["algorithm=dapo", "algorithm.dynamic_sampling_rounds=3", "data.shuffle=false"]
    data = Dataset.from_list([text_row() | {"answer": index} for index in range(20)])
    folder = rlvlm.train([*run, *overrides, "trainer.steps=1"], train_data=data, rewards=[varied])
    assert [line["row"] for line in rollouts(folder, 1)[::3]] == rows
    assert metrics(folder)[0]["sampling/extra_rounds"] == rounds


@pytest.mark.parametrize("algorithm", cases(ALGORITHMS, "grpo", "dapo"))
def test_each_algorithm_learns_what_only_the_image_shows(seeing, algorithm):
    def parity(completions: list[str], completion_ids, answer, **columns):
        return [float(ids[0] % 2 == answer[0]) for ids in completion_ids]

    # Red asks for an even token and blue for an odd one, so a blind model can only reach 0.5.
    rows = [
        {"prompt": "?", "images": [Image.new("RGB", (32, 32), colour)], "answer": index}
        for index, colour in enumerate(["red", "blue"])
    ]
    sizes = [
        "trainer.steps=16",
        "trainer.prompts_per_step=2",
        "rollout.n=48",
        "rollout.max_tokens=1",
    ]
    overrides = [*seeing, *sizes, f"algorithm={algorithm}", "actor.lr=2e-3"]
    lines = metrics(rlvlm.train(overrides, train_data=rows, rewards=[parity]))
    rewards = [line["reward/mean"] for line in lines]
    assert rewards[0] < 0.65 and fmean(rewards[-3:]) > 0.75, rewards


def test_eval_reproduces_the_last_validation_of_a_lora_run(seeing, tmp_path, capsys):
    rows = [row | {"data_source": name} for name, row in [("a", text_row()), ("b", image_row())]]
    val = f"data.val={write_jsonl(tmp_path / 'val.jsonl', rows)}"
    folder = rlvlm.train([*seeing, val, "model.lora.rank=4", "actor.lr=1e-2"])
    assert "reference" not in capsys.readouterr().out
    assert metrics(folder)[2]["kl"] > 0 and (folder / "adapter/adapter_config.json").exists()
    trained = [*seeing, val, f"model.path={folder}/model", "eval.threshold=0.4"]
    assert command("eval", *trained) == 0
    first, last = (read_jsonl(folder / f"validation/step_00000{step}.jsonl") for step in (0, 2))
    assert read_jsonl(folder / "eval/completions.jsonl") == last != first
    results = json.loads((folder / "eval/results.json").read_text())
    assert results["overall"]["reward"] == metrics(folder)[-1]["val/reward"]
    assert results["sources"]["b"]["reward"] == metrics(folder)[-1]["val/source/b"]

    assert command("eval", *trained, "rollout.val.n=4", "rollout.val.temperature=1") == 0
    overall = json.loads((folder / "eval-2/results.json").read_text())["overall"]
    sampled = read_jsonl(folder / "eval-2/completions.jsonl")
    assert len(sampled) == 8 and list(overall["pass@k"]) == ["1", "2", "4"]
    assert overall["accuracy"]["value"] == fmean(line["reward"] >= 0.4 for line in sampled)


def test_check_compares_each_modality_and_notices_a_broken_sync(
    tiny, tmp_path, capsys, monkeypatch
):
    run = small_run(tiny("qwen3_vl"), tmp_path, "image video")
    assert command("check", *run) == 0
    (line,) = [text for text in capsys.readouterr().out.splitlines() if "after syncing" in text]
    assert all(f" {kind} " in line for kind in ("text", "image", "multi-image", "video"))
    monkeypatch.setattr(RolloutClient, "load_weights", no_sync)
    assert command("check", *run) == 1


@pytest.mark.parametrize(("family", "modalities"), [("smolvlm", "video"), ("gemma3", "image")])
def test_what_vllm_cannot_take_is_said_at_the_start(tiny, tmp_path, capsys, family, modalities):
    assert command("train", *small_run(tiny(family), tmp_path, modalities), "rollout=vllm") == 2
    assert "Use rollout=transformers" in capsys.readouterr().err


FSDP_RECIPES = [name for name in RECIPES if "megatron" not in name]
#: One of each kind.
USUAL_RECIPES = ["quickstart", "cpu_sft", "video", "zoom_tool", "gym", "geometry3k_lora_24gb"]


@pytest.mark.parametrize("recipe", cases(FSDP_RECIPES, *USUAL_RECIPES))
def test_each_recipe_runs_on_a_tiny_model(tiny, tmp_path, recipe):
    assert_recipe_runs(tiny, tmp_path, recipe)


def test_the_python_example(tiny, tmp_path, monkeypatch):
    small = (
        "model.processor={size:{longest_edge:32},max_image_size:{longest_edge:32},image_seq_len:4}"
    )
    overrides = [f"model.path={tiny('idefics3')}", f"trainer.output_dir={tmp_path}", small]
    monkeypatch.setattr(sys, "argv", ["python_api.py", "rollout=transformers", *overrides])
    runpy.run_path(str(ROOT / "examples/python_api.py"), run_name="__main__")
    last = metrics(tmp_path)[-1]
    assert last["reward/mean"] == pytest.approx(
        last["reward/accuracy"] + 0.2 * last["reward/brevity"]
    )


def test_a_group_whose_log_probs_are_not_finite_costs_only_its_mini_batch(run, monkeypatch):
    async def spoilt(actor, batch, log_probs=TrainingClient.log_probs, **options):
        values = await log_probs(actor, batch, **options)
        values[0] = float("nan")
        return values

    monkeypatch.setattr(TrainingClient, "log_probs", spoilt)
    lines = metrics(rlvlm.train([*run, "algorithm.kl_coef=0", "algorithm.mini_batches=3"]))
    assert [line["updates/skipped"] for line in lines] == [1, 1]
