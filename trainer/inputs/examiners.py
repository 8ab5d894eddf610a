"""Examines rows in the driver, and in more processes once the work left is worth their start."""

import asyncio
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.compat.ray import get_num_cpus
from rlvlm.console import warn
from rlvlm.data.readers.chunks import Chunk
from rlvlm.data.readers.sources import Rows
from rlvlm.settings import Settings
from rlvlm.trainer.inputs import scan_calls
from rlvlm.trainer.inputs.findings import Finding, examine
from rlvlm.workers.runtime.event_loop import Job, together, wait
from rlvlm.workers.runtime.hardware import usable_cores
from rlvlm.workers.user_code.pool import ProcessPool
from rlvlm.workers.user_code.surroundings import Surroundings

MOST_PROCESSES = 16
#: The driver works alone for this long, to see how much work is left.
TRIAL_S = 2.0
#: The work that pays for one process, which has to import torch and load the processor.
WORTH_S = 15.0
_TASK_S, _TASKS_EACH = 0.2, 4

#: A row's index, its pickled entry, and until when it is to be tokenised.
Wanted = tuple[int, bytes, float]


@dataclass
class Work:
    """On one chunk."""

    chunk: Chunk
    found: dict[int, Finding] = field(default_factory=dict)
    tasks: dict[Job, list[Wanted]] = field(default_factory=dict)

    def is_done(self) -> bool:
        return all(task.is_done for task in self.tasks)


class Examiners:
    def __init__(
        self,
        rows: Rows,
        settings: Settings,
        encoder: PromptEncoder,
        advance: Callable[[int], None],
        **options: Any,
    ) -> None:
        """`options` go to `examine`."""
        self.processes = 0
        self._rows, self._advance, self._stated = rows, advance, settings.data.workers
        self._given = settings, encoder.catalogue, options
        self._examine: Callable[..., Finding] = partial(examine, encoder=encoder, **options)
        self._pool: ProcessPool | None = None
        self._loading: Job[None]
        self._open: list[Job] = []
        self._first: int | None = None
        self._spent = self._slowest = 0.0
        self._row_s = _TASK_S

    def begin(self, chunk: Chunk, wanted: list[Wanted]) -> Work:
        """The driver takes a row whenever the others are busy, or still starting."""
        work, taken = Work(chunk), 0
        while taken < len(wanted):
            if self._pool and self._has_room():
                some = wanted[taken : taken + 1 + int(_TASK_S / self._row_s)]
                self._open.append(Job(self._elsewhere(self._pool, chunk, some)))
                self._open[-1].start()
                work.tasks[self._open[-1]] = some
                taken += len(some)
            else:
                self._here(work, *wanted[taken])
                taken += 1
        return work

    def finish(self, work: Work) -> dict[int, Finding]:
        for task, some in work.tasks.items():
            try:
                found, self._row_s = task.result()
            except Exception:  # Either it happens here too, or the row needs this process.
                for row in some:
                    self._here(work, *row)
            else:
                work.found.update(zip((row[0] for row in some), found, strict=True))
                self._advance(len(some))
        return work.found

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            for job in (self._loading, *self._open):
                job.cancel()
            wait(pool.close())

    def _has_room(self) -> bool:
        if not self._loading.is_done:
            return False
        try:
            self._loading.result()
        except Exception as error:
            warn(f"One process checks the rows, since no other could start: {error!r}")
            self.close()
            return False
        self._open = [task for task in self._open if not task.is_done]
        return len(self._open) < _TASKS_EACH * self.processes

    async def _elsewhere(
        self, pool: ProcessPool, chunk: Chunk, rows: list[Wanted]
    ) -> tuple[list, float]:
        async with self._free:
            return await pool.call(scan_calls.examine_all, (chunk.reader, rows))

    def _here(self, work: Work, index: int, pickled: bytes, deadline: float) -> None:
        began = time.monotonic()
        if pickled:
            read = partial(work.chunk.reader.row, index, pickled)
            work.found[index] = self._examine(read, deadline=deadline)
        else:  # Nothing shows whether this row is the same the next time.
            found = self._examine(lambda: self._rows[index], deadline=deadline)
            work.found[index] = found._replace(stamp=None)
        self._advance(1)
        if not self.processes:
            self._weigh(index, time.monotonic() - began)

    def _weigh(self, index: int, seconds: float) -> None:
        self._first = index if self._first is None else self._first
        self._spent, self._slowest = self._spent + seconds, max(self._slowest, seconds)
        usual = self._spent - self._slowest  # One row pays for imports.
        if usual >= TRIAL_S:
            left_s = usual / (index + 1 - self._first) * (len(self._rows) - index - 1)
            if left_s >= WORTH_S:
                self._start(min(self._most(), int(left_s / WORTH_S)))

    def _most(self) -> int:
        if self._stated is None:
            quota = get_num_cpus(override_docker_cpu_warning=True)  # A container's, if it has one.
            self._stated = min(max(min(usable_cores(), quota) - 1, 0), MOST_PROCESSES)
        return self._stated

    def _start(self, processes: int) -> None:
        if not processes:
            return
        load = partial(scan_calls.load, pickle.dumps(self._given))
        pool = ProcessPool("the scan's helpers", Surroundings({}), load, processes)
        self.processes, self._free = processes, asyncio.Semaphore(processes)

        async def start_all() -> None:
            for process in await together(pool.take() for _ in range(processes)):
                pool.give_back(process)

        self._loading = Job(start_all())
        self._pool = pool  # After `_loading`, which `close` reads if there is a pool.
        self._loading.start()
