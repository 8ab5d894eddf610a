"""Opens what `data.train` or `data.val` names, as one sequence of rows."""

import glob
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from rlvlm.addresses import is_address
from rlvlm.data.entries import entries_of, is_named, labels_of
from rlvlm.data.loss_marks import labels_are_classes
from rlvlm.data.readers import drawn
from rlvlm.data.readers.arrow_files import read_dataset, read_hub, read_parquet, read_saved
from rlvlm.data.readers.chunks import Chunk, chunks_of
from rlvlm.data.readers.csv_files import read_csv
from rlvlm.data.readers.describing import describe, sample_of
from rlvlm.data.readers.json_files import read_json
from rlvlm.data.readers.remote_files import local_copies
from rlvlm.data.readers.schemas import RowBuilder
from rlvlm.data.readers.tables import Spool, Table, about
from rlvlm.data.rows import Folder, Row
from rlvlm.errors import UserError
from rlvlm.redaction import redact
from rlvlm.settings.data import DataSettings

_READERS = {".parquet": read_parquet, ".csv": read_csv, ".tsv": read_csv}
_READERS |= {".jsonl": read_json, ".ndjson": read_json, ".json": read_json}
_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?@(?P<split>.+)")


class Rows:
    """Gives rows by position, as they were when their files were opened."""

    def __init__(
        self, tables: list[list[Table]], builders: list[RowBuilder], labels: list[str], schema: str
    ) -> None:
        """`tables`, `builders` and `labels` have an item for each entry of the source."""
        #: Which columns were recognised, for the user to confirm.
        self.schema = schema
        self._tables, self._builders = (
            [table for of_entry in tables for table in of_entry],
            builders,
        )
        self._starts = [0, *accumulate(map(len, self._tables))]
        ends = accumulate((sum(map(len, of_entry)) for of_entry in tables), initial=0)
        #: Each entry's range of row numbers.
        self.spans = [range(*pair) for pair in pairwise(ends)]
        #: Each entry's name in the metrics.
        self.labels = labels
        media_dir = builders[0].settings.media_dir
        self._media_dir: Folder | None = media_dir
        if media_dir and not is_address(media_dir):
            self._media_dir = Path(media_dir).expanduser().absolute()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, i: int) -> Row:
        """Raises BadRow, with the cause, if this row can't be used."""
        table, position = self._locate(i)
        builder = self._builders[self.entry_of(i)]
        return builder.build(int(i), table.record(position), self._media_dir or table.folder)

    def read_as(self, i: int, record: dict[str, Any], supervised: bool) -> Row:
        """Reads a record as if it stood in row `i`'s place, as a demonstration or as a prompt."""
        table, _ = self._locate(i)
        builder = copy(self._builders[self.entry_of(i)])
        builder.supervised = supervised
        return builder.build(int(i), record, self._media_dir or table.folder)

    def record(self, i: int) -> dict[str, Any]:
        """The row as its file has it."""
        table, position = self._locate(i)
        return table.record(position)

    def chunks(self) -> Iterator[Chunk]:
        for table, start in zip(self._tables, self._starts, strict=False):
            if len(table):
                builder = self._builders[self.entry_of(start)]
                yield from chunks_of(table, start, builder, self._media_dir or table.folder)

    def entry_of(self, i: int) -> int:
        return bisect_right(self.spans, i, key=lambda span: span.start) - 1

    def source_of(self, i: int, columns: Mapping[str, Any]) -> str:
        """The row's `data_source`, or else its entry's name."""
        return str(columns.get("data_source") or self.labels[self.entry_of(i)])

    def where(self, i: int) -> str:
        """Names a row so that its user can find it."""
        table, position = self._locate(i)
        if table.lines and table.lines[position]:
            return f"row {i} ({table.name}, line {table.lines[position]})"
        return f"row {i} ({table.name}" + (f", its row {position})" if position != i else ")")

    def _locate(self, i: int) -> tuple[Table, int]:
        if not 0 <= i < len(self):
            raise IndexError(f"row {i} of {len(self)}")
        number = bisect_right(self._starts, i) - 1
        return self._tables[number], int(i) - self._starts[number]


