"""`rlvlm.Session`, through its public calls."""

import ast
import asyncio
import importlib
import math
import os
import runpy
import signal
import sys
from contextlib import nullcontext

import pytest
import torch

import rlvlm
from rlvlm import UserError
from rlvlm.workers.runtime.survey import Cluster
from rlvlm.workers.training.client import TrainingClient
from rlvlm.workers.training.fsdp import FsdpEngine
from tests.conftest import ROOT
from tests.episodes import wandering
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row, text_row, write_jsonl
from tests.runs import (
    REWARD,
    before_call,
    before_step,
    comparable,
    interrupt,
    metrics,
    recorded_gradients,
    rollouts,
    small_run,
    text_run,
    use_workers,
)
from tests.sessions import assert_two_calls_add_up, interrupt_next_job, tiny_session

pytestmark = pytest.mark.usefixtures("local")
EXAMPLE = ROOT / "examples/own_loop.py"


@pytest.fixture
def text(tiny, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    rewards = f"reward.functions=[{tmp_path}/reward.py:checksum]"
    return [*tiny_session(tiny("llama"), tmp_path), rewards]


@pytest.mark.parametrize("shares_gpus", [False, True])
def test_gradients_add_up_over_calls(tiny, tmp_path, monkeypatch, shares_gpus):
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: shares_gpus)
    found = recorded_gradients(monkeypatch)
    with rlvlm.Session(tiny_session(tiny("qwen3_vl"), tmp_path)) as session:
        assert_two_calls_add_up(session, tiny("qwen3_vl"), found.pop)


def test_the_example_is_short_and_imports_only_public_names():
    nodes = [*ast.walk(ast.parse(source := EXAMPLE.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    assert {*modules} - sys.stdlib_module_names == {"rlvlm"} and len(source.splitlines()) < 60
    used = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {n.attr for n in used if getattr(n.value, "id", "") == "rlvlm"} <= {*rlvlm.__all__}
    assert not [node.attr for node in used if node.attr.startswith("_")]


def test_the_example_resumes_and_follows_the_built_in_loop(tiny, tmp_path, monkeypatch, capsys):
    run = [*small_run(tiny("idefics3"), tmp_path), "trainer.steps=4", "trainer.save_every=2"]
    run += ["trainer.prompts_per_step=2", "data.val=null"]
    run += [f"model.processor.{key}.longest_edge=16" for key in ("size", "max_image_size")]
    run += ["model.processor.image_seq_len=1"]
    built_in = rlvlm.train(["recipe=quickstart", *run, f"trainer.output_dir={tmp_path}/built-in"])
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *run])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, 4, interrupt)
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "Resuming after step 2" in capsys.readouterr().out
    ours, theirs = (comparable(metrics(folder)) for folder in (tmp_path / "run", built_in))
    assert len(ours) == 4 and all(line["grad_norm"] > 0 for line in ours)
    for line, expected in zip(ours, theirs, strict=True):
        assert line == pytest.approx(expected, rel=1e-5, abs=1e-7)
    assert (tmp_path / "run/report.html").exists() and (tmp_path / "run/model").is_dir()


