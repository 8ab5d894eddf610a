"""Tells a resumed run how its rows, code and other files differ from those of its checkpoint."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.sources.prompts import row_order
from rlvlm.trainer.storage.checkpoint_format import State

FILE = "inputs.npz"


class StoredInputs(NamedTuple):
    #: As in `Inputs`.
    code: dict[str, str]
    others: dict[str, str]
    #: The rows' digests, for `data.train` and `data.val`.
    rows: dict[str, np.ndarray]


def record_inputs(folder: Path, inputs: Inputs) -> None:
    digests = {key: dataset.digests for key, dataset in inputs.data.items()}
    code, others = json.dumps(inputs.code), json.dumps(inputs.graders | inputs.training)
    np.savez(folder / FILE, allow_pickle=False, rewards=code, others=others, **digests)
    inputs.scanner.cache.write(folder)


def read_inputs(folder: Path) -> StoredInputs | None:
    """A stored checkpoint may lack the file, or its `others`."""
    try:
        with np.load(folder / FILE) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, BadZipFile):
        return None
    code, others = (json.loads(str(arrays.pop(name, "{}"))) for name in ("rewards", "others"))
    return StoredInputs(code, others, arrays)


def drift(folder: Path, state: State, inputs: Inputs) -> Iterator[str]:
    if (earlier := read_inputs(folder)) is None:
        data = inputs.data.get("data.train")
        if data and state.rows != (rows := len(data.rows)):
            sizes = f"data.train had {state.rows} rows and now has {rows}."
            yield f"{sizes} Some rows may repeat or be skipped."
        return
    for name, digest in earlier.code.items():
        if inputs.code.get(name, digest) != digest:
            yield f"the code of {name}. The new version is used from here on."
    for name, digest in earlier.others.items():
        if (inputs.graders | inputs.training).get(name, digest) != digest:
            yield f"{name}. The new version is used from here on."
    for key, dataset in inputs.data.items():
        old, new = earlier.rows.get(key, dataset.digests), dataset.digests
        if not np.array_equal(old, new):
            fresh = (Counter(new[:, 1].tolist()) - Counter(old[:, 1].tolist())).total()
            text = (
                f"{key} had {len(old)} rows and now has {len(new)}, {fresh} of them new or edited."
            )
            yield f"{text} {_fate(state, old[:, 0], new[:, 0])}" if key == "data.train" else text


def _fate(state: State, old: np.ndarray, new: np.ndarray) -> str:
    """`old` and `new` identify each row's problem."""
    if state.settings["data"].get("weights"):
        return "Some rows of an entry that changed may repeat or be skipped."
    epoch, used = divmod(state.position, state.rows)
    seed = state.settings["trainer"]["seed"] if state.settings["data"]["shuffle"] else None

    def in_order(problems: np.ndarray) -> list[int]:
        order = row_order(len(problems), epoch + 1, seed)
        return [problems[row] for _, row in itertools.islice(order, epoch * len(problems), None)]

    trained, now = Counter(in_order(old)[:used]), in_order(new)
    passed, coming = Counter(now[:used]), Counter(now[used:])
    repeated, skipped = ((trained - passed) & coming).total(), (passed - trained).total()
    if not repeated and not skipped:
        return "No row will repeat or be skipped."
    return f"In this epoch, {repeated} rows will repeat and {skipped} will be skipped."
