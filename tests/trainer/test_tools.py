"""Whole runs in which a scripted policy calls tools, as a user would write them."""

import json
import time
from pathlib import Path

import pytest
from transformers import Qwen3VLVisionModel as Tower

import rlvlm
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from tests.episodes import call, follow, wandering
from tests.processes import is_alive
from tests.rows import image_row, read_jsonl, text_row
from tests.runs import before_step, command, metrics, rollouts, small_run, text_run
from tests.tools import HOSTILE, Counter, Dealer, Poster, multiply, show

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
ONE_STEP = ["trainer.steps=1", "trainer.prompts_per_step=1", "algorithm.kl_coef=0"]


def played(patch, run, scripts, **given):
    """One group, with an episode for each script."""
    follow(patch, lambda row, sample, turn: [*scripts[sample], "Done."][turn])
    run = [*run, *ONE_STEP, f"rollout.n={len(scripts)}", "rollout.max_tokens=200"]
    folder = rlvlm.train([*run, "data.max_prompt_tokens=2000"], **given)
    return rollouts(folder, 1), metrics(folder)[-1]


def results(line):
    return [message["content"] for message in line["messages"] if message["role"] == "tool"]


def test_results_and_errors_go_back_to_the_model_as_text(tiny, tmp_path, monkeypatch):
    cases = {
        call("multiply", a=3, b=4) + call("multiply", a=1, b=2): ["12", "2"],
        call("zoom", box=[0, 0, 500, 250]): [[{"type": "image", "size": [320, 120]}]],
        call("show", what="blocks"): [
            [{"type": "image", "size": [32, 32]}, {"type": "text", "text": "Hi"}]
        ],
        call("show", what="hostile"): [HOSTILE.replace("\ud83d", "?")],
        "<think>" + call("multiply", a=1, b=1) + "</think>No.": [],
    }
    errors = {
        "<tool_call>{name}</tool_call>": "the call is malformed",
        call("divide"): "no tool 'divide'. The tools are multiply, show, zoom.",
        call("multiply", a=1): "missing 1 required positional argument: 'b'",
        call("show", what="none"): "KeyError: 'none'",
        call("zoom", box=[9, 9, 1, 1]): "left < right",
    }
    too_long = [call("show", what="flood"), call("show", what="long")]
    scripts = [[text] for text in (*cases, *errors, *too_long)]
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "env.max_tokens=600"]
    given = {"train_data": [image_row(size=(640, 480))], "tools": [multiply, show, "zoom"]}
    lines, found = played(monkeypatch, run, scripts, **given)

    assert [results(line) for line in lines[:5]] == list(cases.values())
    for line, cause in zip(lines[5:], errors.values(), strict=False):
        assert results(line)[0].startswith("Error: ") and cause in results(line)[0]
        assert line["turns"] == 2 and line["reward"] is not None
    for line in lines[-2:]:
        assert line["truncated"] and all(line["sampled"]) and line["reward"] is not None
    assert (found["env/errors"], found["env/timeouts"], found["env/turns"]) == (5, 0, 21 / 12)
    assert found["mismatch/mean_abs"] < 1e-4

    tokenizer, hostile = ModelSpec(ModelSettings(tiny("qwen3_vl"))).tokenizer, lines[3]
    pairs = list(zip(hostile["completion_ids"], hostile["sampled"], strict=True))
    own, shown = ([token for token, flag in pairs if flag == wanted] for wanted in (1, 0))
    assert tokenizer.decode(own) == f"{scripts[3][0]}<|im_end|>Done.<|im_end|>"
    assert hostile["completion"] == f"{scripts[3][0]}\nDone."
    assert results(hostile)[0] in tokenizer.decode(shown)
    special = [tokenizer.decode(t) for t in shown if t in tokenizer.added_tokens_decoder]
    assert special == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert '"name": "multiply"' in hostile["prompt"]


def test_trls_environments_and_rewards_work_unchanged(tiny, tmp_path, monkeypatch):
    def counted(environments, **kwargs):
        return [environment.count for environment in environments]

    def calls(completions, **kwargs):
        return [sum("tool_calls" in turn for turn in turns) for turns in completions]

    row = text_row() | {"prompt": [{"role": "user", "content": "Count."}]}
    scripts = [[], [call("increment", step=2)], [call("increment", step=3)] * 9]
    given = {"train_data": [row], "environment_factory": Counter, "rewards": [counted, calls]}
    lines, _ = played(monkeypatch, [*text_run(tiny, tmp_path), "env.max_turns=2"], scripts, **given)
    assert [line["reward_parts"] for line in lines] == [
        {"env": count / 10, "counted": count, "calls": made}
        for count, made in [(0, 0), (2, 1), (6, 2)]
    ]
    assert lines[2]["reward"] == pytest.approx(8.6) and results(lines[2]) == ["3"]
    assert lines[0]["messages"][0] == {"role": "user", "content": "Count. Reach 7."}
    assert "Count. Reach 7.<|im_end|>" in lines[0]["prompt"] and all(lines[0]["sampled"])


