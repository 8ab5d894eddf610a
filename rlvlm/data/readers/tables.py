"""`Table`, which gives records by position, and its subclass for text files."""

import codecs
import io
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow, UserError

_MARKS = {  # UTF-32 comes first, because its little-endian mark starts with UTF-16's.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_ENCODING_FIX = "Save it as UTF-8, or set data.encoding (cp1252 for Excel in the West)"


class Table:
    def __init__(self, entries: Sequence[Any]) -> None:
        """There is an entry for each record: the record itself, unless a subclass reads it."""
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def record(self, i: int) -> dict[str, Any]:
        """Raises BadRow if this record can't be read."""
        return as_record(self._entries[i])

    def line(self, i: int) -> int | None:
        """The line of the file that the record starts on, if the format has lines."""
        return None


def as_record(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"it is {value!r:.60}, not an object with named columns")
    return value


class TextTable(Table):
    """Indexes the byte range of each record in a text file. Subclasses find and parse them."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path, self.limits = path, settings.limits
        self._spans, self._lines = array("q"), array("q")  # A span is a start and an end.
        super().__init__(self._lines)
        self._converted: bytes | None = None
        self._version = self._stat()
        with path.open("rb") as file:
            head = file.read(1 << 16)
        self._start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        marked = (name for name, marks in _MARKS.items() if head.startswith(marks))
        encoding = codecs.lookup(next(marked, settings.encoding)).name
        if encoding == "utf-8" and head[:64].count(0) > 4:  # Zero bytes suggest unmarked UTF-16.
            raise UserError(f"it isn't UTF-8 text. {_ENCODING_FIX}.")
        if encoding != "utf-8" or (b"\r" in head and b"\n" not in head):
            try:
                self._converted = path.read_text(encoding).encode()
            except UnicodeError:
                raise UserError(f"it isn't {encoding} text. {_ENCODING_FIX}.") from None

    def line(self, i: int) -> int:
        return self._lines[i]

    def _stat(self) -> tuple[int, int]:
        stat = self.path.stat()
        return stat.st_size, stat.st_mtime_ns

    def _open(self) -> BinaryIO:
        """The file as UTF-8, positioned after any byte-order mark."""
        file = self.path.open("rb") if self._converted is None else io.BytesIO(self._converted)
        file.seek(self._start)
        return file

    def _add(self, start: int, end: int, line: int) -> None:
        self._spans.extend((start, end))
        self._lines.append(line)

    def _text(self, i: int) -> str:
        start, end = self._spans[2 * i : 2 * i + 2]
        if cause := self.limits.check_bytes(end - start):
            raise BadRow(f"the row {cause}")
        if not self.path.exists() or self._stat() != self._version:
            raise UserError(f"{self.path} changed while it was in use. Start again.")
        with self._open() as file:
            file.seek(start)
            try:
                return file.read(end - start).decode()
            except UnicodeDecodeError:
                raise BadRow(f"it isn't UTF-8 text. {_ENCODING_FIX}") from None
