"""Times how long the loop waits for a checkpoint, and how long that takes to reach the disk."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import rlvlm
from rlvlm.trainer.run import saving
from rlvlm.trainer.run.checkpoints import Checkpoints
from rlvlm.trainer.storage.folder import read_lines
from scripts.benchmarks.runs import Runner
from scripts.benchmarks.works import WORKS


def time_checkpoint(runner: Runner) -> None:
    """Every second step is saved, so the steps between show what a write costs its step."""
    began, stalls, writes, save = dict[int, float](), [], [], Checkpoints.save

    def timed(checkpoints: Checkpoints, progress: Any, *given: Any) -> None:
        start = began.setdefault(progress.step, time.perf_counter())
        save(checkpoints, progress, *given)
        stalls.append(time.perf_counter() - start)

    def saved(text: str) -> None:
        writes.append(time.perf_counter() - began[max(began)])

    with (
        TemporaryDirectory() as scratch,
        mock.patch.object(Checkpoints, "save", timed),
        mock.patch.object(saving, "say", saved),
    ):
        work, folder = WORKS["image"], Path(scratch, "run")
        saves = f"trainer.steps={2 * runner.steps + 2}", "trainer.save_every=2"
        rlvlm.train(runner.settings(work, work.write_rows(Path(scratch)), folder, *saves))
        steps = [line["time/step"] for line in read_lines(folder / "metrics.jsonl")][2:]
        size = sum(file.stat().st_size for file in max(folder.glob("checkpoints/*")).rglob("*"))
    stall, write = median(stalls[:-1]), median(writes[:-1])  # The run waits for its last.
    print(f"\ncheckpoint: {size / 1e9:.1f} GB. The loop waited {_listed(stalls[:-1])} s")
    print(f"for writes of {_listed(writes[:-1])} s: {stall / write:.1%} of their time.")
    print(
        f"Steps beside a write took {_listed(steps[::2])} s, and others {_listed(steps[1::2])} s."
    )


def _listed(seconds: Sequence[float]) -> str:
    return ", ".join(f"{each:.2f}" for each in seconds)
