"""What happens when files change under a run, the disk fills, or a sweep is interrupted."""

import os
import re
import resource
import shutil
from collections import Counter

import pytest
from safetensors.torch import load_file, save_file

import rlvlm
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.client import RolloutClient
from tests.judges import StubJudge
from tests.rows import read_jsonl, text_row, write_jsonl
from tests.runs import (
    REWARD,
    before_call,
    before_step,
    command,
    interrupt,
    metrics,
    no_sync,
    rollouts,
    stop_before,
    text_run,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]


@pytest.fixture
def run(tiny, tmp_path):
    return [*text_run(tiny, tmp_path), "trainer.save_every=1"]


def numbered(numbers):
    return [text_row() | {"prompt": f"Say {number}."} for number in numbers]


@pytest.mark.parametrize(
    ("after", "shuffle"),
    [(range(9), "false"), (range(9), "true"), (range(5, -1, -1), "false"), (range(1, 6), "true")],
    ids=["appended", "appended and shuffled", "reversed", "one removed"],
)
def test_a_resume_on_changed_data_says_what_will_repeat_or_be_skipped(
    run, tmp_path, capsys, after, shuffle
):
    write_jsonl(tmp_path / "rows.jsonl", numbered(range(6)))
    stop_before(2, run := [*run, "trainer.steps=null", f"data.shuffle={shuffle}"])
    write_jsonl(tmp_path / "rows.jsonl", numbered(after))
    folder, said = rlvlm.train(run), capsys.readouterr().out
    lines = [line for step in metrics(folder) for line in rollouts(folder, step["step"])]
    seen = Counter(int(line["prompt"].split("Say ")[1][0]) for line in lines if not line["sample"])
    repeated, skipped = sum(n > 1 for n in seen.values()), len(set(after) - set(seen))
    assert f"data.train had 6 rows and now has {len(after)}" in said
    fate = f"{repeated} rows will repeat and {skipped} will be skipped"
    assert (fate if repeated or skipped else "No row will repeat or be skipped") in said


def test_a_resume_says_which_files_changed_and_nothing_of_a_touch(run, tmp_path, capsys):
    shutil.copy(tmp_path / "rows.jsonl", tmp_path / "val.jsonl")
    stop_before(2, run := [*run, "trainer.steps=4", f"data.val={tmp_path}/val.jsonl"])
    os.utime(tmp_path / "rows.jsonl")
    stop_before(3, run)
    assert "Changed" not in capsys.readouterr().out
    (tmp_path / "reward.py").write_text(REWARD.replace("7", "5"))
    for name in ("rows.jsonl", "val.jsonl"):
        first, *others = read_jsonl(tmp_path / name)
        write_jsonl(tmp_path / name, [first | {"answer": "8"}, *others])
    rlvlm.train(run)
    said = capsys.readouterr().out
    assert "the code of the reward checksum" in said and "data.val had 3 rows" in said
    assert "1 of them new or edited. No row will repeat or be skipped." in said


