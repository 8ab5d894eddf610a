"""Reads JSON and JSON Lines a record at a time, since Arrow would force one type per column."""

import json
import re
from pathlib import Path
from typing import Any, BinaryIO

from rlvlm.data.readers.tables import TextTable, as_record
from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow, UserError

_BETWEEN = re.compile(r"[\s,]*", re.ASCII)


class JsonTable(TextTable):
    """Reads one object per line, an array of objects, or objects that each span several lines."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        super().__init__(path, settings)
        with self._open() as file:
            first = next((line.strip() for line in file if line.strip()), b"")
            file.seek(self._start)
            one_a_line = first.endswith(b"}") or (path.suffix.lower() != ".json" and first != b"{")
            if one_a_line and not first.startswith(b"["):
                self._index_lines(file)
            else:
                self._index_values(file)

    def _index_lines(self, file: BinaryIO) -> None:
        start = file.tell()
        for number, line in enumerate(file, 1):
            if line.strip():
                self._add(start, start + len(line), number)
            start += len(line)

    def _index_values(self, file: BinaryIO) -> None:
        text = file.read().decode("latin-1")  # In Latin-1, string positions are byte offsets.
        decoder = json.JSONDecoder()
        at = _skip(text, 0)
        in_array = text.startswith("[", at)
        at, line, counted = at + in_array, 1, 0
        while (at := _skip(text, at)) < len(text):
            line, counted = line + text.count("\n", counted, at), at
            if in_array and text[at] == "]":
                in_array, at = False, at + 1
                continue
            try:
                _, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                raise UserError(f"line {error.lineno} isn't valid JSON: {error.msg}.") from None
            self._add(self._start + at, self._start + end, line)
            at = end
        if in_array:
            raise UserError("it is cut short: the array has no closing bracket.")

    def record(self, i: int) -> dict[str, Any]:
        text = self._text(i).lstrip("\ufeff")  # `cat` leaves byte-order marks inside a file.
        try:
            return as_record(json.loads(text, object_pairs_hook=_unique_keys))
        except json.JSONDecodeError as error:
            raise BadRow(f"it isn't valid JSON: {error.msg}, at character {error.pos}") from None
        except (ValueError, RecursionError) as error:
            raise BadRow(f"its JSON can't be read: {error}") from None


def _skip(text: str, at: int) -> int:
    match = _BETWEEN.match(text, at)
    return match.end() if match else at


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise BadRow(f"it has two values for {key!r}")
    return record