def test_each_mistake_raises_and_changes_nothing(text, tmp_path):
    def with_advantage(value):
        groups[0].episodes[1].advantage = value
        try:
            session.forward_backward(groups)
        finally:
            groups[0].episodes[1].advantage = None

    def late_failure(log_probs, old_log_probs, advantages, mask):
        return log_probs if log_probs.shape == (2, 3) else 1 / 0

    rows, taught = [text_row()] * 2, [{"prompt": "Hi.", "answer": "Hello."}]
    mistakes = {
        "one for each of the episode's": lambda: with_advantage([1.0] * 7),
        r"episodes\[1\].advantage is not finite": lambda: with_advantage(math.nan),
        "advantage is 'high'": lambda: with_advantage("high"),
        "groups is empty": lambda: session.forward_backward([]),
        "must be a list of groups": lambda: session.forward_backward(groups[0]),
        r"groups\[0\] is .*not a group": lambda: session.forward_backward(rows),
        "loss=ppo2": lambda: session.forward_backward(groups, "ppo2"),
        "loss must take": lambda: session.forward_backward(groups, lambda x: x),
        "ZeroDivisionError": lambda: session.forward_backward(groups, late_failure),
        "aggregation=mean": lambda: session.forward_backward(groups, aggregation="mean"),
        "has no gradients": lambda: session.optim_step(),
        "must be a list of dicts": lambda: session.sample(text_row()),
        r"rows\[0\] is 'Hi.'": lambda: session.sample(["Hi."]),
        "prompt": lambda: session.sample([{"other": 1}]),
        r"rows\[1\]: ": lambda: session.sample([text_row(), {"prompt": "x" * 9000}]),
        "n=0": lambda: session.sample(rows, n=0),
        "takes no temp": lambda: session.sample(rows, temp=2),
        "max_tokens=7": lambda: session.sample(rows, max_tokens=7),
        "another temperature": lambda: session.forward_backward(session.sample(rows, top_k=2)),
        "has no teacher": lambda: session.log_probs(groups, "teacher"),
        "role=critic": lambda: session.log_probs(groups, "critic"),
        "1 rows for 2 groups": lambda: session.log_probs(groups, rows=rows[:1]),
        "prompts differ": lambda: session.demonstrate([[*taught, text_row()]]),
        "both samples and": lambda: session.update(groups + session.demonstrate(taught)),
        "data.train is not set": lambda: session.draw(),
        "not a number": lambda: session.log({"note": "text"}),
        "can't be pickled": lambda: session.save(n for n in ()),
    }
    found = []
    for name, its_mistakes in (("clean", {}), ("clumsy", mistakes)):
        overrides = [*text, f"trainer.output_dir={tmp_path / name}"]
        with rlvlm.Session(overrides) as session:
            groups = session.sample(rows)
            for message, mistake in its_mistakes.items():
                with pytest.raises(UserError, match=message):
                    mistake()
            session.forward_backward(groups)
            with pytest.raises(UserError, match="lr=-1"):
                session.optim_step(-1)
            session.log(session.optim_step())
            found.append((session.step, metrics(session.folder)[0]["grad_norm"]))
    assert found[0] == found[1] and found[0][0] == 1 and found[0][1] > 0
    assert (tmp_path / "clumsy/checkpoints/step_000001").exists()
    with pytest.raises(UserError, match="session is closed"):
        session.sample(rows)


def test_it_works_inside_a_running_event_loop_which_it_need_not_block(text):
    async def notebook():
        with rlvlm.Session(text) as session:
            blocking = session.sample([text_row()])
            both = asyncio.gather(*(session.sample_async([text_row()], n) for n in (2, 4)))
            ticks = 0
            while not both.done():
                ticks += 1
                await asyncio.sleep(0)
            groups = [*blocking, *(group for (group,) in await both)]
            session.forward_backward(groups)
            return ticks, [len(group.episodes) for group in groups], session.optim_step()

    ticks, sizes, found = asyncio.run(notebook())
    assert ticks > 5 and sizes == [3, 2, 4] and found["grad_norm"] > 0


def test_episodes_are_as_in_the_rollouts_and_have_log_probs_for_their_sampled_ids(tiny, tmp_path):
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path)]
    with rlvlm.Session(run) as session:
        (group,) = session.sample([image_row()], n=4)
        (log_probs,) = session.log_probs([group])
        for episode, values in zip(group.episodes, log_probs, strict=True):
            episode.advantage = -values
        session.forward_backward([group])
        session.log(session.optim_step() | {"mine": torch.tensor(0.5)})
    assert not all(flag for episode in group.episodes for flag in episode.sampled)
    for episode, values, line in zip(
        group.episodes, log_probs, rollouts(session.folder, 1), strict=True
    ):
        found = episode.ids, episode.sampled, episode.text, episode.reward, episode.reward_parts
        names = "completion_ids", "sampled", "completion", "reward", "reward_parts"
        assert found == tuple(line[name] for name in names) and len(values) == sum(line["sampled"])
        assert line["advantage"] == pytest.approx(-values.mean().item(), abs=1e-5)
    assert metrics(session.folder)[0]["mine"] == 0.5


def test_log_probs_of_each_role_and_after_other_prompts(tiny, tmp_path):
    path, rows, others = tiny("qwen3_vl"), [image_row(), text_row()], [image_row(1), image_row(2)]
    with rlvlm.Session([*tiny_session(path, tmp_path), "algorithm.kl_coef=0.1"]) as session:
        groups = session.sample(rows)
        ids = [[torch.tensor(episode.ids) for episode in group.episodes] for group in groups]

        def gap(prompts, *arguments):
            found = torch.cat(sum(session.log_probs(groups, *arguments), []))
            return (found - Oracle(path).all_log_probs(prompts, ids)).abs().max()

        assert gap(rows) < 1e-5 and gap(others, "actor", others) < 1e-5 < gap(others)
        groups[0].episodes[0].advantage = 1
        session.update(groups, lr=0.01)
        assert gap(rows) > 0.01 and gap(others, "reference", others) < 1e-5