def open_rows(
    source: Any,
    settings: DataSettings,
    key: str,
    may_be_blank: bool = False,
    supervised: bool = False,
) -> Rows:
    """Opens paths or Hub ids (see docs/data.md), a `datasets.Dataset` or a list of dicts.

    Raises UserError, naming the setting `key`, if the source as a whole can't be used.
    """
    entries, spool, schemas = entries_of(source, settings, key), Spool(), []
    by_entry = [_tables(entry.path, spool, settings, key) for entry in entries]
    tables = [table for of_entry in by_entry for table in of_entry]
    with_classes = [False] * len(entries)
    for number, entry_tables in enumerate(by_entry):
        for table in filter(len, entry_tables):
            with about(key if table.name == key else f"{key}: {table.name}"):
                sample = sample_of(table, settings, may_be_blank)
                schemas.append(describe(sample, settings, may_be_blank))
            with_classes[number] |= labels_are_classes(sample)
    if not schemas:
        names = ", ".join(table.name for table in tables[:3])
        raise UserError(f"{key} has no rows" + (f": {names} is empty." if tables else "."))
    builders = [
        RowBuilder(entry, settings, may_be_blank, supervised, has_classes)
        for entry, has_classes in zip(entries, with_classes, strict=True)
    ]
    return Rows(by_entry, builders, labels_of(entries), "; ".join(dict.fromkeys(schemas)))


def _tables(source: Any, spool: Spool, settings: DataSettings, key: str) -> list[Table]:
    if drawn.is_synthetic(source):
        return [Table(drawn.drawn_rows(source, key), name=source)]
    if is_named(source):
        with about(key):
            return list(_named(str(source), spool, settings))
    if isinstance(source, Mapping):
        raise UserError(f"{key} is a mapping of {', '.join(map(str, source))}. Pass one split.")
    if hasattr(source, "features") and hasattr(source, "__len__"):
        return [replace(read_dataset(source), name=key)]
    if not isinstance(source, Sequence):
        cause = "isn't set" if source is None else f"is a {type(source).__name__}"
        raise UserError(f"{key} {cause}. Give files, org/name@split, a Dataset or a list of dicts.")
    return [Table(source, name=key)] if source else []


def _named(name: str, spool: Spool, settings: DataSettings) -> Iterator[Table]:
    """Opens a path, a glob or `folder@split`, here or at an address, or a split on the Hub."""
    if not name.strip():
        raise UserError("the name is empty.")
    if is_address(name):
        for local in local_copies(name):
            try:
                table = _read(local.path, local.split, redact(local.address), spool, settings)
            except UserError as error:
                raise UserError(str(error).replace(str(local.path), local.address)) from None
            yield replace(table, folder=local.folder)
        return
    path, (stem, _, split) = Path(name).expanduser(), name.rpartition("@")
    hub, suffixes = _HUB_ID.fullmatch(name), tuple(_READERS)
    # A path that exists is meant literally, even if it holds `[` or `@`.
    pattern = glob.escape(str(path)) if path.exists() else str(path)
    if paths := sorted(map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207
        yield from (_read(path, None, str(path), spool, settings) for path in paths)
    elif stem and (folder := Path(stem).expanduser()).is_dir():
        yield _read(folder, split, name, spool, settings)
    elif hub and not any(text.lower().endswith(suffixes) for text in (stem, split)):
        with about(name):
            yield replace(read_hub(**hub.groupdict()), name=name)
    else:
        cause = "no file matches" if glob.has_magic(name) else "no such file or folder"
        if not path.is_absolute():
            cause += f" in {Path.cwd()}"
            if not name.lower().endswith(suffixes):
                cause += ". A Hub dataset needs its split, as in org/name@train"
        raise UserError(f"{name}: {cause}.")


def _read(path: Path, split: str | None, name: str, spool: Spool, settings: DataSettings) -> Table:
    """Reads again if the file was written meanwhile, so that rows never come from two versions."""
    with about(name):
        for _ in range(3):
            stamps = {file: file.stat().st_ctime_ns for file in (path, *path.glob("**/*.arrow"))}
            if path.is_dir():
                table, folder = read_saved(path.absolute(), split, spool), path
            elif path.is_file() and (reader := _READERS.get(path.suffix.lower())):
                table, folder = reader(path, spool, settings), path.parent
            else:
                raise UserError(f"it must be a file that ends in one of {', '.join(_READERS)}.")
            if all(file.stat().st_ctime_ns == stamp for file, stamp in stamps.items()):
                return replace(table, name=name, folder=folder.absolute())
        raise UserError("it kept changing while it was read. Start again once it is written.")