def test_a_resume_names_an_edited_judge_prompt_teacher_advantage_and_loss(
    run, tiny, tmp_path, capsys
):
    teacher = shutil.copytree(tiny("llama"), tmp_path / "teacher")
    texts = {
        "rubric.txt": "Is it kind?",
        "advantage.py": "def f(rewards, mask): return rewards * 1",
        "loss.py": "def f(log_probs, old, advantages, mask): return -advantages * log_probs * 1",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    run += [f"algorithm.{part}={tmp_path}/{part}.py:f" for part in ("advantage", "loss")]
    run += [f"teacher.path={teacher}", "reward.functions=[judge]", "reward.kwargs.judge.model=m"]
    run += [f"reward.kwargs.judge.prompt={tmp_path}/rubric.txt"]

    async def full_marks(request):
        return "Score: 1"

    with StubJudge(full_marks) as judge:
        run += [f"reward.kwargs.judge.url={judge.url}"]
        stop_before(2, run)
        for name, text in texts.items():
            (tmp_path / name).write_text(f"{text}0")
        weights = {k: v * 2 for k, v in load_file(teacher / "model.safetensors").items()}
        save_file(weights, teacher / "model.safetensors", {"format": "pt"})
        capsys.readouterr()
        stop_before(2, run)
    changed = [line for line in capsys.readouterr().out.splitlines() if "Changed since" in line]
    named = [name for name in (*texts, "teacher.path") for line in changed if name in line]
    assert named == [*texts, "teacher.path"] and len(changed) == 4


def test_touching_the_training_file_does_not_stop_the_run(run, tmp_path, monkeypatch):
    before_step(monkeypatch, 2, lambda: os.utime(tmp_path / "rows.jsonl", (0, 0)))
    assert len(metrics(rlvlm.train([*run, "trainer.steps=3"]))) == 3


@pytest.mark.parametrize("error", [rlvlm.TrainingError, rlvlm.UserError, OSError, KeyError])
def test_every_stop_saves_the_last_whole_step(run, tmp_path, monkeypatch, error):
    def fail():
        raise error("Stop.")

    before_call(monkeypatch, Roles, "with_log_probs", 2, fail)
    with pytest.raises(error, match="Stop."):
        rlvlm.train([*run, "trainer.save_every=0"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000001"]


def test_a_guard_saves_the_steps_before_it_but_never_a_faulty_step_alone(
    run, tmp_path, monkeypatch
):
    run += ["trainer.save_every=0", "trainer.steps=5", "actor.lr=0.1"]
    monkeypatch.setattr(RolloutClient, "load_weights", no_sync)
    with pytest.raises(rlvlm.TrainingError, match="log-probs differ"):
        rlvlm.train(run)
    with pytest.raises(rlvlm.TrainingError, match="log-probs differ"):
        rlvlm.train([*run, "trainer.max_mismatch=1e-30"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000001"]


def test_a_full_disk_names_the_file(run, tmp_path, monkeypatch, capsys):
    path = tmp_path / "run/rollouts/step_000002.jsonl"
    before_step(monkeypatch, 2, lambda: path.symlink_to("/dev/full"))
    assert command("train", *run) == 1
    assert f"{path} can't be used: No space left" in capsys.readouterr().err


@pytest.mark.parametrize(("save_every", "name"), [(1, "step_000002"), (0, "model")])
def test_weights_that_do_not_fit_name_their_folder(
    run, tmp_path, monkeypatch, capsys, save_every, name
):
    limits = resource.getrlimit(size := resource.RLIMIT_FSIZE)
    before_step(monkeypatch, 2, lambda: resource.setrlimit(size, (200_000, limits[1])))
    try:
        assert command("train", *run, f"trainer.save_every={save_every}") == 1
    finally:
        resource.setrlimit(size, limits)
    assert re.search(f"{tmp_path}/run/.*{name}", capsys.readouterr().err)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.extra
def test_an_interrupted_sweep_skips_what_finished_and_resumes_the_rest(
    run, tmp_path, monkeypatch, capsys, named
):
    monkeypatch.chdir(tmp_path)
    sweep = ["train", "--multirun", *run, "trainer.seed=1,2,3"]
    sweep = [text for text in sweep if named or not text.startswith("trainer.output_dir")]
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, Roles, "with_log_probs", 4, interrupt)
        assert command(*sweep) == 130
    capsys.readouterr()
    assert command(*sweep) == 0
    said = capsys.readouterr().out
    assert (said.count("Skipping"), said.count("Resuming after step 1")) == (1, 1)
    assert len(list(tmp_path.glob("run*/*"))) == len(list(tmp_path.glob("run*/*/model"))) == 3


def test_eval_takes_a_runs_own_settings_from_anywhere(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    own = ["data.val=rows.jsonl", "reward.functions=[reward.py:checksum]", "model.lora.rank=4"]
    own += [r"data.system_prompt='Pay \${x}.'", "data.prefill=So", "actor.lr=0.05"]
    stop_before(2, [*run, *own])
    assert command("eval", "run=run") == 2 and "rlvlm export" in capsys.readouterr().err
    folder = rlvlm.train([*run, *own])
    monkeypatch.chdir(folder)
    assert command("eval", f"run={folder}") == 0
    last = read_jsonl(folder / "validation/step_000002.jsonl")
    assert read_jsonl(folder / "eval/completions.jsonl") == last and "${x}" in last[0]["prompt"]
    assert command("eval", "rollout=transformers", "run=.", "rollout.val.max_tokens=1") == 0
    lines = read_jsonl(folder / "eval-2/completions.jsonl")
    assert [line["completion_ids"] for line in lines] == [x["completion_ids"][:1] for x in last]
    assert command("eval", "run=..") == 2 and "not a run's folder" in capsys.readouterr().err


def test_eval_asks_for_what_a_run_got_from_python(run, tmp_path, capsys):
    folder = rlvlm.train([*run, f"data.val={tmp_path}/rows.jsonl"], rewards=["format"])
    assert command("eval", f"run={folder}") == 2
    assert "got reward.functions from Python" in capsys.readouterr().err
    assert command("eval", f"run={folder}", "reward.functions=[format]") == 0
