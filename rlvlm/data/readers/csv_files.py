"""CSV and TSV as spreadsheets save them. Every cell stays text, so `007` and `NA` survive."""

import csv
import io
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from rlvlm.data.columns import folded, names_for
from rlvlm.data.readers.tables import TextTable
from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow, UserError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # The header must be among this many first lines.


class CsvTable(TextTable):
    def __init__(self, path: Path, settings: DataSettings) -> None:
        super().__init__(path, settings)
        with self._open() as file:
            head = [line.decode(errors="replace") for line in islice(file, _HEADER_WITHIN)]
            if not any(line.strip() for line in head):
                return
            above, self._delimiter, self._header = _find_header(head, settings)
            names = [name for name in self._header if name]
            if twice := [name for name in names if names.count(name) > 1]:
                raise UserError(f"the header on line {above + 1} has {twice[0]!r} twice.")

            file.seek(self._start)
            for _ in range(above + 1):
                file.readline()
            reader = _reader((line.decode(errors="replace") for line in file), self._delimiter)
            while True:
                start, line = file.tell(), reader.line_num + above + 2
                try:
                    cells = [cell.strip() for cell in next(reader)]
                    is_row = any(cells) and cells != self._header
                except StopIteration:
                    return
                except csv.Error:
                    if reader.line_num + above + 1 > line:  # The open quote swallowed later lines.
                        raise UserError(
                            f"a quote on line {line} isn't closed. In a quoted cell, write "
                            '" as "".'
                        ) from None
                    is_row = True  # `record` reports the error as a bad row.
                if is_row:
                    self._add(start, file.tell(), line)

    def record(self, i: int) -> dict[str, Any]:
        try:
            lines = io.StringIO(self._text(i), newline=None)
            cells = [cell.strip() for cell in next(_reader(lines, self._delimiter))]
        except csv.Error:
            raise BadRow('its quotes don\'t pair up. In a quoted cell, write " as ""') from None
        width = max(n for n, name in enumerate(self._header, 1) if name)
        if len(cells) < width or any(cells[width:]):
            raise BadRow(
                f"it has {len(cells)} cells, but the header has {width}. "
                f"Put quotes around any cell that holds {self._delimiter!r} or a line break"
            )
        return {name: cell or None for name, cell in zip(self._header, cells, strict=False) if name}


def _reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> Any:
    csv.field_size_limit(2**31 - 1)  # A cell may be a data URI; data.limits.row_mb bounds it.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(lines: list[str], settings: DataSettings) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the delimiter, and the column names."""
    wanted = {folded(name) for name in names_for("prompt", settings.columns)}
    wanted |= {name.partition(".")[0] for name in wanted}
    splits = []
    for above, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            (cells,) = _reader([line.rstrip().replace("\r", " ")], delimiter, strict=False)
            if any(names := [cell.strip() for cell in cells]):
                splits.append((above, delimiter, names))
    headers = [split for split in splits if wanted & set(map(folded, split[2]))]
    if not headers:  # Guess a header, so that the "no prompt found" error can list the columns.
        return max(splits, key=lambda split: (_width(split[2]) > 1, -split[0], _width(split[2])))
    # Prefer a line with several columns, since a title above the header may also read "Question".
    return next((split for split in headers if _width(split[2]) > 1), headers[0])


def _width(names: list[str]) -> int:
    return sum(map(bool, names))
