"""What the user sees in the terminal."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rlvlm.redaction import redact

# No markup: paths, prompts and errors are text, whatever brackets they hold.
_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    MofNCompleteColumn(),
    TimeRemainingColumn(),
    console=_console,
    transient=True,
    refresh_per_second=2,
    speed_estimate_period=6 * 3600,  # The default forgets a step that takes over 30 s.
    disable=not _console.is_terminal,
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, style: str | None = None) -> None:
    """Neither control codes in the data nor a terminal that isn't UTF-8 can upset it."""
    printable = _CONTROL.sub("?", redact(text)).encode(_console.encoding, "replace")
    _console.print(printable.decode(_console.encoding), style=style)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """A bar, on a terminal. Call what it yields with the units done and a note to show."""
    task = _bars.add_task(title, total=total, completed=done)
    _bars.start()

    def advance(units: int = 1, note: str = "", total: int | None = None) -> None:
        _bars.update(task, advance=units, total=total, description=f"{title} {note}".strip())

    try:
        yield advance
    finally:
        _bars.remove_task(task)
        if not _bars.tasks and not _bars.disable:
            _bars.stop()
