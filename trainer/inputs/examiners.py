"""Examines rows in the driver, and in more processes once the work left is worth their start."""

import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from loky import cpu_count
from loky.backend.context import LokyContext
from pebble import ProcessPool

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.console import warn
from rlvlm.data.readers.chunks import Chunk
from rlvlm.data.readers.sources import Rows
from rlvlm.settings import Settings
from rlvlm.trainer.inputs import scan_process
from rlvlm.trainer.inputs.findings import Finding, examine
from rlvlm.workers.hosting.outside import FreshProcess

MOST_PROCESSES = 16
#: The driver works alone for this long, to see how much work is left.
TRIAL_S = 2.0
#: The work that pays for one process, which has to import torch and load the processor.
WORTH_S = 15.0
_TASK_S, _TASKS_EACH = 0.2, 4

#: A row's index, its pickled entry, and until when it is to be tokenised.
Wanted = tuple[int, bytes, float]


class _Context(LokyContext):
    Process = FreshProcess


@dataclass
class Work:
    """On one chunk."""

    chunk: Chunk
    found: dict[int, Finding] = field(default_factory=dict)
    tasks: dict[Future, list[Wanted]] = field(default_factory=dict)

    def is_done(self) -> bool:
        return all(task.done() for task in self.tasks)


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
        self._loaded: Future = Future()
        self._open: list[Future] = []
        self._first: int | None = None
        self._spent = self._slowest = 0.0
        self._row_s = _TASK_S

    def begin(self, chunk: Chunk, wanted: list[Wanted]) -> Work:
        """The driver takes a row whenever the others are busy, or still starting."""
        work, taken = Work(chunk), 0
        while taken < len(wanted):
            if self._pool and self._has_room():
                some = wanted[taken : taken + 1 + int(_TASK_S / self._row_s)]
                task = pickle.dumps((chunk.reader, some))
                self._open.append(self._pool.schedule(scan_process.examine_all, [task]))
                work.tasks[self._open[-1]] = some
                taken += len(some)
            else:
                self._here(work, *wanted[taken])
                taken += 1
        return work

    def finish(self, work: Work) -> dict[int, Finding]:
        for task, some in work.tasks.items():
            if task.exception():  # Either it happens here too, or the row needs this process.
                for row in some:
                    self._here(work, *row)
            else:
                found, self._row_s = task.result()
                work.found.update(zip((row[0] for row in some), found, strict=True))
                self._advance(len(some))
        return work.found

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.stop()
            pool.join()

    def _has_room(self) -> bool:
        if not self._loaded.done():
            return False
        if error := self._loaded.exception():
            warn(f"One process checks the rows, since no other could start: {error!r}")
            self.close()
        self._open = [task for task in self._open if not task.done()]
        is_up = bool(self._pool and self._pool.active)
        return is_up and len(self._open) < _TASKS_EACH * self.processes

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
            self._stated = min(cpu_count() - 1, MOST_PROCESSES)
        return self._stated

    def _start(self, processes: int) -> None:
        if processes:
            self.processes, given = processes, [pickle.dumps(self._given)]
            self._pool = ProcessPool(processes, 0, scan_process.start, given, _Context())
            self._loaded = [self._pool.schedule(scan_process.load) for _ in range(processes)][0]
