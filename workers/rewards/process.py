"""One reward process. pebble keeps its deadlines, and restarts it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from typing import Any

import cloudpickle
from loky.backend.context import LokyContext
from pebble import ProcessExpired, ProcessPool

from rlvlm.errors import UserError
from rlvlm.plugins.sources import Sources
from rlvlm.rewards.scores import Failure
from rlvlm.rewards.watching import Answer
from rlvlm.workers.hosting.outside import LOAD_TIMEOUT_S, FreshProcess, Home
from rlvlm.workers.rewards import worker


class _Context(LokyContext):
    Process = FreshProcess


class RewardProcess:
    """It starts when it is first called. One thread at a time may `call`, and any may `close`."""

    def __init__(self, functions: bytes, sources: Sources) -> None:
        self._home = Home(sources, "reward functions")
        self._arguments = self._home.surroundings, functions
        self._pool: ProcessPool | None = None
        self._lock, self._closed = threading.Lock(), False

    def start(self) -> Any:
        """Gives `worker.describe()`."""
        with self._lock:
            self._require_open()
            self._stop()
            self._pool = ProcessPool(1, 0, worker.start, self._arguments, _Context())
        if isinstance(reply := self._ask(worker.describe, (), LOAD_TIMEOUT_S), Failure):
            raise UserError(
                f"reward.functions: loading them in a separate process failed: {reply.cause}\n"
                f"{self.take_printed()[-1000:]}".strip()
            )
        return reply

    def call(
        self, index: int, calls: list, timeout_s: float, waiting: Callable[[], None]
    ) -> list[Answer] | Failure:
        with self._lock:
            ready = self._pool and self._pool.active
        if not ready:
            self.start()
        timeout_s += worker.MOMENT_S * (len(calls) > 1)
        return self._ask(worker.call, (index, cloudpickle.dumps(calls)), timeout_s, waiting)

    def _ask(
        self, function: Callable, args: tuple, timeout_s: float, waiting: Callable = lambda: None
    ) -> Any:
        """The function's result or a Failure. Calls `waiting` now and then until there is one."""
        with self._lock:
            self._require_open()
            assert self._pool
            future = self._pool.schedule(function, args, timeout=timeout_s)
        give_up = time.monotonic() + LOAD_TIMEOUT_S
        while not _ends(future, 0.25):
            self._require_open()
            waiting()
            if not future.running() and time.monotonic() > give_up:
                raise UserError(f"reward.functions: loading them took over {LOAD_TIMEOUT_S} s.")
        try:
            return future.result()
        except TimeoutError:
            return Failure(f"no result after {timeout_s:g} s (reward.timeout_s)", timed_out=True)
        except ProcessExpired as error:
            return Failure(f"its process died with exit code {error.exitcode}")
        except BrokenExecutor:
            return Failure("its process died")

    def take_printed(self) -> str:
        """What the functions have printed since the last time."""
        return self._home.take_printed()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()
        self._home.close()

    def _stop(self) -> None:
        if self._pool:
            self._pool.stop()
            self._pool.join()
            self._pool = None

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The scorer is closed.")


def _ends(future: Future, seconds: float) -> bool:
    with suppress(TimeoutError):
        future.exception(seconds)
    return future.done()
