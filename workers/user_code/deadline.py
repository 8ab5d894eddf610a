"""Counts a call's time against its limit, but not the time that it waits for a core."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import psutil

#: A limit is counted off in this many periods, with a look at the process after each.
PERIODS = 8
#: At least this share of a period counts, so that every call ends.
LEAST_SHARE = 0.02
#: Listing all processes is slow, so calls share a list that is up to this old.
LIST_AGE_S = 0.5


class ProcessTree:
    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        self._fresh_until, self._lock = 0.0, asyncio.Lock()

    async def family(self, pid: int) -> list[int]:
        """The process and all its descendants."""
        async with self._lock:
            if time.monotonic() > self._fresh_until or pid not in self._children:
                start = time.monotonic()
                self._children = await asyncio.to_thread(_children_by_parent)
                took = time.monotonic() - start
                self._fresh_until = time.monotonic() + max(LIST_AGE_S, 10 * took)
        family = [pid]
        for member in family:
            family += self._children.get(member, ())
        return family


class Stopwatch:
    """For one call, of a process under the keeper `pid`."""

    def __init__(self, pid: int, tree: ProcessTree) -> None:
        self.pid, self.tree = pid, tree
        self.seconds = 0.0
        self._cpu_s: float | None = None

    async def count(self, period_s: float) -> None:
        """A period counts in full if the family is asleep. Otherwise its CPU time counts."""
        cpu_s, wants_a_core = 0.0, False
        for pid in await self.tree.family(self.pid):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                cpu_s += sum(process.cpu_times()[:4])  # With its children that have ended.
                wants_a_core = wants_a_core or psutil.STATUS_RUNNING in _thread_states(process)
        used_s = 0.0 if self._cpu_s is None else cpu_s - self._cpu_s
        self._cpu_s = cpu_s
        if wants_a_core:
            self.seconds += min(max(used_s, LEAST_SHARE * period_s), period_s)
        else:
            self.seconds += period_s


def _thread_states(process: psutil.Process) -> Iterator[str]:
    yield process.status()
    if psutil.LINUX and process.num_threads() > 1:
        for thread in process.threads():
            yield psutil.Process(thread.id).status()


def _children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    return dict(children)
