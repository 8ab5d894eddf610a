"""Measures what long episodes with screenshots cost the driver, with stand-ins for the engines.

The environments, their processes, Ray and the run's files are real.
"""

import contextlib
import copy
import gc
import io
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pytest
import ray

import rlvlm
from rlvlm.env.stored_images import images_in
from rlvlm.episode import Episode, Segment
from rlvlm.workers.data.engine import DataEngine
from rlvlm.workers.rollout.replica import NewRequests
from rlvlm.workers.runtime.cluster import connected
from scripts.benchmarks import environments
from scripts.benchmarks.stand_ins import Handle, N, StandIn
from tests import tiny
from tests.runs import use_workers

TURNS, TURN_TOKENS, RANKS = 30, 64, 8
#: The episodes, and the most tokens that the processor may make of a screenshot.
SIZES = ((64, 512), (256, 512), (1024, 512), (64, 2048))


class EpisodeStandIn(StandIn):
    """As a data worker, it encodes one of each thing for real, and then gives that again."""

    def __init__(self) -> None:
        super().__init__()
        values = {"rollout_log_probs": np.zeros(TURN_TOKENS, np.float32)}
        turn = Segment(np.full(TURN_TOKENS, 9, "i"), "the " * TURN_TOKENS, True, values, 0)
        self.episodes = [Episode([turn])]
        self._encoded: dict[str, Any] = {}

    def start(self, worker: int, engine: str, *args: Any) -> None:
        if engine.endswith("DataEngine"):
            self._data = DataEngine(*args)

    def prepare(self, worker: int, row: Any) -> tuple[Any, ...]:
        return replace(self._once("prepare", row), row=row.index), None

    def encode_many(self, worker: int, calls: list[tuple[str, tuple]]) -> tuple[Any, ...]:
        results = [copy.deepcopy(self._once(method, *args)) for method, args in calls]
        for method, args in calls:
            if method == "observation" and not args[-1]:  # That is `keeps_files`.
                self.delete(worker, images_in(args[1][0].observation))
        return results, *(None for _ in calls)

    def delete(self, worker: int, images: Any) -> None:
        self._data.delete(images)

    def advance(self, worker: int, new: NewRequests) -> dict[int, Any]:
        """Each turn ends in the call that brings it."""
        return {fields["id"]: self.episodes for fields, _ in new.requests}

    def _once(self, method: str, *args: Any) -> Any:
        if method not in self._encoded:
            self._encoded[method] = getattr(self._data, method)(*args)[0]
        return self._encoded[method]


def measure_episodes() -> None:
    print(f"\nepisodes: {TURNS} turns, each with a 1920 × 1080 screenshot")
    columns = (
        "episodes",
        "tokens each",
        "step s",
        "driver CPU s",
        "ms a turn",
        "GB before",
        "GB peak",
    )
    print("".join(f"{name:>14}" for name in columns))
    for episodes, image_tokens in SIZES:
        # A process for each, so that its peak of memory is that run's alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tokens, *figures = process.submit(_one_step, episodes, image_tokens).result()
        print(f"{episodes:>14}{tokens:>14.0f}{''.join(f'{f:>14.2f}' for f in figures)}", flush=True)


def _one_step(episodes: int, image_tokens: int) -> tuple[float, ...]:
    with (
        connected(),
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        actor = ray.remote(EpisodeStandIn).remote()
        use_workers(lambda role, count: [Handle(actor, i) for i in range(count)], patch)
        with rlvlm.Session(_overrides(Path(scratch), image_tokens)) as session:
            gc.freeze()  # As the command line does once its imports are done.
            before = psutil.Process().memory_info().rss
            start, cpu_start = time.perf_counter(), time.process_time()
            groups = session.sample([{"prompt": "Click the button."}] * (episodes // N))
            session.log(metrics := session.update(groups))
            seconds, cpu_s = time.perf_counter() - start, time.process_time() - cpu_start
    assert metrics["env/turns"] == TURNS and not metrics["length/truncated"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    turn_ms = 1e3 * cpu_s / episodes / TURNS
    return (
        metrics["length/mean"] + metrics["length/observed"],
        seconds,
        cpu_s,
        turn_ms,
        before / 1e9,
        peak / 1e9,
    )


def _overrides(scratch: Path, image_tokens: int) -> list[str]:
    settings = stand_in_run(scratch, image_tokens) | {
        "env.factory": f"{environments.__file__}:Screens",
        "env.concurrency": 256,  # Each process holds a few screenshots.
        "env.max_turns": TURNS,
    }
    return [f"{key}={value}" for key, value in settings.items()]


def stand_in_run(scratch: Path, image_tokens: int) -> dict[str, Any]:
    with contextlib.redirect_stderr(io.StringIO()):
        model = Path(tiny.build("qwen3_vl", scratch / "model"))
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2**17
    (model / "config.json").write_text(json.dumps(config))
    return {
        "model.path": model,
        "model.processor.patch_size": 16,  # Qwen3-VL's own. A token is 2 × 2 of them.
        "model.processor.size": f"{{shortest_edge:4096,longest_edge:{image_tokens * 32**2}}}",
        "data.max_prompt_tokens": 4096,
        "env.max_images": TURNS,
        "env.max_tokens": 100_000,
        "reward.functions": "[]",
        "algorithm.kl_coef": 0,
        "rollout": "transformers",
        "rollout.n": N,
        "rollout.max_tokens": TURN_TOKENS,
        "rollout.workers": RANKS,
        "actor.workers": RANKS,
        "trainer.save_every": 0,
        "trainer.output_dir": scratch / "run",
    }
