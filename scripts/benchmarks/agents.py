"""Measures what the endpoint costs when many agents call it at once, with stand-in engines.

The agents, their processes, the endpoint, Ray and the training loop are real.
"""

import asyncio
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import pytest
import ray

import rlvlm
from rlvlm.trainer.playing.player import Player
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.runtime.cluster import connected
from scripts.benchmarks import screen_agent
from scripts.benchmarks.episodes import EpisodeStandIn, stand_in_run
from scripts.benchmarks.screen_agent import CALLS, SIZE, WINDOW, screenshot
from scripts.benchmarks.stand_ins import Handle, N
from tests.runs import metrics, use_workers

AGENTS = 512
#: Each row's name, whether each call brings a new screenshot, and `trainer.max_staleness`.
ROWS = (("seen", False, 0), ("seen, staleness 2", False, 2), ("one new", True, 0))


class Meter:
    """Holds the first calls until all agents wait at once, and counts CPU time from then on."""

    def __init__(self, patch: pytest.MonkeyPatch) -> None:
        self.calls, self._all_wait = 0, asyncio.Event()
        #: The endpoint's seconds and the driver's.
        self.start = self.end = (0.0, 0.0)
        sample, play = RolloutClient.sample, Player.sample

        async def counted(rollout: RolloutClient, request: Any) -> Any:
            self.calls += bool(request.episode)
            if request.episode and self.calls == AGENTS:
                (port,) = (c for c in psutil.net_connections() if self._is_endpoints(c))
                self._endpoint = psutil.Process(port.pid)
                self.start = self._now()
                self._all_wait.set()
            await self._all_wait.wait()
            return await sample(rollout, request)

        async def timed(player: Player, *args: Any) -> None:
            assert player.inputs.env
            self._host: Any = player.inputs.env.local_host
            await play(player, *args)
            self.end = self._now()

        patch.setattr(RolloutClient, "sample", counted)
        patch.setattr(Player, "sample", timed)

    def _is_endpoints(self, connection: Any) -> bool:
        is_there = f":{connection.laddr.port}/" in self._host.base_url
        return is_there and connection.status == psutil.CONN_LISTEN

    def _now(self) -> tuple[float, float]:
        return sum(self._endpoint.cpu_times()[:2]), time.process_time()


def measure_agents() -> None:
    urls = [screenshot(seed) for seed in range(WINDOW + CALLS)]
    body = f"{sum(map(len, urls[:WINDOW])) / 1e6:.1f} MB"
    print(f"\nagents: {CALLS} calls each, with {WINDOW} screenshots of {SIZE} ({body})")
    columns = ("at once", "calls", "lost", "endpoint ms", "driver ms")
    print(f"{'images':<20}{''.join(f'{name:>14}' for name in columns)}")
    with connected(), tempfile.TemporaryDirectory() as scratch:
        (screens := Path(scratch, "screens")).mkdir()
        for number, url in enumerate(urls):
            (screens / str(number)).write_text(url)
        for number, (name, *row) in enumerate(ROWS):
            calls, lost, *milliseconds = _run(Path(scratch, str(number)), screens, *row)
            figures = "".join(f"{value:>14.2f}" for value in milliseconds)
            print(f"{name:<20}{AGENTS:>14}{calls:>14}{lost:>14}{figures}", flush=True)


def _run(folder: Path, screens: Path, new_screens: bool, staleness: int) -> tuple[float, ...]:
    """The calls that were sampled, those that were lost, and each process's CPU ms for one."""
    steps = 1 + staleness
    prompts = -(-AGENTS // N // steps)
    overrides = stand_in_run(folder, 512) | {
        "env.agent": f"{screen_agent.__file__}:agent",
        "env.kwargs": f"{{screens:{screens},new_screens:{new_screens}}}",
        "env.concurrency": AGENTS,
        "env.max_turns": CALLS,
        "trainer.steps": steps,
        "trainer.prompts_per_step": prompts,
        "trainer.max_staleness": staleness,
        "cluster.placement": "split",
    }
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        actor, meter = ray.remote(EpisodeStandIn).remote(), Meter(patch)
        use_workers(lambda role, count: [Handle(actor, i) for i in range(count)], patch)
        lines = metrics(rlvlm.train([f"{key}={value}" for key, value in overrides.items()]))
    wanted = steps * prompts * N * CALLS
    received = round(sum(line["reward/mean"] for line in lines) * prompts * N)
    assert all(line["env/turns"] == line["reward/mean"] for line in lines)
    spans = zip(meter.start, meter.end, strict=True)
    milliseconds = (1e3 * (end - start) / (meter.calls - AGENTS) for start, end in spans)
    return meter.calls, wanted - received, *milliseconds