def test_demonstrations_beside_samples_are_no_constant_groups(tiny, tmp_path):
    with rlvlm.Session(tiny_session(tiny("qwen3_vl"), tmp_path)) as session:
        (group,) = session.sample([text_row()])
        for number, episode in enumerate(group.episodes):
            episode.reward = number
        session.forward_backward([group])
        session.forward_backward(taught := session.demonstrate([text_row()]), "likelihood")
        metrics = session.optim_step()
    lengths = [len(episode.ids) for episode in group.episodes]
    assert metrics["groups/constant"] == metrics["reward/unscored"] == 0
    assert metrics["length/mean"] == pytest.approx(sum(lengths) / len(lengths))
    assert metrics["tokens"] == sum(lengths) + len(taught[0].episodes[0].ids)


def test_demonstrations_of_one_prompt_are_a_group(tiny, tmp_path, monkeypatch):
    found, oracle = recorded_gradients(monkeypatch), Oracle(tiny("qwen3_vl"))
    pair = [image_row() | {"answer": answer} for answer in ("A cat.", "No.")]
    with rlvlm.Session(tiny_session(tiny("qwen3_vl"), tmp_path)) as session:
        both, alone = session.demonstrate([pair, text_row()])
        both.episodes[1].advantage = -0.5
        session.forward_backward([both, alone], "likelihood", "sum")
        session.optim_step()
    episodes = [*both.episodes, *alone.episodes]
    assert [episode.text for episode in episodes] == ["A cat.", "No.", "7"]
    cases = zip([*pair, text_row()], episodes, (1, -0.5, 1), strict=True)
    sum(-w * oracle.log_probs(row, torch.tensor(e.ids)).sum() for row, e, w in cases).backward()
    assert relative_error(found[0], gradients(oracle.model)) < 1e-4


def curriculum(session):
    """Its rows depend on its state, so it goes wrong if that is not of the checkpoint's step."""
    level = session.state or 1
    while session.step < 5:
        session.forward_backward(session.sample([{"prompt": "x" * level}] * 2))
        found = session.optim_step()
        level += 1 + int(10 * found["reward/mean"]) % 3
        session.log(found | {"level": level})
        if session.step % 2 == 0:
            session.save(level)


def test_a_loop_with_a_state_outlives_a_lost_actor_and_a_stop(text, local, tmp_path, monkeypatch):
    def train(*overrides):
        with rlvlm.Session([*text, *overrides]) as session:
            session.run(curriculum)
        return comparable(metrics(session.folder))

    def workers(role, count):
        newest[role] = local(role, count)
        return newest[role]

    unbroken, newest = train(f"trainer.output_dir={tmp_path}/unbroken"), {}
    use_workers(workers, monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, 4, interrupt)
        train()
    lose_actor = lambda: setattr(newest["actor"][0], "dead", True)  # noqa: E731
    before_call(monkeypatch, TrainingClient, "optim_step", 2, lose_actor)
    assert train() == unbroken and [line["step"] for line in unbroken] == [1, 2, 3, 4, 5]


def test_a_loss_that_was_edited_and_reloaded_is_the_one_that_runs(text, tmp_path, monkeypatch):
    source = (
        "def loss(log_probs, old_log_probs, advantages, mask):\n    return 0 * log_probs + {}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_loss", raising=False)
    (tmp_path / "my_loss.py").write_text(source.format(1))
    module = importlib.import_module("my_loss")
    with rlvlm.Session([*text, "algorithm.loss=my_loss:loss"]) as session:
        groups = session.sample([text_row()])
        found = [session.forward_backward(groups, module.loss)["loss"]]
        (tmp_path / "my_loss.py").write_text(source.format(20))
        found.append(session.forward_backward(groups, importlib.reload(module).loss)["loss"])
    assert found == pytest.approx([1, 20])
    (tmp_path / "my_loss.py").write_text(source.format(300))
    importlib.reload(module)
    run = [*text, "algorithm.loss=my_loss:loss", "trainer.steps=1"]
    folder = rlvlm.train(run, train_data=[text_row()])
    assert metrics(folder)[0]["loss"] == pytest.approx(300)


