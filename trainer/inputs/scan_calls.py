"""What the driver calls in a process that helps with the scan."""

import os
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

_examine: Callable[..., Any]


def load(pickled: bytes) -> None:
    global _examine
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    # Only now, since torch reads those variables as it is imported.
    from rlvlm.chat.demonstrations import row_encoder
    from rlvlm.models.spec import ModelSpec
    from rlvlm.trainer.inputs.findings import examine

    settings, catalogue, options = pickle.loads(pickled)
    encoder = row_encoder(settings, ModelSpec(settings.model), catalogue)
    _examine = partial(examine, encoder=encoder, **options)


def examine_all(reader: Any, rows: list[tuple[int, bytes, float]]) -> tuple[list, float]:
    """The rows' findings, and the seconds for each."""
    began = time.monotonic()
    found = [_examine(partial(reader.row, i, pickled), deadline=end) for i, pickled, end in rows]
    return found, (time.monotonic() - began) / len(rows)
