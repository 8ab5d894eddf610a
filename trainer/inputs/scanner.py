"""Gives every row's finding, in order: the remembered one if it still holds, or else a new one."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.chunks import Chunk
from rlvlm.data.readers.sources import Rows
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.examiners import Examiners, Wanted, Work
from rlvlm.trainer.inputs.findings import Finding, stamp
from rlvlm.trainer.inputs.scan_cache import ScanCache

_OPEN_CHUNKS_EACH = 8


class Scanner:
    def __init__(self, settings: Settings, encoder: PromptEncoder, run: Path) -> None:
        """`settings` are those that `encoder` was made from."""
        self.settings, self.encoder, self.cache = settings, encoder, ScanCache(encoder, run)
        self._home = os.path.expanduser("~/")  # noqa: PTH111 (never raises)

    def scan(
        self, rows: Rows, seconds: float, measure: bool, advance: Callable[[int], None]
    ) -> Generator[tuple[int, list[Finding]], None, None]:
        """Yields each chunk's first index and findings. Rows are tokenised for `seconds`."""
        deadline, opened = time.monotonic() + seconds, deque[tuple[Work, float, list[Finding]]]()
        examiners = Examiners(
            rows, self.settings, self.encoder, advance, measure=measure, home=self._home
        )

        def finish(work: Work, had_s: float, old: list[Finding]) -> tuple[int, list[Finding]]:
            new, chunk = examiners.finish(work), work.chunk
            found = [new.get(chunk.start + i) or old[i] for i in range(len(chunk.pickles))]
            if found != old or had_s < seconds:
                self.cache.keep(chunk.content, measure, max(had_s, seconds), found)
            return chunk.start, found

        with closing(examiners):
            for chunk in rows.chunks():
                had_s, old = self.cache.recall(chunk.content, measure)
                has_more_time = had_s < seconds and time.monotonic() < deadline
                wanted = list(self._wanted(chunk, old, deadline, has_more_time))
                advance(len(chunk.pickles) - len(wanted))
                opened.append((examiners.begin(chunk, wanted), had_s, old))
                most = _OPEN_CHUNKS_EACH * examiners.processes
                while opened and (opened[0][0].is_done() or len(opened) > most):
                    yield finish(*opened.popleft())
            while opened:
                yield finish(*opened.popleft())
        self.cache.prune()

    def _wanted(
        self, chunk: Chunk, old: list[Finding], deadline: float, has_more_time: bool
    ) -> Iterator[Wanted]:
        for index, pickled in enumerate(chunk.pickles, chunk.start):
            found = old[index - chunk.start] if len(old) == len(chunk.pickles) else None
            if found is None or (has_more_time and not found.tokenised):
                yield index, pickled, deadline
            elif found.stamp != stamp(found.files, self._home):
                # A probe may miss what made it bad.
                yield index, pickled, math.inf if found.cause and found.tokenised else deadline
