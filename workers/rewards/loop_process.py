"""A process for `async` rewards, as the driver sees it. Any number of threads may call it."""

import itertools
import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import cloudpickle

from rlvlm.errors import UserError
from rlvlm.plugins.sources import Sources
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.watching import Answer
from rlvlm.workers.hosting.outside import LOAD_TIMEOUT_S, FreshProcess, Home
from rlvlm.workers.rewards.loop_worker import TICK_S, serve


class LoopProcess:
    """It starts when it is first needed, and again after it is lost."""

    def __init__(self, functions: bytes, sources: Sources, slots: int) -> None:
        self._home = Home(sources, "reward functions")
        self._arguments = self._home.surroundings, functions, slots
        self._lock, self._closed = threading.Lock(), False
        self._child: _Child | None = None

    def start(self) -> "_Child":
        with self._lock:
            if self._closed:
                raise RuntimeError("The scorer is closed.")
            if not self._child or self._child.ended.done():
                self._child = _Child(self._arguments)
            return self._child

    def call(
        self,
        index: int,
        convention: str,
        group: RewardRequest,
        limit: float,
        waiting: Callable[[], None],
    ) -> Answer | None:
        """None if the process died or its loop hung, for which any of its calls may be to blame."""
        child, sent = self.start(), time.monotonic()
        answer = child.send(index, convention, group, limit)
        either: list[Future] = [answer, child.ended]
        while not wait(either, TICK_S, "FIRST_COMPLETED")[0]:
            waiting()
            allowed = limit + 4 * TICK_S if child.heard else LOAD_TIMEOUT_S
            if time.monotonic() > max(sent, child.heard) + allowed:
                child.end()
        return answer.result() if answer.done() else child.ended.result()

    def take_printed(self) -> str:
        return self._home.take_printed()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._child:
            self._child.end()
        self._home.close()


class _Child:
    def __init__(self, arguments: tuple) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._process = FreshProcess(target=serve, args=(theirs, *arguments))
        with theirs:
            self._process.start()
        #: When it last said anything, or 0 while it loads the functions.
        self.heard, self.ended = 0.0, Future[None]()
        self._answers: dict[int, Future[Answer]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        # A thread of its own, since a loop that hangs stops reading.
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="reward-send")
        threading.Thread(target=self._read, name="reward-read", daemon=True).start()

    def send(self, *call: object) -> Future[Answer]:
        self._answers[number := next(self._numbers)] = answer = Future[Answer]()
        message = cloudpickle.dumps((number, *call))
        with suppress(RuntimeError):  # It has just ended.
            self._sender.submit(self._connection.send_bytes, message)
        return answer

    def end(self, error: UserError | None = None) -> None:
        with self._lock:
            if not self.ended.done():
                self._sender.shutdown(wait=False, cancel_futures=True)
                self._process.terminate()
                self._process.join()
                self.ended.set_exception(error) if error else self.ended.set_result(None)

    def _read(self) -> None:
        message = None
        with suppress(Exception):  # A message that a death cut short may raise anything.
            while not isinstance(message := self._connection.recv(), UserError):
                self.heard = time.monotonic()
                if message:
                    self._answers.pop(message[0]).set_result(message[1])
        self.end(message if isinstance(message, UserError) else None)
