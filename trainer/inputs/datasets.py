"""A training or validation set, with what is known about its rows."""

import os
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlvlm.console import progress, say, warn
from rlvlm.data import drawn
from rlvlm.data.entries import entries_of
from rlvlm.data.media.loading import probe_media
from rlvlm.data.rows import Row
from rlvlm.data.settings import DataSettings
from rlvlm.data.sources import open_rows
from rlvlm.episode import Group
from rlvlm.errors import BadRow, UserError
from rlvlm.models.prompts import PromptEncoder
from rlvlm.trainer.run.folder import write_lines

SHOWN_BAD_ROWS = 20


class Dataset:
    def __init__(
        self,
        key: str,
        source: Any,
        settings: DataSettings,
        folder: Path,
        may_be_blank: bool = False,
        supervised: bool = False,
    ) -> None:
        self.is_drawn = all(drawn.is_drawn(e.path) for e in entries_of(source, settings, key))
        self.key, self.settings, self.supervised = key, settings, supervised
        self.rows = open_rows(source, settings, key, may_be_blank, supervised)
        #: What its rows count under in the metrics.
        self.sources: set[str] = set()
        #: Each bad row's cause.
        self.bad: dict[int, str] = {}
        #: How many rows there are of each `modality`, and the first few of each.
        self.modalities: Counter[str] = Counter()
        self.examples: dict[str, list[int]] = {}
        #: The most images and videos in one row.
        self.most_media = {"image": 0, "video": 0}
        self.answered = 0
        #: (rows, 2): a checksum of each row's problem, and one of all that it holds.
        self.digests = np.zeros((len(self.rows), 2), np.uint32)
        self._listing = folder / f"bad_rows_{key.removeprefix('data.')}.jsonl"

    def scan(self, encoder: PromptEncoder, seconds: float) -> Iterator[tuple[Row, Group]]:
        """Looks over every row. Decodes and tokenises them too, and yields them, for `seconds`."""
        self._listing.unlink(missing_ok=True)
        deadline, tokenised = time.monotonic() + seconds, 0
        with progress(f"Checking {self.key}", len(self.rows)) as advance:
            for index in range(len(self.rows)):
                in_full = time.monotonic() < deadline
                tokenised += in_full
                try:
                    row = self.rows[index]
                    self.digests[index] = _digests(row)  # Whether or not it turns out bad.
                    encoder.check(row)
                    if in_full:
                        yield row, encoder.encode(row)
                    else:
                        probe_media(row, self.settings)
                    self._count(row)
                except BadRow as error:
                    self._record(index, error)
                advance()
        mix = ", ".join(f"{count} {name}" for name, count in sorted(self.modalities.items()))
        say(f"{self.key}: {len(self.rows)} rows ({mix or 'none usable'}); {self.rows.schema}")
        if tokenised < len(self.rows):
            say(f"  Tokenised the first {tokenised}. `rlvlm check` measures every row.")

    def settle_bad_rows(self) -> None:
        """Lists the bad rows found so far, as an error or a warning."""
        if not self.bad:
            return
        lines = [f"  {self.rows.where(i)}: {self.bad[i]}" for i in list(self.bad)[:SHOWN_BAD_ROWS]]
        if len(self.bad) > SHOWN_BAD_ROWS:
            lines.append(f"  ... all are listed in {self._listing}")
        text = f"{len(self.bad)} of {len(self.rows)} rows in {self.key} are bad:\n"
        text += "\n".join(lines)
        if len(self.bad) == len(self.rows):
            raise UserError(text)
        if self.settings.on_bad_row == "error":
            raise UserError(f"{text}\nMend them, or set data.on_bad_row=skip.")
        warn(f"{text}\nThey are skipped.")

    def reject(self, index: int, error: BadRow) -> None:
        """For a row found bad during the run."""
        if index not in self.bad:
            self._record(index, error)
            if self.settings.on_bad_row == "error" or len(self.bad) == len(self.rows):
                self.settle_bad_rows()
            warn(f"Skipping {self.rows.where(index)} of {self.key}: {error}")

    def recheck(self, encoder: PromptEncoder, indices: Iterable[int]) -> None:
        """For rows that were bad before a resume, and may have been mended."""
        for index in indices:
            try:
                encoder.encode(self.rows[index])
            except BadRow as error:
                self.reject(index, error)

    def _record(self, index: int, error: BadRow) -> None:
        self.bad[index] = str(error)
        line = {"row": index, "where": self.rows.where(index), "cause": str(error)}
        write_lines(self._listing, [line], "a")

    def _count(self, row: Row) -> None:
        name = modality(row)
        self.modalities[name] += 1
        self.answered += row.answer is not None
        self.sources.add(self.rows.source_of(row.index, row.columns))
        if self.modalities[name] <= 2:
            self.examples.setdefault(name, []).append(row.index)
        for kind, items in (("image", row.images), ("video", row.videos)):
            self.most_media[kind] = max(self.most_media[kind], len(items))


def _digests(row: Row) -> tuple[int, int]:
    sources = [video.source for video in row.videos]
    frames = [frame for s in sources for frame in (s if isinstance(s, list) else [s])]
    problem = zlib.crc32(ascii(row.prompt).encode())
    for item in (*row.images, *frames):
        if isinstance(item, str):  # By name and size, since its folder may have moved.
            size = os.path.isfile(item) and os.path.getsize(item)  # noqa: PTH113, PTH202 (or a URL)
            item = ascii((Path(item).name, size)).encode()
        problem = zlib.crc32(item if isinstance(item, bytes) else item.tobytes(), problem)
    return problem, zlib.crc32(ascii((row.messages, row.columns)).encode(), problem)


def modality(row: Row) -> str:
    images = ["image" if len(row.images) == 1 else "multi-image"] if row.images else []
    return "+".join(images + ["video"] * bool(row.videos)) or "text"
