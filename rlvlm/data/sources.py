"""Opens what `data.train` or `data.val` names, as one sequence of rows."""

import glob
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from rlvlm.data.columns import folded, names_for
from rlvlm.data.readers.arrow_files import DatasetTable, read_hub, read_parquet, read_saved
from rlvlm.data.readers.csv_files import CsvTable
from rlvlm.data.readers.json_files import JsonTable
from rlvlm.data.readers.tables import Table
from rlvlm.data.rows import Row
from rlvlm.data.schemas import RowBuilder, describe
from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow, UserError

_FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?@(?P<split>.+)")
_SAMPLE = 100  # About this many records of each file are read to check its schema.


@dataclass(frozen=True)
class _Part:
    table: Table
    name: str
    #: Where relative media paths start.
    folder: Path


class Rows:
    """Gives rows by position. Each row is read on demand, and none is cached."""

    def __init__(self, parts: list[_Part], settings: DataSettings, schema: str) -> None:
        #: Which columns were recognised, for the user to confirm.
        self.schema = schema
        self._parts = parts
        self._starts = [0, *accumulate(len(part.table) for part in parts)]
        self._builder = RowBuilder(settings)
        media_dir = settings.media_dir
        self._media_dir = Path(media_dir).expanduser().absolute() if media_dir else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, i: int) -> Row:
        """Raises BadRow, with the cause, if this row can't be used."""
        part, position = self._locate(i)
        record = part.table.record(position)
        return self._builder.build(int(i), record, self._media_dir or part.folder)

    def where(self, i: int) -> str:
        """Names a row so that its user can find it."""
        part, position = self._locate(i)
        if (line := part.table.line(position)) is not None:
            return f"row {i} ({part.name}, line {line})"
        return f"row {i} ({part.name}" + (f", its row {position})" if position != i else ")")

    def _locate(self, i: int) -> tuple[_Part, int]:
        if not 0 <= i < len(self):
            raise IndexError(f"row {i} of {len(self)}")
        number = bisect_right(self._starts, i) - 1
        return self._parts[number], int(i) - self._starts[number]


def open_rows(source: Any, settings: DataSettings, key: str) -> Rows:
    """Opens paths or Hub ids (see docs/data.md), a `datasets.Dataset` or a list of dicts.

    Raises UserError, naming the setting `key`, if the source as a whole can't be used.
    """
    parts = _parts(source, settings, key)
    schemas = []
    for part in parts:
        with _about(key, part.name):
            if len(part.table):
                schemas.append(describe(_sample(part.table), settings))
    if not schemas:
        names = ", ".join(part.name for part in parts[:3])
        raise UserError(f"{key} has no rows" + (f": {names} is empty." if parts else "."))
    return Rows(parts, settings, "; ".join(dict.fromkeys(schemas)))


def _parts(source: Any, settings: DataSettings, key: str) -> list[_Part]:
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, Mapping):
        raise UserError(f"{key} is a mapping of {', '.join(map(str, source))}. Pass one split.")
    if hasattr(source, "features") and hasattr(source, "__len__"):
        return [_Part(DatasetTable(source), key, Path.cwd())]
    if source is None:
        raise UserError(f"{key} isn't set. Give a file, a glob, a saved dataset or org/name@split.")
    if not isinstance(source, Sequence):
        raise UserError(
            f"{key} is a {type(source).__name__}, but must be a path, a Hub id, a list of them, "
            "a datasets.Dataset or a list of dicts."
        )
    if not all(isinstance(name, str | os.PathLike) for name in source):
        return [_Part(Table(source), key, Path.cwd())]
    return [part for name in source for part in _named_parts(str(name), settings, key)]


def _named_parts(name: str, settings: DataSettings, key: str) -> list[_Part]:
    path = Path(name).expanduser()
    with _about(key, name):
        if not name.strip():
            raise UserError("the name is empty.")
        # A path that exists is meant literally, even if it holds `[` or `@`.
        pattern = glob.escape(str(path)) if path.exists() else str(path)
        paths = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        if not paths:
            return [_split_part(name)]
    parts = []
    for path in paths:
        with _about(key, str(path)):
            table = _read_path(path.absolute(), settings)
        folder = path if path.is_dir() else path.parent
        parts.append(_Part(table, str(path), folder.absolute()))
    return parts


def _split_part(name: str) -> _Part:
    """Opens `folder@split`, or `org/name[:config]@split` on the Hub."""
    stem, _, split = name.rpartition("@")
    if stem and (folder := Path(stem).expanduser().absolute()).is_dir():
        return _Part(read_saved(folder, split), name, folder)
    hub = _HUB_ID.fullmatch(name)
    if hub and not any(text.lower().endswith(_FORMATS) for text in (stem, split)):
        return _Part(read_hub(hub["name"], hub["config"], hub["split"]), name, Path.cwd())
    cause = "no file matches" if glob.has_magic(name) else "no such file or folder"
    if not Path(name).expanduser().is_absolute():
        cause += f" in {Path.cwd()}"
        if not name.lower().endswith(_FORMATS):
            cause += ". A Hub dataset needs its split, as in org/name@train"
    raise UserError(f"{cause}.")


def _read_path(path: Path, settings: DataSettings) -> Table:
    if path.is_dir():
        return read_saved(path, None)
    suffix = path.suffix.lower()
    if suffix not in _FORMATS or not path.is_file():
        raise UserError(f"it must be a file that ends in one of {', '.join(_FORMATS)}.")
    if suffix == ".parquet":
        return read_parquet(path)
    if suffix in (".csv", ".tsv"):
        return CsvTable(path, settings)
    return _unwrapped(JsonTable(path, settings), settings)


def _unwrapped(table: Table, settings: DataSettings) -> Table:
    """The rows of a file such as `{"version": 1, "data": [...]}`."""
    if len(table) != 1:
        return table
    (record,) = _sample(table)
    prompts = {folded(name.partition(".")[0]) for name in names_for("prompt", settings.columns)}
    lists = [v for v in record.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1 and not prompts & set(map(folded, record)):
        return Table(lists[0])
    return table


def _sample(table: Table) -> list[dict[str, Any]]:
    """Evenly spaced records, because a file often lists one kind of row after another."""
    records, causes = [], []
    for i in range(0, len(table), max(1, len(table) // _SAMPLE)):
        try:
            records.append(table.record(i))
        except BadRow as error:
            causes.append(error)
    if not records:
        first = f"line {table.line(0)}" if table.line(0) else "row 0"
        raise UserError(f"its rows can't be read. At {first}, {causes[0]}.")
    return records


@contextmanager
def _about(key: str, name: str) -> Iterator[None]:
    prefix = key if name == key else f"{key}: {name}"
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from None
    except OSError as error:
        raise UserError(f"{prefix}: it can't be read: {error.strerror}.") from None
