"""Runs many coroutines on the calling thread.

The driver's calls to Ray and its signals belong to that thread, and in a notebook it already has
an asyncio loop, beside which no other can run.
"""

from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import coroutine
from typing import TypeVar

T = TypeVar("T")
Task = Coroutine[Future, None, None]


@coroutine
def until(future: Future[T]) -> Generator[Future, None, T]:
    yield future
    return future.result()


class Tasks:
    def __init__(self) -> None:
        self._ready: SimpleQueue[Task] = SimpleQueue()
        self.live: set[Task] = set()

    def start(self, task: Task) -> Task:
        self.live.add(task)
        self._ready.put(task)
        return task

    def run(self, wait_s: float = 0) -> None:
        """Takes each task that is ready to its next wait. Waits so long for the first."""
        with suppress(Empty):
            self._advance(self._ready.get(timeout=wait_s))
        while not self._ready.empty():
            self._advance(self._ready.get())

    def cancel(self, task: Task) -> None:
        self.live.discard(task)
        task.close()

    def _advance(self, task: Task) -> None:
        if task in self.live:
            try:
                task.send(None).add_done_callback(lambda _: self._ready.put(task))
            except StopIteration:
                self.live.remove(task)


class Slots:
    """So many may hold one at once. The others wait in the order in which they came."""

    def __init__(self, count: int) -> None:
        self._free, self.waiting = count, deque[Future[None]]()

    async def take(self) -> Callable[[], None]:
        """Gives the function that returns it."""
        self.waiting.append(turn := Future[None]())
        self._hand_out()
        try:
            await until(turn)
        except GeneratorExit:
            if not turn.cancel():
                self._give_back()
            raise
        return self._give_back

    def _give_back(self) -> None:
        self._free += 1
        self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self.waiting:
            if not (turn := self.waiting.popleft()).cancelled():
                self._free -= 1
                turn.set_result(None)