def test_groups_may_be_trained_on_again_but_never_uncorrected(tiny, tmp_path):
    with rlvlm.Session([*text_run(tiny, tmp_path), "trainer.steps=3"]) as session:
        groups = session.sample(session.draw())
        while not session.finished:
            session.log(session.update(groups))
    lines = metrics(session.folder)
    assert [line["rollout/staleness"] for line in lines] == [0, 1, 2]
    assert rollouts(session.folder, 1) == rollouts(session.folder, 3)
    assert lines[-1]["mismatch/mean_abs"] > 0.01
    run = [*text_run(tiny, tmp_path / "other"), "algorithm.rollout_correction=none"]
    with rlvlm.Session(run) as session:
        session.update(groups := session.sample(session.draw()))
        with pytest.raises(UserError, match="algorithm.rollout_correction=none is not allowed"):
            session.update(groups)


@pytest.mark.parametrize(
    "edited",
    [lambda row: row | {"prompt": f"Now: {row['prompt']}"}, lambda row: {"prompt": row["prompt"]}],
    ids=["changed", "copied"],
)
def test_a_loop_that_edits_its_rows_and_evaluates_resumes_as_the_unbroken_one(
    tiny, tmp_path, edited
):
    def train(name, stop=None):
        with rlvlm.Session([*run, f"trainer.output_dir={tmp_path / name}"]) as session:
            for rows in session.batches():
                session.log(session.update(session.sample([*map(edited, rows)])))
                session.sample([{"prompt": "Held out."}], temperature=0)
                if session.step == stop:
                    break
        return [rollouts(session.folder, step + 1) for step in range(session.step)]

    write_jsonl(tmp_path / "own.jsonl", [image_row() | {"prompt": f"{n}?"} for n in range(3)])
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "trainer.steps=null", "algorithm.kl_coef=0"]
    run += [f"data.train={tmp_path}/own.jsonl", "trainer.prompts_per_step=1"]
    train("resumed", stop=2)
    assert train("resumed") == (unbroken := train("unbroken")) and len(unbroken) == 3


def test_a_pass_that_went_wrong_leaves_no_gradient_for_the_next_step(text, monkeypatch):
    def failing(engine, *args, backward=FsdpEngine._backward):
        backward(engine, *args)
        raise torch.OutOfMemoryError

    with rlvlm.Session(text) as session:
        session.forward_backward(groups := session.sample([text_row()] * 2))
        expected = session.optim_step(lr=0)["grad_norm"]
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(FsdpEngine, "_backward", failing)
            session.forward_backward(groups)
        session.forward_backward(groups)
        assert session.optim_step(lr=0)["grad_norm"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_loop_can_save_its_state_as_it_is_stopped(tiny, tmp_path, monkeypatch, stop):
    """The signal comes during the step, in a later cell of a notebook."""
    run = [*text_run(tiny, tmp_path), "trainer.save_every=1"]
    with monkeypatch.context() as patch, rlvlm.Session(run) as session:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        before_call(patch, FsdpEngine, "optim_step", 1, lambda: os.kill(os.getpid(), stop))
        assert session.state is None
        found = session.update(session.sample(session.draw()))
        with pytest.raises(KeyboardInterrupt):
            session.log(found)
        session.save("kept")
        with (
            pytest.raises((KeyboardInterrupt, SystemExit))
            if stop == signal.SIGTERM
            else nullcontext()
        ):
            session.close()
    with rlvlm.Session(run) as session:
        assert (session.step, session.state) == (1, "kept")
    folder = rlvlm.train([*run, "trainer.steps=3"])  # A loop with no state saves by itself.
    assert (folder / "checkpoints/step_000003").exists()


def test_one_row_whose_episodes_all_fail_does_not_stop_a_loop(text):
    class Picky:
        def reset(self, prompt):
            self.reward = float(prompt)

        def get_reward(self):
            return 1 / self.reward

    with rlvlm.Session(text, environment_factory=Picky, rewards=[]) as session:
        groups = [session.sample([{"prompt": prompt}], n=1)[0] for prompt in ("2", "0")]
    assert [group.episodes[0].reward for group in groups] == [0.5, 0]


@pytest.mark.parametrize("has_started", [False, True])
def test_an_interrupt_as_sampling_starts_leaves_nothing_running(text, monkeypatch, has_started):
    rows = [{"prompt": "Go on."}]
    with rlvlm.Session(text) as session:
        session.sample(rows)
        interrupted = interrupt_next_job(monkeypatch, has_started)
        with pytest.raises(KeyboardInterrupt):
            session.start_sampling(rows)
        assert interrupted[0].is_done
        assert len(session.sample(rows)[0].episodes) == 3
