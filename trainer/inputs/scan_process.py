"""A process that helps with the scan. It imports torch only once its guard has started."""

import os
import pickle
import time
from functools import cache, partial
from typing import Any

from rlvlm.workers.hosting.family import start_guard

_given: list[bytes] = []


def start(given: bytes) -> None:
    start_guard(None)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    _given.append(given)


def load() -> None:
    _examiner()


def examine_all(task: bytes) -> tuple[list, float]:
    """The findings, and the seconds for each. pebble would unpickle `task` under a shared lock."""
    examine, (reader, rows) = _examiner(), pickle.loads(task)
    began = time.monotonic()
    found = [examine(partial(reader.row, i, pickled), deadline=end) for i, pickled, end in rows]
    return found, (time.monotonic() - began) / len(rows)


@cache
def _examiner() -> Any:
    from rlvlm.chat.demonstrations import row_encoder
    from rlvlm.models.spec import ModelSpec
    from rlvlm.trainer.inputs.findings import examine

    settings, catalogue, options = pickle.loads(_given[0])
    encoder = row_encoder(settings, ModelSpec(settings.model), catalogue)
    return partial(examine, encoder=encoder, **options)
