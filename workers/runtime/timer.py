"""Adds up the time that a step spends in each of its phases."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from rlvlm.progress import Activity, doing


class Timer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._running = False

    @contextmanager
    def phase(self, name: str, shown: Activity | None = None) -> Iterator[None]:
        """A phase inside another counts towards the outer one, as sampling does in validation.

        The user sees its name meanwhile, or else `shown`.
        """
        nested, self._running, start = self._running, True, time.perf_counter()
        try:
            with doing(shown or name):
                yield
        finally:
            self._running = nested
            if not nested:
                self.seconds[name] += time.perf_counter() - start

    def take(self) -> dict[str, float]:
        """The `time/` metrics since the last call."""
        return {f"time/{name}": self.seconds.pop(name) for name in list(self.seconds)}
