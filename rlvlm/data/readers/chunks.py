"""Cuts a table into runs of rows that are known by their content, and can go to another process."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_digest

from rlvlm.data.readers.schemas import RowBuilder
from rlvlm.data.readers.tables import Table, as_record
from rlvlm.data.rows import Folder, Row

_FEWEST_ROWS, _MOST_ROWS, _MOST_BYTES = 32, 1024, 4 << 20


@dataclass
class RowReader:
    """Makes rows of one table's pickled entries."""

    parse: Callable[[Any], Any] | None
    builder: RowBuilder
    #: Where relative media paths start.
    folder: Folder

    def row(self, index: int, pickled: bytes) -> Row:
        return self.builder.build(index, as_record(pickle.loads(pickled), self.parse), self.folder)


@dataclass
class Chunk:
    #: The index of its first row.
    start: int
    #: Each row's entry. One that can't be pickled is empty.
    pickles: list[bytes]
    reader: RowReader
    #: A hash of the entries, and of all that makes rows of them but the run's settings.
    content: bytes


def chunks_of(table: Table, start: int, builder: RowBuilder, folder: Folder) -> Iterator[Chunk]:
    """A row's own hash ends a chunk, so adding or removing a row leaves later chunks alone."""
    reader = RowReader(table.parse, builder, folder)
    template = builder.template and builder.template.text  # The setting may only name its file.
    modes = builder.may_be_blank, builder.supervised, builder.has_classes
    reading = ascii((builder.entry, template, modes, folder))
    shared = xxh3_128_digest(reading.encode() + pickle.dumps(table.parse))
    pickles, hashes, size, end = [], [shared], 0, start + len(table)
    for following, pickled in enumerate(table.pickles(), start + 1):
        pickles.append(pickled)
        hashes.append(digest := xxh3_128_digest(pickled))
        size += len(pickled)
        is_full = len(pickles) == _MOST_ROWS or size >= _MOST_BYTES or following == end
        if is_full or (digest[0] == 0 and len(pickles) >= _FEWEST_ROWS):
            content = xxh3_128_digest(b"".join(hashes))
            yield Chunk(following - len(pickles), pickles, reader, content)
            pickles, hashes, size = [], [shared], 0
