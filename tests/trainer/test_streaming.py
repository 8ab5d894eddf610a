"""Groups are scored as they end, and the order in which they end shows nowhere."""

import os
import signal
import time
import weakref

import pytest

import rlvlm
from rlvlm.trainer.playing.player import Player
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.placement import Cluster
from tests.rows import text_row
from tests.runs import before_call, before_step, command, comparable, metrics, rollouts, text_run

pytestmark = pytest.mark.usefixtures("local")


@pytest.fixture
def run(tiny, tmp_path):
    """One request at a time, so that groups end apart, in the order of `engine.running`."""
    return [*text_run(tiny, tmp_path), "data.shuffle=false", "rollout.engine_kwargs.max_num_seqs=1"]


def test_a_group_is_scored_while_another_is_still_being_sampled(run, tmp_path, monkeypatch):
    def noting(completions: list[str], answer, **columns):
        (tmp_path / f"scored {answer[0]}").touch()
        return [0, 1, 2]

    step, seen = TransformersEngine.step, []

    def waiting(engine):
        """The last request can't go on until the first group has its rewards."""
        deadline = time.monotonic() + 60
        while len(engine.running) == 1 and not seen and time.monotonic() < deadline:
            seen.extend(path.name for path in tmp_path.glob("scored *"))
            time.sleep(0.01)
        return step(engine)

    monkeypatch.setattr(TransformersEngine, "step", waiting)
    rows = [text_row() | {"answer": index} for index in range(3)]
    rlvlm.train([*run, "trainer.steps=1"], train_data=rows, rewards=[noting])
    assert "scored 0" in seen and "scored 2" not in seen


@pytest.mark.parametrize("own", [[], ["algorithm=dapo", "algorithm.dynamic_sampling_rounds=2"]])
def test_the_order_in_which_groups_end_changes_nothing(run, tmp_path, monkeypatch, own):
    def uneven(completions: list[str], completion_ids, scale, **columns):
        """Only some rows have the column `scale`, and only they have the part `extra`."""
        scores = [sum(ids) % 7 / 7 * (scale[0] or 0) for ids in completion_ids]
        return [{"score": score} | ({"extra": 1} if scale[0] else {}) for score in scores]

    rows = [text_row() | {"prompt": "x" * length} for length in (1, 2, 3, 4)]
    rows = [row | {"scale": index / 3} if index else row for index, row in enumerate(rows)]
    step, found, orders = TransformersEngine.step, [], []
    for choose in (min, max, lambda ids: sorted(ids)[len(ids) // 2]):

        def chosen_first(engine, choose=choose):
            first = choose(engine.running)
            engine.running = {first: engine.running[first]} | engine.running
            orders[-1].extend(finished := step(engine))
            return finished

        orders.append([])
        monkeypatch.setattr(TransformersEngine, "step", chosen_first)
        overrides = [*run, *own, f"trainer.output_dir={tmp_path}/{len(found)}"]
        folder = rlvlm.train(overrides, train_data=rows, val_data=rows, rewards=[uneven])
        validation = (folder / "validation/step_000002.jsonl").read_text()
        found.append((comparable(metrics(folder)), rollouts(folder, 2), validation))
    assert len({tuple(key - min(order) for key in order) for order in orders}) == 3
    assert found[0] == found[1] == found[2]


def test_sigterm_aborts_the_rollout_so_that_the_actor_can_have_the_gpu_and_save(
    run, tmp_path, monkeypatch
):
    left, hold = [], TransformersEngine.hold

    def watched(engine, parts):
        left.append(len(engine.running))
        hold(engine, parts)

    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    monkeypatch.setattr(TransformersEngine, "hold", watched)
    stop = lambda: before_call(monkeypatch, TransformersEngine, "step", 2, terminate)  # noqa: E731
    before_step(monkeypatch, 2, stop)
    assert command("train", *run, "trainer.save_every=0") == 143
    assert (tmp_path / "run/checkpoints/step_000001").exists() and not any(left)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def test_an_engine_that_answers_but_ends_no_request_counts_as_hung(run, monkeypatch, capsys):
    monkeypatch.setattr(TransformersEngine, "step", lambda engine: {})
    assert command("train", *run, "cluster.timeout_s=0.1", "cluster.max_restarts=0") == 1
    assert "rollout ended no request in 0.1 s (cluster.timeout_s)" in capsys.readouterr().err


def test_no_media_outlives_the_groups_that_can_still_be_trained(run, monkeypatch):
    """Prompts hold the references that keep their media in Ray's object store."""
    play_batch, taken, alive = Player.play_batch, [], []

    def watched(player, groups, *args):
        alive.append(sum(prompt() is not None for prompt in taken))
        taken.extend(weakref.ref(group.prompt) for group in groups)
        return play_batch(player, groups, *args)

    monkeypatch.setattr(Player, "play_batch", watched)
    flat = lambda completions: [0] * len(completions)  # noqa: E731
    rlvlm.train([*run, "algorithm.dynamic_sampling_rounds=3"], rewards=[flat])
    assert alive == [0, 3, 3, 3] * 2
