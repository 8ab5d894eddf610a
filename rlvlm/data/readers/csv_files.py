"""CSV and TSV as spreadsheets save them. Every cell stays text, so `007` and `NA` survive."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from rlvlm.data.columns import folded, headings
from rlvlm.data.readers.tables import Spool, Table
from rlvlm.data.readers.text_files import ENCODING_FIX, checked, open_text
from rlvlm.errors import BadRow, UserError
from rlvlm.settings.data import ColumnSettings, DataSettings

_HEADER_WITHIN = 50  # The header must be among this many first lines.
_SENTENCE = re.compile(r".{40}|.*[?!.:？。]$|(\S+\s+){3}")
_PROSE = re.compile(r"\w \w+, |, \w+ \w")
_QUOTE_FIX = 'In a quoted cell, write " as ""'


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    def parse(self, cells: list[str] | None) -> dict[str, Any]:
        if cells is None:
            raise BadRow(f"its quotes don't pair up. {_QUOTE_FIX}")
        if not len(_trimmed(cells)) <= len(self.names) <= len(cells):
            raise BadRow(
                f"it has {len(cells)} cells, but the header has {len(self.names)}: {cells!r:.40}. "
                f"Put quotes around any cell that holds {self.delimiter!r} or a line break"
            )
        pairs = zip(self.names, cells, strict=False)
        return {name: checked(cell).strip() or None for name, cell in pairs if name}


def read_csv(path: Path, spool: Spool, settings: DataSettings) -> Table:
    with open_text(path, settings.encoding) as file:
        file.reconfigure(newline=None)
        lines = (line.lstrip("\ufeff") for line in file)  # `cat` leaves marks inside a file.
        head = list(islice(lines, _HEADER_WITHIN))
        header = _find_header(head, settings.columns)
        names = [checked(name) for name in header.names if name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"the header on line {header.line} has {twice[0]!r} twice.")
        return spool.copy(_rows(chain(head[header.line :], lines), header), header.parse)


def _rows(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str] | None]]:
    reader = _reader(lines, header.delimiter, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            if _trimmed(cells := next(reader)) not in ([], header.names):
                yield line, cells
        except StopIteration:
            return
        except csv.Error:
            if header.line + reader.line_num > line:  # The open quote swallowed later lines.
                raise UserError(f"a quote on line {line} isn't closed. {_QUOTE_FIX}.") from None
            yield line, None


def _find_header(lines: list[str], columns: ColumnSettings) -> _Header:
    """The first line that names the prompt, provided that the lines above it are titles."""
    splits = [
        _Header(number, delimiter, names)
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
        if (names := _trimmed(next(_reader([line.rstrip()], delimiter))))
    ]
    wide = [split for split in splits if sum(map(bool, split.names)) > 1]
    prompts = headings(columns, "prompt")
    named = [split for split in splits if prompts & set(map(folded, split.names))]
    if not named:  # Guess a header, so that the "no prompt found" error can list the columns.
        guess = min(wide or splits or [_Header(0, ",", [])], key=lambda s: (s.line, -len(s.names)))
        if not folded(" ".join(guess.names)).isprintable():
            raise UserError(f"line {guess.line} reads {guess.names!r:.60}. {ENCODING_FIX}.")
        return guess
    # A title may also read "Question", so a line that names several columns is preferred.
    tops = [s for s in wide if s is named[0] or _score(s, columns) > 0 or _below(s, wide)]
    header = next((split for split in named if split in tops), named[0])

    # A line above that spans the table may be the real header, and this one a row. It takes two
    # signs to overrule it: known names, prompts below, a stated column, a gap, or prose above.
    column = next(n for n, name in enumerate(header.names) if folded(name) in prompts)
    cells = [cell for names in _below(header, splits) for cell in names[column : column + 1]]
    signs = _score(header, columns) + any(map(_SENTENCE.match, cells)) + bool(columns.prompt)
    signs += lines[header.line - 2].isspace() and "".join(lines[header.line :][:1]).strip() != ""
    for above in (split for split in splits if split.line < header.line):
        names, is_prose = above.names, bool(_PROSE.search(lines[above.line - 1]))
        has_columns = above in tops or (names[0].isidentifier() and names[0].islower())
        spans = has_columns and all(names[1:]) and len(set(names)) >= len(header.names)
        if spans and signs + is_prose - _score(above, columns) < 2:
            raise UserError(
                f"no prompt found on line {above.line}. The columns are {', '.join(names)}. "
                "Name the right one with data.columns.prompt. "
                f"If the header is line {header.line} instead, remove the lines above it."
            )
    return header


def _below(top: _Header, splits: list[_Header]) -> list[list[str]]:
    return [s.names for s in splits if s.line > top.line and s.delimiter == top.delimiter]


def _score(split: _Header, columns: ColumnSettings) -> int:
    """How many of its cells are known names, less those that are numbers or sentences."""
    known = headings(columns, "prompt", "answer", "images", "videos") & set(
        map(folded, split.names)
    )
    return len(known) - sum(n[:1].isdigit() or bool(_SENTENCE.match(n)) for n in split.names)


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    csv.field_size_limit(2**31 - 1)  # A cell may be a data URI; data.limits.row_mb bounds it.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
