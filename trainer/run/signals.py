"""Turns SIGTERM into a KeyboardInterrupt, the one error that Ray's waits pass on unchanged."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Sigterm:
    def __init__(self) -> None:
        self.received = False
        self._holds = 0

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

    @contextmanager
    def held(self, then_stop: bool = True) -> Iterator[None]:
        """A signal that comes inside interrupts only once the section has ended."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
        if then_stop and self.received and not self._holds:
            raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        first, self.received = not self.received, True
        if first and not self._holds:  # A second signal must not cut the stop's own save short.
            raise KeyboardInterrupt
