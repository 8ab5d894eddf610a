"""Times the real driver at a cluster's size, with stand-ins that answer at once for the engines.

Calls and their data go through Ray to one process, which plays every worker. The reward process
and the run's files are real.
"""

import contextlib
import io
import tempfile
import time
from collections import defaultdict, deque
from functools import partial
from itertools import pairwise
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import ray
import torch

import rlvlm
from rlvlm.algorithm.objective import SUMS
from rlvlm.episode import Episode, Group, Segment
from rlvlm.trainer.run.run import Run
from rlvlm.workers.runtime.cluster import connected
from scripts.benchmarks import works
from tests.runs import use_workers

PROMPTS, N, RANKS = (64, 128, 256, 512, 1024), 8, 64
PROMPT_TOKENS, COMPLETION_TOKENS = 512, 2000


class StandIn:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.requests: dict[int, deque[int]] = defaultdict(deque)

    def answer(self, worker: int, name: str, *args: Any) -> Any:
        name, args = (args[0], args[1:]) if name == "call" else (name, args)
        return getattr(self, name)(worker, *args) if hasattr(self, name) else True

    def describe(self, worker: int) -> tuple[int, list[str]]:
        return worker, []

    def prepare(self, worker: int, row: Any) -> tuple[Group, None, None]:
        prompt = self._segment(PROMPT_TOKENS, positions=np.arange(PROMPT_TOKENS)[:, None])
        return Group(row.index, prompt, row.prompt, row.columns), None, None

    def advance(self, worker: int, new: Any = (), to_the_end: bool = False) -> dict[int, Any]:
        """One request ends in each call, which is the most work for the driver."""
        (waiting := self.requests[worker]).extend(request.id for request in new)
        return {waiting.popleft(): [self._episode() for _ in range(N)]} if waiting else {}

    def log_probs(self, worker: int, rows: Any, frozen: bool) -> torch.Tensor:
        return torch.zeros(sum(len(row["completion_ids"]) for row in rows))

    def update(self, worker: int, rows: Any, lr: float) -> dict[str, float]:
        totals = dict.fromkeys((*SUMS, "grad_norm", "skipped", "memory"), 0.0)
        return totals | {"tokens": 1.0}

    def next_bucket(self, worker: int) -> tuple[None, bool]:
        return None, False

    def _episode(self) -> Episode:
        values = {"rollout_log_probs": np.zeros(COMPLETION_TOKENS, np.float32)}
        return Episode([self._segment(COMPLETION_TOKENS, sampled=True, values=values)])

    def _segment(self, tokens: int, **fields: Any) -> Segment:
        ids = self.rng.integers(150_000, size=tokens, dtype=np.int32)
        return Segment(ids, "the " * tokens, **fields)


class Handle:
    """One worker's Ray handle."""

    def __init__(self, actor: Any, worker: int) -> None:
        self.actor, self.worker = actor, worker

    def __getattr__(self, name: str) -> Any:
        def bound(method: Any) -> SimpleNamespace:
            return SimpleNamespace(remote=partial(method.remote, self.worker, name))

        method = bound(self.actor.answer)
        method.options = lambda **options: bound(self.actor.answer.options(**options))
        return method


def time_driver(steps: int) -> None:
    print(f"\ndriver: {N} × {COMPLETION_TOKENS} tokens a prompt, {RANKS} workers in each role")
    print(f"{'prompts':>8}{'step s':>10}{'CPU s':>10}{'ms a prompt':>14}")
    with connected():
        actor = ray.remote(StandIn).remote()
        for prompts in PROMPTS:
            wall, busy = _step_seconds(actor, prompts, steps)
            print(
                f"{prompts:>8}{wall:>10.2f}{busy:>10.2f}{1e3 * wall / prompts:>14.2f}", flush=True
            )


def _step_seconds(actor: Any, prompts: int, steps: int) -> tuple[float, float]:
    """The medians of the time and of the driver's CPU time, from one step's start to the next."""
    starts, real_steps = [], Run.steps

    def timed_steps(run: Run) -> Any:
        for step in real_steps(run):
            starts.append((time.perf_counter(), time.process_time()))
            yield step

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
    }
    rows = [{"prompt": "the " * PROMPT_TOKENS, "answer": 0}] * prompts
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        use_workers(lambda role, count: [Handle(actor, i) for i in range(count)], patch)
        patch.setattr(Run, "steps", timed_steps)
        reward = f"{works.__file__}:checksum"
        rlvlm.train(settings | {"trainer.output_dir": folder}, train_data=rows, rewards=[reward])
    wall, busy = zip(*(np.subtract(b, a) for a, b in pairwise(starts[1:])), strict=True)
    return median(wall), median(busy)
