"""The reward processes, and which of them takes a call."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import LifoQueue

from rlvlm.plugins.sources import Sources
from rlvlm.rewards.runner import Ask, Call
from rlvlm.rewards.scores import Failure
from rlvlm.rewards.watching import Answer
from rlvlm.settings.reward import RewardSettings
from rlvlm.workers.rewards.loop_process import LoopProcess
from rlvlm.workers.rewards.process import RewardProcess


class Pool:
    """A plain function borrows a whole process. `async` ones share processes of their own.

    The judges have one process, so that all requests to a server learn of its rate limit.
    """

    def __init__(self, settings: RewardSettings, functions: bytes, sources: Sources) -> None:
        self.size = settings.processes or max(1, min(8, (os.cpu_count() or 1) // 2))
        self.plain = [RewardProcess(functions, sources) for _ in range(self.size)]
        self._idle: LifoQueue[RewardProcess] = LifoQueue()
        for process in self.plain:
            self._idle.put(process)
        count = min(self.size, settings.concurrency)
        slots = (len(range(index, settings.concurrency, count)) for index in range(count))
        self.loops = [LoopProcess(functions, sources, own) for own in slots]
        self.judges = LoopProcess(functions, sources, settings.concurrency)
        self._open: list[RewardProcess | LoopProcess] = [*self.plain, *self.loops, self.judges]
        self._loads, self._lock = Counter[LoopProcess](), threading.Lock()

    @contextmanager
    def borrowed(self, index: int) -> Iterator[Ask]:
        """`index` is the function's."""
        process = self._idle.get()
        try:
            yield partial(process.call, index)
        finally:
            self._idle.put(process)

    @contextmanager
    def shared(self, index: int, is_judge: bool) -> Iterator[Ask]:
        """If the loop is lost, the group goes on in a plain process, where the blame is clear."""
        with self._lock:
            process = self.judges if is_judge else min(self.loops, key=self._loads.__getitem__)
            self._loads[process] += 1
        lost = False

        def ask(
            calls: list[Call], limit: float, waiting: Callable[[], None]
        ) -> list[Answer] | Failure:
            nonlocal lost
            convention, form, group = calls[0]
            if form == "plain" and not lost:  # Watching another form takes a whole process.
                if answer := process.call(index, convention, group, limit, waiting):
                    return [answer]
                lost = True
            with self.borrowed(index) as alone:
                return alone(calls, limit, waiting)

        try:
            yield ask
        finally:
            with self._lock:
                self._loads[process] -= 1

    def take_printed(self) -> str:
        return "".join(process.take_printed() for process in self._open)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()
