"""Waits at the start, which may be long: says what for, and gives up on workers that are stuck."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlvlm.console import duration, say
from rlvlm.workers.runtime import activity
from rlvlm.workers.runtime.client import Call, R, gather
from rlvlm.workers.runtime.faults import WorkerLost

REMIND_S = 60.0
PROBE_S = 20.0


class Reminder:
    def __init__(self) -> None:
        self.began = self.last = time.monotonic()

    def waiting_for(self, what: str) -> None:
        """Says so, if a minute has passed."""
        if (now := time.monotonic()) - self.last >= REMIND_S:
            self.last = now
            say(f"Waiting for {what} ({duration(now - self.began)} so far).")


async def gather_starting(calls: Sequence[Call[R]], limit_s: float) -> list[R]:
    """Has no deadline while any of the workers reads, writes or allocates, as a download does."""
    return await gather(calls, min(REMIND_S, limit_s / 2), _Watch(limit_s).look)


class _Watch:
    def __init__(self, limit_s: float) -> None:
        self.limit_s, self.reminder, self.last_progress = limit_s, Reminder(), time.monotonic()
        self.activity: dict[tuple[str, int], activity.Activity] = {}

    async def look(self, pending: Sequence[Call[Any]]) -> None:
        # A worker runs its calls in order, so its first is the one at work.
        current = {(call.client, call.worker): call for call in reversed(pending)}
        calls = [call for call in pending if current[call.client, call.worker] is call]
        before, self.activity = self.activity, await _on_their_nodes(activity.measure, calls)
        moved = (
            activity.advanced(before.get(key, (0, 0)), now) for key, now in self.activity.items()
        )
        # A node that is too busy to be looked at has as long as any call.
        patient = time.monotonic() - self.reminder.began < calls[0].client.timeout_s
        if any(moved) or (patient and len(self.activity) < len(calls)):
            self.last_progress = time.monotonic()
        if time.monotonic() - self.last_progress < self.limit_s:
            self.reminder.waiting_for(_described(calls))
            return
        await _on_their_nodes(activity.dump_stacks, calls)
        log = calls[0].client.log(calls[0].worker)
        raise WorkerLost(
            calls[0].client.name,
            f"Gave up waiting for {_described(calls)}. Nothing was read, written or allocated "
            f"in {self.limit_s:g} s (cluster.start_timeout_s)."
            + (f" Their stacks, and NCCL's logs, are in {log.path.parent}" if log else ""),
            in_setup=True,
        )


def _described(calls: Sequence[Call[Any]]) -> str:
    labels: dict[str, list[str]] = {}
    for call in calls:
        labels.setdefault(call.purpose, []).append(call.client.label(call.worker))
    return "; ".join(
        ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "") + f" to {task}"
        for task, names in labels.items()
    )


async def _on_their_nodes(
    function: Callable[[int], R], calls: Sequence[Call[Any]]
) -> dict[tuple[str, int], R]:
    """By each worker's node and process id. The worker itself is too busy to be asked."""
    pids: dict[str, list[int]] = {}
    for call in calls:
        if process := call.client.process(call.worker):
            pids.setdefault(process.node, []).append(process.pid)
    task = ray.remote(num_cpus=0)(lambda node, ids: {(node, pid): function(pid) for pid in ids})

    async def on(node: str) -> dict[tuple[str, int], R]:
        there = task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False))
        # A lost node fails its workers' calls too.
        with suppress(ray.exceptions.RayError, TimeoutError):
            return await asyncio.wait_for(there.remote(node, pids[node]), PROBE_S)
        return {}

    by_node = await asyncio.gather(*map(on, pids))
    return {key: result for results in by_node for key, result in results.items()}
