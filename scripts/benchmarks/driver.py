"""Times the real driver at a cluster's size, with stand-ins for the engines.

The reward processes and the run's files are real. `alone` keeps the stand-ins in this process, and
`through Ray` puts them in one Ray actor.
"""

import contextlib
import gc
import io
import tempfile
import time
from statistics import median
from typing import Any

import numpy as np
import pytest
import ray

import rlvlm
from rlvlm.trainer.run.steps import Steps
from rlvlm.trainer.storage.folder import read_lines
from rlvlm.workers.runtime.cluster import connected
from scripts.benchmarks import works
from scripts.benchmarks.stand_ins import (
    COMPLETION_TOKENS,
    PROMPT_TOKENS,
    Handle,
    InProcess,
    N,
    StandIn,
)
from tests.runs import use_workers

PROMPTS, RANKS = (64, 128, 256, 512, 1024), 64


def time_driver(steps: int) -> None:
    print(f"\ndriver: {N} × {COMPLETION_TOKENS} tokens a prompt, {RANKS} workers in each role")
    print(f"{'':<12}{'prompts':>8}{'step s':>10}{'ms a prompt':>14}{'rollout and reward s':>23}")
    _show("alone", InProcess(StandIn()), steps)
    with connected():
        _show("through Ray", ray.remote(StandIn).remote(), steps)


def _show(name: str, actor: Any, steps: int) -> None:
    for prompts in PROMPTS:
        step, sampling = _seconds(actor, prompts, steps)
        each = 1e3 * step / prompts
        print(f"{name:<12}{prompts:>8}{step:>10.2f}{each:>14.2f}{sampling:>23.2f}", flush=True)


def _seconds(actor: Any, prompts: int, steps: int) -> tuple[float, float]:
    """The medians of a step, from its start to the next one's, and of its rollout and reward."""
    starts, start = [], Steps._start

    def timed_start(steps: Steps, step: int) -> None:
        if step == 1:
            gc.freeze()  # As the command line does once its imports are done.
        starts.append(time.perf_counter())
        start(steps, step)

    # Nested, so that a reward process gets it whole and doesn't import this module.
    def checksum(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    settings = {
        "model.path": works.SMOLLM,
        "rollout": "transformers",
        "rollout.n": N,
        "rollout.max_tokens": COMPLETION_TOKENS,
        "rollout.workers": RANKS,
        "actor.workers": RANKS,
        "trainer.prompts_per_step": prompts,
        "trainer.steps": steps + 2,
        "trainer.save_every": 0,
        "check.scan_s": 0,
        "reward.processes": 2,
    }
    rows = [{"prompt": "the " * PROMPT_TOKENS, "answer": 0}] * prompts
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        use_workers(lambda role, count: [Handle(actor, i) for i in range(count)], patch)
        patch.setattr(Steps, "_start", timed_start)
        settings["trainer.output_dir"] = scratch
        folder = rlvlm.train(settings, train_data=rows, rewards=[checksum])
        lines = list(read_lines(folder / "metrics.jsonl"))[1:-1]
    sampling = median(line["time/rollout"] + line["time/reward"] for line in lines)
    return median(np.diff(starts[1:])), sampling
