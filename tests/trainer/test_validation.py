"""Validation is one stream: the engines stay full, the media bounded, and the results the same."""

import os
import random
import signal
import time
from functools import wraps
from itertools import takewhile

import pytest

import rlvlm
from rlvlm.trainer.playing.player import STREAM_DEPTH, Player
from rlvlm.trainer.run import validation
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.workers.data.engine import DataEngine
from rlvlm.workers.rollout import engine, replica
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.placement import Cluster
from tests.conftest import extra
from tests.rows import text_row, write_jsonl
from tests.runs import batch_by_batch, before_call, command, text_run

pytestmark = pytest.mark.usefixtures("local")
ROWS, WINDOW, BATCH = 72, 16, 4
ONE_AT_A_TIME = "rollout.engine_kwargs.max_num_seqs=1"


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "SMALLEST_BATCH", BATCH)
    monkeypatch.setattr(replica, "CPU_SEQUENCES", WINDOW)
    monkeypatch.setattr(engine, "STEPS_PER_CALL", 2)
    overrides = text_run(tiny, tmp_path)
    rows = [text_row() | {"prompt": "x" * (1 + index % 7)} for index in range(ROWS)]
    overrides += [f"data.val={write_jsonl(tmp_path / 'val.jsonl', rows)}"]
    return [*overrides, "rollout.val.temperature=1", "rollout.val.max_tokens=2"]


@pytest.fixture
def evaluate(run, tmp_path, monkeypatch):
    """Gives the completions' file, and for each engine the rows that were open at each step."""
    submit, step, rows, steps = TransformersEngine.submit, TransformersEngine.step, {}, {}

    def noting(engine, request):
        rows[request.id] = request.row
        submit(engine, request)

    def watched(engine):
        """Row 0 is the slowest of all: it goes on only when nothing else can."""
        steps.setdefault(engine, []).append([rows[key] for key in engine.running])
        engine.running = dict(sorted(engine.running.items(), key=lambda item: not rows[item[0]]))
        return step(engine)

    def evaluated(*overrides):
        steps.clear()
        folder = tmp_path / f"after_{len(rows)}"
        assert command("eval", *run, *overrides, f"trainer.output_dir={folder}") == 0
        return (folder / "eval/completions.jsonl").read_text(), sorted(steps.values())

    monkeypatch.setattr(TransformersEngine, "submit", noting)
    monkeypatch.setattr(TransformersEngine, "step", watched)
    return evaluated


@pytest.mark.parametrize("replicas", [extra(1), 2])
def test_engines_stay_full_past_a_slow_row_and_hold_few_media(evaluate, monkeypatch, replicas):
    take, taken, held = PromptStream.take, [], []

    async def watched(prompts):
        taken.extend(rows := await take(prompts))
        held.append(sum(row.group.prompt.media is not None for row in taken))
        return rows

    monkeypatch.setattr(PromptStream, "take", watched)
    _, engines = evaluate(f"rollout.workers={replicas}", ONE_AT_A_TIME)
    assert len(engines) == replicas
    assert WINDOW * replicas <= max(held) <= STREAM_DEPTH * WINDOW * replicas + BATCH
    for steps in engines:
        # From the end of the first call until the last rows join.
        busy = list(map(len, takewhile(lambda rows: max(rows) < ROWS - replicas, steps[2:])))
        assert len(busy) > 20 and min(busy) >= WINDOW - replica.CALLS_IN_FLIGHT - 1
    assert any(0 in rows and ROWS - 2 in rows for steps in engines for rows in steps)


@pytest.mark.extra
def test_an_evaluation_needs_no_ranks_to_split_its_sequences(evaluate):
    assert evaluate("actor.context_parallel=3") == evaluate()


def test_long_prompts_leave_room_for_fewer(evaluate, monkeypatch):
    monkeypatch.setattr(replica, "PROMPT_TOKENS", 1)
    assert max(map(len, evaluate()[1][0])) <= 4


def test_the_results_are_those_of_one_batch_at_a_time_even_if_a_worker_is_lost(
    evaluate, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Player, "play_stream", batch_by_batch)
        expected, _ = evaluate()
    load, rollouts = RolloutClient.load, []
    monkeypatch.setattr(RolloutClient, "load", lambda c: rollouts.append(c) or load(c))
    lose_one = lambda: setattr(rollouts[0].workers[1], "dead", True)  # noqa: E731
    before_call(monkeypatch, TransformersEngine, "advance", 5, lose_one)
    lines, engines = evaluate("rollout.workers=2")
    assert lines == expected and len(lines.splitlines()) == ROWS and len(engines) == 4


def test_timing_changes_no_engines_batches(evaluate, monkeypatch):
    """A GPU's rounding depends on what runs side by side."""
    expected, delays = evaluate("rollout.workers=2"), random.Random(0)

    def delayed(method):
        return lambda *args: time.sleep(delays.choice([0, 0, 0.02])) or method(*args)

    monkeypatch.setattr(TransformersEngine, "advance", delayed(TransformersEngine.advance))
    monkeypatch.setattr(
        DataEngine, "prepare", wraps(DataEngine.prepare)(delayed(DataEngine.prepare))
    )
    assert evaluate("rollout.workers=2") == expected


@pytest.mark.extra
def test_sampling_goes_on_while_a_batch_waits_for_its_rewards(run, tmp_path, monkeypatch):
    def waiting(completions: list[str], **columns):
        while not (tmp_path / "last batch").exists():
            time.sleep(0.01)
        return [1] * len(completions)

    before_call(monkeypatch, PromptStream, "take", ROWS // BATCH, (tmp_path / "last batch").touch)
    folder = rlvlm.train([*run, "trainer.steps=1", "reward.timeout_s=10"], rewards=[waiting])
    assert (folder / "validation/step_000000.jsonl").read_text().count('"reward": 1') == ROWS


@pytest.mark.extra
def test_a_stop_aborts_the_stream_so_that_the_actor_can_have_the_gpu(run, tmp_path, monkeypatch):
    left, hold = [], TransformersEngine.hold
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    monkeypatch.setattr(
        TransformersEngine, "hold", lambda e, parts: (left.append(len(e.running)), hold(e, parts))
    )
    stop = lambda: os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    before_call(monkeypatch, TransformersEngine, "submit", ROWS + 40, stop)
    run = [*run, ONE_AT_A_TIME, "trainer.val_every=1", "trainer.save_every=0"]
    assert command("train", *run) == 143
    assert (tmp_path / "run/checkpoints/step_000001").exists() and left and not any(left)


@pytest.mark.extra
def test_an_engine_that_ends_no_request_counts_as_hung(run, monkeypatch, capsys):
    monkeypatch.setattr(TransformersEngine, "step", lambda engine: {})
    assert command("eval", *run, "cluster.timeout_s=0.1", "cluster.max_restarts=0") == 1
    assert "rollout ended no request in 0.1 s (cluster.timeout_s)" in capsys.readouterr().err
