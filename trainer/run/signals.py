"""Turns SIGTERM into an interruption, at a point where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Sigterm:
    def __init__(self) -> None:
        self.requested = False
        #: While set, a request waits for `allow`.
        self.deferred = False

    def allow(self) -> None:
        self.deferred = False
        if self.requested:
            self._interrupt()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Enter it after Ray is up, since `ray.init` sets a handler of its own."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def _on_signal(self, *_: object) -> None:
        self.requested = True
        if not self.deferred:
            self._interrupt()

    def _interrupt(self) -> None:
        self.deferred = True  # A second signal must not cut the save short.
        raise KeyboardInterrupt  # The one error that Ray's waits pass on as it is.
