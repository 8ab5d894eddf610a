"""What the user sees in the terminal."""

import re

from rich.console import Console

from rlvlm.redaction import redact

# No markup: paths, prompts and errors are text, whatever brackets they hold.
terminal = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, style: str | None = None) -> None:
    """Neither control codes in the data nor a terminal that isn't UTF-8 can upset it."""
    printable = _CONTROL.sub("?", redact(text)).encode(terminal.encoding, "replace")
    terminal.print(printable.decode(terminal.encoding), style=style)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
