"""A training or validation set, with what is known about its rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.console import say, warn
from rlvlm.data.entries import entries_of
from rlvlm.data.readers import drawn
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow, UserError
from rlvlm.progress import counting, doing
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.inputs.findings import Finding, modality
from rlvlm.trainer.inputs.scanner import Scanner
from rlvlm.trainer.storage.folder import write_lines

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
        #: Whether it holds only built-in sets, such as `drawn:circles@train`.
        self.is_synthetic = all(
            drawn.is_synthetic(e.path) for e in entries_of(source, settings, key)
        )
        self.key, self.settings, self.supervised = key, settings, supervised
        with doing(f"reading {key}"):
            self.rows = open_rows(source, settings, key, may_be_blank, supervised)
        #: What its rows count under in the metrics, and the first row of each.
        self.sources: dict[str, int] = {}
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

    def scan(
        self, scanner: Scanner, seconds: float, measure: bool = False
    ) -> Iterator[tuple[int, Finding]]:
        """Looks over every row, and tokenises for `seconds`. Yields the good tokenised rows."""
        self._listing.unlink(missing_ok=True)
        tokenised = 0
        with (
            counting(f"checking {self.key}", len(self.rows), "rows") as advance,
            closing(scanner.scan(self.rows, seconds, measure, advance)) as chunks,
        ):
            for start, findings in chunks:
                self.digests[start : start + len(findings)] = [found.digests for found in findings]
                self._record({i: f.cause for i, f in enumerate(findings, start) if f.cause})
                label = self.rows.source_of(start, {})
                for index, found in enumerate(findings, start):
                    tokenised += found.tokenised and tokenised == index
                    if not found.cause:
                        self._count(index, found, label)
                        if found.tokenised:
                            yield index, found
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
            self._record({index: str(error)})
            if self.settings.on_bad_row == "error" or len(self.bad) == len(self.rows):
                self.settle_bad_rows()
            warn(f"Skipping {self.rows.where(index)} of {self.key}: {error}")

    def recheck(self, encoder: PromptEncoder, indices: Iterable[int]) -> None:
        """For rows that were bad before a resume, and may have been mended."""
        for index in (index for index in indices if index not in self.bad):
            try:
                encoder.encode(self.rows[index])
            except BadRow as error:
                self.reject(index, error)

    def _record(self, causes: dict[int, str]) -> None:
        if causes:
            self.bad |= causes
            lines = ({"row": i, "where": self.rows.where(i), "cause": causes[i]} for i in causes)
            write_lines(self._listing, lines, "a")

    def _count(self, index: int, found: Finding, label: str) -> None:
        name = modality(found.images, found.videos)
        self.modalities[name] += 1
        self.answered += found.answered
        self.sources.setdefault(found.source or label, index)
        if self.modalities[name] <= 2:
            self.examples.setdefault(name, []).append(index)
        for kind, count in (("image", found.images), ("video", found.videos)):
            self.most_media[kind] = max(self.most_media[kind], count)
