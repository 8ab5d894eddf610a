"""`Table` gives records by position. `Spool` copies a file's, so that edits can't reach a run."""

import errno
import pickle
import tempfile
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow, UserError

_SAMPLE = 100  # About this many records of each file are read to check its schema.
_IN_MEMORY = 32 << 20  # A spool of more bytes than this moves to a file that has no name.
_SEEKING = threading.Lock()


@dataclass
class Table:
    entries: Any
    #: Turns an entry into its record, or raises BadRow.
    parse: Callable[[Any], Any] | None = None
    #: The line that each entry starts on, or 0 if the format has no lines.
    lines: Sequence[int] = ()
    name: str = ""
    #: Where relative media paths start.
    folder: Path = field(default_factory=Path.cwd)

    def __len__(self) -> int:
        return len(self.entries)

    def record(self, i: int) -> dict[str, Any]:
        value = self.parse(self.entries[i]) if self.parse else self.entries[i]
        if not isinstance(value, dict):
            raise BadRow(f"it is {value!r:.60}, not an object with named columns")
        return value

    def sample(self) -> list[dict[str, Any]]:
        """Evenly spaced records, because a file often lists one kind of row after another."""
        records, causes = [], []
        for i in range(0, len(self), max(1, len(self) // _SAMPLE)):
            try:
                records.append(self.record(i))
            except BadRow as error:
                causes.append(error)
        if not records:
            first = f"line {self.lines[0]}" if any(self.lines) else "row 0"
            raise UserError(f"its rows can't be read. At {first}, {causes[0]}.")
        return records


class Spool:
    """All the files of a source share one, and so one file descriptor."""

    def __init__(self, settings: DataSettings) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._offsets, self._limits = array("q", [0]), settings.limits

    def __del__(self) -> None:
        with suppress(OSError):  # After a full disk, closing fails to write again.
            self._file.close()

    def copy(self, entries: Iterable[tuple[int, Any]], parse: Callable[[Any], Any]) -> Table:
        """Takes each entry with its line."""
        first, lines = len(self._offsets) - 1, array("q")
        try:
            self._file.seek(self._offsets[-1])
            for line, entry in entries:
                self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(entry)))
                lines.append(line)
            self._file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            cause = f"a copy of its rows doesn't fit in {tempfile.gettempdir()}: {error.strerror}"
            raise UserError(f"{cause}. Make room, or set TMPDIR to another folder.") from None
        return Table(range(first, first + len(lines)), partial(self._load, parse), lines)

    def _load(self, parse: Callable[[Any], Any], i: int) -> Any:
        start, end = self._offsets[i : i + 2]
        if cause := self._limits.check_bytes(end - start):
            raise BadRow(f"the row {cause}")
        with _SEEKING:
            self._file.seek(start)
            stored = self._file.read(end - start)
        return parse(pickle.loads(stored))


@contextmanager
def about(subject: str, errors: Any = (OSError, RecursionError)) -> Iterator[None]:
    """Puts `subject` before the message of a UserError, which `errors` also become."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None
    except errors as error:
        raise UserError(f"{subject}: {error.__cause__ or error}") from None
