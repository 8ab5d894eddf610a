"""A checkpoint is written while training goes on."""

import asyncio
import shutil
import threading
import time

import pytest
import torch

import rlvlm
from rlvlm import checksums
from rlvlm.trainer.run import saving
from rlvlm.trainer.storage import checkpoint_format, folder
from rlvlm.trainer.storage.checkpoint_format import read_state, saved, verify
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.training import checkpoint_files
from rlvlm.workers.training.checkpoint_files import Writer
from rlvlm.workers.training.client import TrainingClient
from tests.resuming import stored
from tests.runs import before_call, before_step, command, comparable, metrics, small_run


@pytest.fixture
def run(tiny, tmp_path, local):
    steps = "trainer.steps=4", "trainer.save_every=2", "trainer.keep_checkpoints=2"
    return [*small_run(tiny("llama"), tmp_path, ""), *steps, "actor.lr=1e-2"]


def test_steps_go_on_during_a_write_which_holds_its_own_step(run, tmp_path, monkeypatch):
    early = rlvlm.train([*run, "trainer.steps=2", f"trainer.output_dir={tmp_path}/early"])
    has_trained_on, seen = threading.Event(), []
    before_call(monkeypatch, Writer, "_take_box", 3, lambda: seen.append(has_trained_on.wait(60)))

    def in_step_4():
        seen.append(saved(tmp_path / "run"))
        has_trained_on.set()

    before_call(monkeypatch, TrainingClient, "update", 4, in_step_4)
    late = rlvlm.train(run)
    assert seen == [[], True]
    states = (stored(path / "checkpoints/step_000002/actor") for path in (late, early))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_kill_at_any_moment_keeps_what_was_reported_as_saved(run, tmp_path, monkeypatch):
    """A copy of the folder, taken before each of a save's actions, is what a kill would leave."""
    reported, left = [0], []

    def with_copy(action):
        def copy_then_act(*args, **named):
            if reported[-1] == 2 and (tmp_path / "run/rollouts/step_000004.jsonl").exists():
                copy = shutil.copytree(tmp_path / "run", tmp_path / f"kill{len(left)}")
                left.append((copy, reported[-1]))
            return action(*args, **named)

        return copy_then_act

    with monkeypatch.context() as patch:
        patch.setattr(saving, "say", lambda text: reported.append(int(text.split()[1][-6:])))
        for owner, name in [
            (checkpoint_files.os, "fsync"),
            (checkpoint_files, "write_index"),
            (checkpoint_format.State, "write"),
            (folder.Path, "rename"),
        ]:
            action = getattr(owner, name)
            patch.setattr(owner, name, with_copy(action))
        before_step(patch, 3, lambda: None)  # It waits for step 2's checkpoint.
        unbroken = rlvlm.train([*run, "trainer.keep_checkpoints=1"])
    assert reported == [0, 2, 4] and len(left) > 8
    for copy, step in left:
        newest = saved(copy)[0]
        verify(newest, state := read_state(newest))
        assert state.step >= step
    assert {saved(copy)[0].name for copy, _ in left} == {"step_000002", "step_000004"}
    copy = next(copy for copy, _ in reversed(left) if saved(copy)[0].name == "step_000002")
    resumed = rlvlm.train([*run, "trainer.keep_checkpoints=1", f"trainer.output_dir={copy}"])
    assert comparable(metrics(resumed)) == comparable(metrics(unbroken))


def test_a_write_that_fails_stops_the_run_and_is_not_reported_as_saved(run, monkeypatch, capsys):
    def fail():
        raise OSError("No space left on device")

    before_call(monkeypatch, Writer, "_take_box", 3, fail)
    assert command("train", *run, "trainer.steps=40") == 1
    said = capsys.readouterr()
    assert "Is the disk full" in said.err and "step_000002 in" not in said.out


def test_a_large_file_is_read_for_its_checksum_only_at_a_resume_and_by_its_rank(run, monkeypatch):
    read, crc, by_ranks = [], checksums._crc, []
    monkeypatch.setattr(checksums, "_crc", lambda path: read.append(path.name) or crc(path))
    before_call(monkeypatch, TrainingClient, "checksums", 1, lambda: by_ranks.append(len(read)))
    rlvlm.train([*run, "trainer.steps=2"])
    rlvlm.train(run)
    assert read.count(name := "__0_0.distcp") == 1 and read.index(name) >= by_ranks[0]


def test_a_checkpoint_whose_files_are_written_outlasts_the_loss_of_the_actor(
    run, tmp_path, monkeypatch
):
    """The actor answers no question about it, as one that is busy with the next step wouldn't."""

    async def no_answer(client):
        await asyncio.Event().wait()

    def lose():
        while not [
            *tmp_path.glob("run/checkpoints/*/actor/__0_0.receipt"),
            *saved(tmp_path / "run"),
        ]:
            time.sleep(0.01)
        raise WorkerLost("actor", "It died.")

    monkeypatch.setattr(TrainingClient, "checkpoint_files", no_answer)
    before_call(monkeypatch, TrainingClient, "update", 3, lose)
    assert command("train", *run, "cluster.max_restarts=0") == 1
    (kept,) = saved(tmp_path / "run")
    verify(kept, state := read_state(kept))
    assert state.step == 2 and {path.name for path in kept.glob("actor/*")} == state.files.keys()


def test_a_checkpoint_whose_every_file_is_cut_short_gives_way_to_the_one_before(run, capsys):
    newest = saved(rlvlm.train(run))[0]
    for name in ("actor/__0_0.distcp", checkpoint_format.LOOP_STATE):
        (newest / name).write_bytes(b"\x80")
    rlvlm.train([*run, "trainer.steps=5"])
    assert "Resuming after step 2" in capsys.readouterr().out
