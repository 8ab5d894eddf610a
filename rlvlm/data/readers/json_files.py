"""Reads JSON and JSON Lines a record at a time, since Arrow would force one type per column."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from rlvlm.data.columns import folded, headings
from rlvlm.data.readers.tables import Spool, Table
from rlvlm.data.readers.text_files import ENCODING_FIX, checked, open_text
from rlvlm.errors import BadRow, UserError
from rlvlm.settings.data import DataSettings

_BLANK = " \t\r\n\f\v\ufeff"  # `cat` leaves byte-order marks inside a file.
_NEXT_VALUE = re.compile(f"[^,{_BLANK}]")


def read_json(path: Path, spool: Spool, settings: DataSettings) -> Table:
    """Reads one object per line, an array of objects, or objects that each span several lines."""
    with open_text(path, settings.encoding) as file:
        split = _lines if _one_a_line(file, path.suffix.lower()) else _values
        file.seek(0)
        table = spool.copy(split(file), _parse)
    with suppress(BadRow):  # One object may wrap the rows, as in {"version": 1, "data": [...]}.
        record = table.record(0) if len(table) == 1 else {}
        lists = [v for v in record.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1 and not headings(settings.columns, "prompt") & set(map(folded, record)):
            return Table(lists[0])
    return table


def _one_a_line(file: TextIOWrapper, suffix: str) -> bool:
    first = next(filter(None, (line.strip(_BLANK) for line in file)), "")
    return first[:1] != "[" and (first.endswith("}") or (suffix != ".json" and first != "{"))


def _lines(file: TextIOWrapper) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file, 1):
        # Unless lines end in CR, one inside an object is only white space.
        while line.endswith("\r") and file.newlines != "\r" and line.strip(_BLANK)[-1:] not in "}":
            line += next(file, "\n")
        if line.strip(_BLANK):
            yield number, line


def _values(file: TextIOWrapper) -> Iterator[tuple[int, str]]:
    file.reconfigure(newline=None)
    text, decoder = file.read(), json.JSONDecoder(parse_int=str)  # `int` refuses overlong ones.
    start, end, line, in_array = 0, 0, 1, False
    while found := _NEXT_VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        if found[0] == ("]" if in_array else "["):
            in_array, end = not in_array, found.end()
            continue
        try:
            _, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"line {error.lineno} {_invalid(error)}.") from None
        yield line, text[start:end]
    if in_array:
        raise UserError("it is cut short: the array has no closing bracket.")


def _parse(text: str) -> Any:
    try:
        return json.loads(checked(text).lstrip(_BLANK), object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        raise BadRow(f"it {_invalid(error)}") from None
    except (ValueError, RecursionError) as error:
        raise BadRow(f"its JSON can't be read: {error}") from None


def _invalid(error: json.JSONDecodeError) -> str:
    near = " ".join(error.doc[error.pos : error.pos + 20].split())
    cause = f"isn't valid JSON: {error.msg}, at " + (repr(near) if near else "its end")
    return cause if near.isprintable() else f"{cause}. {ENCODING_FIX}"


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise BadRow(f"it has two values for {key!r}")
    return record