FRAGILE = """
import os, pathlib, subprocess, time

class Fragile:
    def reset(self):
        self.text = "none"

    def step(self, text):
        self.text = text
        if text == "hang":
            child = subprocess.Popen(["sleep", "60"])
            pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")
            time.sleep(60)
        if text == "die":
            os._exit(3)
        return "Again.", {"raise": "many"}.get(text, 1), text == "Done."

    def close(self):
        pathlib.Path(__file__).with_name(f"closed {self.text}").touch()
"""


def fragile(tiny, folder):
    (folder / "fragile.py").write_text(FRAGILE)
    own = [f"env.factory={folder}/fragile.py:Fragile", "env.timeout_s=1", "reward.functions=[]"]
    return [*text_run(tiny, folder), *own]


def test_a_crash_or_a_hang_costs_only_its_own_episode(tiny, tmp_path, monkeypatch, capsys):
    scripts = [["hang"], ["die"], ["raise"], ["a", "b"], []]
    lines, found = played(monkeypatch, [*fragile(tiny, tmp_path), "env.concurrency=2"], scripts)
    assert [line["reward"] for line in lines] == [0, 0, 0, 3, 1]
    assert all(line["advantage"] < 0 for line in lines[:3])
    assert (found["env/errors"], found["env/timeouts"], found["reward/failed"]) == (2, 1, 3 / 5)
    said = capsys.readouterr().out
    for cause in ("after 1 s (env.timeout_s)", "exit code 3", "the reward is 'many'"):
        assert cause in said
    closed = {path.name.split()[1] for path in tmp_path.glob("closed *")}
    assert closed == {"hang", "raise", "Done."}
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not is_alive(pid)


def test_a_step_in_which_all_fail_saves_and_stops(tiny, tmp_path, monkeypatch):
    follow(monkeypatch, lambda row, sample, turn: "die" if row else "Done.")
    run = [*fragile(tiny, tmp_path), "trainer.prompts_per_step=1", "data.shuffle=false"]
    with pytest.raises(UserError, match="All 3 episodes failed.*Row 1: step: its process died"):
        rlvlm.train(run)
    assert (tmp_path / "run/checkpoints/step_000001").is_dir()


def test_no_episode_is_played_on_a_prompt_that_nothing_supplied(tiny, tmp_path):
    with pytest.raises(UserError, match="reset: it gave nothing, and the row has no prompt"):
        rlvlm.train(fragile(tiny, tmp_path), train_data=[{"task": "An unknown column."}])


def test_an_episode_waits_for_no_other_ones_tool(tiny, tmp_path, monkeypatch):
    """The first tool returns only once the other episode has taken three turns."""

    def meet(leave: bool) -> str:
        """Meets.

        Args:
            leave: Whether to leave the sign or to wait for it.
        """
        while not (leave or Path(tmp_path, "sign").exists()):
            time.sleep(0.01)
        Path(tmp_path, "sign").touch()
        return "Met."

    scripts = [[call("meet", leave=False)], [call("none"), call("none"), call("meet", leave=True)]]
    lines, found = played(monkeypatch, text_run(tiny, tmp_path), scripts, tools=[meet])
    assert results(lines[0]) == ["Met."] and not found["env/timeouts"]


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_what_reset_gives_is_shared_as_far_as_it_is_the_same(tiny, tmp_path, family):
    rows = [image_row() | {"environment": "Deal "}, {"environment": "post"}]
    run = [*small_run(tiny(family), tmp_path), *ONE_STEP, "trainer.prompts_per_step=2"]
    factories = {"deal": Dealer, "post": Poster}
    folder = rlvlm.train(
        [*run, "data.shuffle=false"], train_data=rows, environment_factory=factories
    )
    dealt, posted = rollouts(folder, 1)[:3], rollouts(folder, 1)[3:]
    assert metrics(folder)[0]["mismatch/mean_abs"] < 1e-5
    assert all("What is this?Card " in line["prompt"] and all(line["sampled"]) for line in dealt)
    assert (
        metrics(folder)[0]["actor/images_computed"] == 4
    )  # Three cards, and the poster is the row's.
    assert len({json.dumps(line["messages"][0]) for line in dealt}) == 3
    assert all("image" in line["prompt"] and all(line["sampled"]) for line in posted)


