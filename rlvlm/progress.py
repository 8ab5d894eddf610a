"""Shows what a command is doing now: as a live line on a terminal, and now and then in a log.

    Step 3/20 (reward 0.250, 0:14:10 left): rollout 0:00:12, 8/32 episodes, 41 turns, 85 tokens/s

A thread of its own keeps the clock going, so that no phase is silent, however long it blocks.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

from rich.live import Live
from rich.text import Text

from rlvlm.console import duration, say, terminal

REFRESH_S, LOG_EVERY_S = 0.5, 30.0


@dataclass(eq=False)
class Activity:
    title: str
    #: If it can be counted: how many `unit`s there are, and how many are done.
    total: int | None = None
    unit: str = ""
    done: Callable[[], int] = lambda: 0
    facts: Callable[[], list[str]] = list
    began: float = field(default_factory=time.monotonic)
    #: A user's code may stop at a breakpoint, so the terminal is left to it. A log gets its line.
    is_users: bool = False

    def describe(self) -> str:
        seconds, done = time.monotonic() - self.began, self.done()
        parts = [f"{self.title} {duration(seconds)}"]
        if self.total:
            parts.append(f"{min(done, self.total)}/{self.total} {self.unit}")
        parts += self.facts()
        if self.total and 0 < done < self.total:
            parts.append(f"about {duration(seconds * (self.total - done) / done)} to go")
        return ", ".join(parts)


@dataclass(eq=False)
class _Headline:
    text: Callable[[], str]


class _Display:
    """It shows the innermost activity after the innermost headline, and is off without one."""

    def __init__(self) -> None:
        self._items: list[Activity | _Headline] = []
        self._lock = threading.RLock()
        self._live: Live | None = None
        #: Ends the thread, if there is one.
        self._stop: threading.Event | None = None
        self._logged_at = 0.0

    @contextmanager
    def showing(self, item: Activity | _Headline) -> Iterator[None]:
        try:
            with self._lock:
                self._items.append(item)
                self._switch()
            yield
        finally:
            with self._lock:
                self._items = [other for other in self._items if other is not item]
                self._switch()

    def _current(self) -> Activity | None:
        last = next((item for item in reversed(self._items) if isinstance(item, Activity)), None)
        return None if last and last.is_users and terminal.is_terminal else last

    def _line(self) -> str:
        headlines = [item.text() for item in self._items if isinstance(item, _Headline)]
        current = self._current()
        line = ": ".join(headlines[-1:] + [current.describe()]) if current else ""
        return line[:1].upper() + line[1:]

    def _switch(self) -> None:
        """Starts or stops the thread and the live line, as the items now call for."""
        if self._items and not self._stop:
            self._stop, self._logged_at = threading.Event(), time.monotonic()
            threading.Thread(target=self._tick, args=[self._stop], daemon=True).start()
        elif self._stop and not self._items:
            self._stop.set()
            self._stop = None
        is_live = self._current() and terminal.is_terminal and not terminal.is_dumb_terminal
        with suppress(OSError):  # The terminal may have closed.
            if is_live and not self._live:
                self._live = Live(Text(), console=terminal, auto_refresh=False, transient=True)
                self._live.start()
            elif self._live and not is_live:
                live, self._live = self._live, None
                live.stop()

    def _tick(self, stop: threading.Event) -> None:
        while not stop.wait(REFRESH_S):
            with self._lock, suppress(OSError):
                if self._live:
                    self._live.update(Text(self._line(), "cyan", no_wrap=False), refresh=True)
                elif self._current() and time.monotonic() - self._logged_at >= LOG_EVERY_S:
                    self._logged_at = time.monotonic()
                    say(self._line())


_display = _Display()


def doing(activity: Activity | str) -> AbstractContextManager[None]:
    return _display.showing(Activity(activity) if isinstance(activity, str) else activity)


def headline(text: Callable[[], str]) -> AbstractContextManager[None]:
    """What stands before the activities inside, such as the step that they belong to."""
    return _display.showing(_Headline(text))


@contextmanager
def counting(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """An activity. Call what it yields with each number of units that has been done."""
    done = 0

    def advance(units: int) -> None:
        nonlocal done
        done += units

    with doing(Activity(title, total, unit, lambda: done)):
        yield advance
