"""`Table` gives records by position. `Spool` copies a file's, so that edits can't reach a run."""

import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rlvlm.errors import BadRow, UserError, naming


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


class Spool:
    """All the files of a source share one. Past 32 MB it moves to a file that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(32 << 20)  # noqa: SIM115

    def __del__(self) -> None:
        with suppress(OSError):  # After a full disk, closing fails to write again.
            self._file.close()

    def copy(self, entries: Iterable[tuple[int, Any]], parse: Callable[[Any], Any]) -> Table:
        """Takes each entry with its line."""
        starts, lines = array("q"), array("q")
        with naming(f"{tempfile.gettempdir()} (TMPDIR)"):
            self._file.seek(0, 2)
            for line, entry in entries:
                starts.append(self._file.tell())
                lines.append(line)
                pickle.dump(entry, self._file)
            self._file.flush()
        return Table(starts, partial(self._load, parse), lines)

    def _load(self, parse: Callable[[Any], Any], start: int) -> Any:
        self._file.seek(start)
        return parse(pickle.load(self._file))


@contextmanager
def about(subject: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns an error of reading, or one of `errors`, into a UserError about `subject`."""
    errors += (UserError, OSError, RecursionError)
    try:
        yield
    except errors as error:
        raise UserError(f"{subject}: {error.__cause__ or error}") from None
