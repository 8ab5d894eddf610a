"""Keeps other workers going while the driver waits for the actor."""

import time
from collections.abc import Callable, Sequence

from rlvlm.workers.runtime.client import Call, R, as_completed, gather, give_up

EVERY_S = 0.02


class SideWork:
    def __init__(self) -> None:
        #: It is called again and again, and must not wait for long.
        self.work: Callable[[], None] | None = None
        self.is_running = False
        self._error: Exception | None = None

    def gather(self, calls: Sequence[Call[R]]) -> list[R]:
        if not self.work:
            return gather(calls)
        deadline = time.monotonic() + calls[0].group.timeout_s

        def meanwhile(late: Sequence[Call[R]]) -> None:
            if time.monotonic() > deadline:
                give_up(late)
            self._work()

        results = {call.ref: own for call, own in as_completed(calls, EVERY_S, meanwhile)}
        return [results[call.ref] for call in calls]

    def take_error(self) -> Exception | None:
        """An error belongs to a later step, so it only stops the work until it is taken."""
        error, self._error = self._error, None
        return error

    def _work(self) -> None:
        if self.work and not self._error:
            self.is_running = True
            try:
                self.work()
            except Exception as error:
                self._error = error
            finally:
                self.is_running = False