def test_each_image_goes_through_the_tower_once_in_each_pass(tiny, tmp_path, monkeypatch):
    patches, forward = {}, Tower.forward

    def counted(tower, pixels, *args, **named):
        patches[id(tower)] = patches.get(id(tower), 0) + len(pixels)
        return forward(tower, pixels, *args, **named)

    monkeypatch.setattr(Tower, "forward", counted)
    before_step(monkeypatch, 1, patches.clear)
    scripts = [[], [call("zoom", box=[0, 0, 500, 500])] * 2, [call("zoom", box=[0, 0, 250, 500])]]
    follow(monkeypatch, lambda row, sample, turn: [*scripts[sample], "Done."][turn])
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "trainer.steps=1", "trainer.prompts_per_step=1"]
    run += ["env.tools=[zoom]", "rollout.max_tokens=99", "data.max_prompt_tokens=2000"]
    rlvlm.train(run, train_data=[image_row(size=(64, 64))])
    # In the rollout, the reference and the actor. Two of the crops are the same.
    assert list(patches.values()) == [64 + 16 + 8] * 3


@pytest.mark.extra
def test_validation_eval_check_and_running_ahead_play_episodes(tiny, tmp_path, capsys):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path), "reward.functions=[]"]
    run += [f"data.val={tmp_path}/rows.jsonl", "algorithm.kl_coef=0"]
    assert command("check", *run, f"trainer.output_dir={tmp_path}/check", "trainer.seed=1") == 0
    said = capsys.readouterr().out
    assert "--- model, " in said and "--- observation, " in said and "rewards: env " in said

    ahead = ["trainer.max_staleness=1", "cluster.placement=split", "trainer.val_every=1"]
    folder = rlvlm.train([*run, *ahead, "algorithm.rollout_correction=token"])
    *_, last = metrics(folder)
    assert last["rollout/staleness"] == 1 and last["val/env/turns"] > 1
    assert command("eval", f"run={folder}") == 0
    assert read_jsonl(folder / "eval/completions.jsonl") == read_jsonl(
        folder / "validation/step_000002.jsonl"
    )


def test_forks_draw_apart_and_rewards_see_what_reset_gave(tiny, tmp_path, monkeypatch, capsys):
    def first(prompts, completions, **kwargs):
        assert all(turns[0]["role"] == "assistant" for turns in completions)
        return [float(prompt[0]["content"].split()[0]) for prompt in prompts]

    run = [*text_run(tiny, tmp_path), "data.columns.prompt=''", "env.factory=tests.tools:Doors"]
    lines, _ = played(monkeypatch, run, [[]] * 3, rewards=[first])
    drawn = [line["messages"][0]["content"].split() for line in lines]
    assert len({float(number) for own in drawn for number in own}) == 9
    assert [line["reward"] for line in lines] == [float(own[0]) for own in drawn]
    assert "tools: close, step, wait\n" in capsys.readouterr().out


class HomeScreen(Poster):
    def reset(self, seed):
        return super().reset()


@pytest.mark.parametrize("factory", [Poster, HomeScreen])
def test_an_environment_needs_no_data(tiny, tmp_path, capsys, factory):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "data.train=null", *ONE_STEP]
    run += ["trainer.prompts_per_step=2"]
    folder = rlvlm.train(run, environment_factory=factory, rewards=[])
    assert [line["reward_parts"] for line in rollouts(folder, 1)] == [{"env": 1}] * 6
    assert ("gave every episode the same prompt" in capsys.readouterr().out) == (factory is Poster)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tools": ["crop"]}, "'crop' should be file.py:name, module:name, or zoom"),
        ({"tools": ["no_such.py:f"]}, "env.tools: the file no_such.py does not exist"),
        ({"tools": [multiply, multiply]}, "two tools are called multiply"),
        ({"tools": [lambda x: x]}, "The tool lambda can't be described"),
        ({"environment_factory": lambda: 1 / 0}, r"ZeroDivisionError at .*test_tools.py:\d+"),
        ({"environment_factory": {"a": Poster}}, "environment is None, but env.factory has a"),
        ({"environment_factory": object, "rewards": []}, "nothing would score its episodes"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(tiny, tmp_path, given, cause):
    with pytest.raises(UserError, match=cause):
        rlvlm.train(text_run(tiny, tmp_path), **given)
