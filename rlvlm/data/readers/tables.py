"""`Table` gives records by position. `Spool` copies a file's, so that edits can't reach a run."""

import pickle
import tempfile
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

from rlvlm.data.rows import Folder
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
    folder: Folder = field(default_factory=Path.cwd)

    def __len__(self) -> int:
        return len(self.entries)

    def record(self, i: int) -> dict[str, Any]:
        return as_record(self.entries[i], self.parse)

    def pickles(self) -> Iterator[bytes]:
        """Each entry, pickled. One that can't be is empty."""
        if isinstance(self.entries, Entries):
            return self.entries.pickles()
        return (_pickled(self.entries[i]) for i in range(len(self)))


def as_record(entry: Any, parse: Callable[[Any], Any] | None) -> dict[str, Any]:
    value = parse(entry) if parse else entry
    if not isinstance(value, dict):
        raise BadRow(f"it is {value!r:.60}, not an object with named columns")
    return value


def _pickled(entry: Any) -> bytes:
    try:
        return pickle.dumps(entry)
    except Exception:  # An object from Python may raise anything.
        return b""


class Entries(ABC):
    """Those that are quicker to go through in order than one by one."""

    @abstractmethod
    def pickles(self) -> Iterator[bytes]: ...


class Spool:
    """All the files of a source share one. Past 32 MB it moves to a file that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(32 << 20)  # noqa: SIM115

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, `suppress` may already be gone)
            self._file.close()
        except OSError:  # After a full disk, closing fails to write again.
            pass

    def copy(self, entries: Iterable[tuple[int, Any]], parse: Callable[[Any], Any]) -> Table:
        """Takes each entry with its line."""
        with naming(f"{tempfile.gettempdir()} (TMPDIR)"):
            bounds, lines = array("q", [self._file.seek(0, 2)]), array("q")
            for line, entry in entries:
                bounds.append(bounds[-1] + self._file.write(pickle.dumps(entry)))
                lines.append(line)
            self._file.flush()
        return Table(_Spooled(self, bounds), parse, lines)

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


class _Spooled(Entries):
    def __init__(self, spool: Spool, bounds: Sequence[int]) -> None:
        self._spool, self._bounds = spool, bounds

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, i: int) -> Any:
        return pickle.loads(self._spool.read(self._bounds[i], self._bounds[i + 1]))

    def pickles(self) -> Iterator[bytes]:
        return starmap(self._spool.read, pairwise(self._bounds))


@contextmanager
def about(subject: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns an error of reading, or one of `errors`, into a UserError about `subject`."""
    errors += (UserError, OSError, RecursionError)
    try:
        yield
    except errors as error:
        raise UserError(f"{subject}: {error.__cause__ or error}") from None
