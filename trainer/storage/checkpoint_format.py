"""One checkpoint on disk: `actor/` holds the engine's files, and `state.json` the driver's state.

What a user's own loop or callbacks have to keep is in `loop_state.pkl`.
"""

import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from rlvlm.checksums import checksums
from rlvlm.errors import UserError

FORMAT_VERSION = 2
LOOP_STATE = "loop_state.pkl"
#: New `data.weights`, in order, each after the position in the data from which it applies.
WeightChanges = tuple[tuple[int, list[float]], ...]
#: Gives the checksums of those files in a folder.
Measure = Callable[[Path, list[str]], dict[str, int]]


class Damaged(UserError):
    """The checkpoint's files are not what was saved."""


@dataclass(frozen=True)
class Progress:
    """Seeds and the learning rate follow from the step, so this is all of the driver's state."""

    step: int
    #: How many rows of the run's order are used up.
    position: int
    source_state: str = ""


@dataclass(frozen=True, kw_only=True)
class State(Progress):
    #: The training set's size, and those of its rows that were found bad.
    rows: int
    bad_rows: list[int]
    #: The starting model's fingerprint.
    model: str
    dtype: str
    settings: dict[str, Any]
    #: The CRC-32 of each file in `actor/`.
    files: dict[str, int]

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION} | asdict(self)
        (folder / "state.json").write_text(json.dumps(fields, indent=1))


@dataclass(frozen=True)
class LoopState:
    """What a user's own loop or callbacks had decided by the end of a step."""

    #: `session.state`.
    pickled: bytes = b""
    #: From `session.set_weights`.
    weights: WeightChanges = ()
    #: Whether the step was saved before its callbacks had run, so that a resume must call them.
    callbacks_due: bool = False
    #: Whether `session.stop()` has made it the last step.
    is_stopped: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / LOOP_STATE
        with unpickling(path):
            return cls(**pickle.loads(path.read_bytes())) if path.exists() else cls()

    def encoded(self) -> bytes:
        return pickle.dumps(asdict(self))


@contextmanager
def unpickling(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It may raise anything.
        raise UserError(f"{path} can't be read: {type(error).__name__}: {error}") from error


def moved_position(position: int, earlier: int, rows: int) -> int:
    """The same epoch and the same place in it, in a set of `earlier` rows that now has `rows`."""
    if not earlier:  # A user's own loop, which had no data.train.
        return 0
    epoch, used = divmod(position, earlier)
    return epoch * rows + min(used, rows)


def saved(run: Path) -> list[Path]:
    """A run's checkpoints, the newest first."""
    found = [path for path in (run / "checkpoints").glob("step_*") if path.name[5:].isdigit()]
    return sorted(found, key=lambda path: -int(path.name[5:]))


def read_state(folder: Path) -> State:
    try:
        fields = json.loads((folder / "state.json").read_bytes())
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"The checkpoint {folder} has format {version}, and this rlvlm reads up to "
                f"{FORMAT_VERSION}. Upgrade rlvlm."
            )
        return State(**fields)
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"The checkpoint {folder} has no readable state.json.") from error


def verify(folder: Path, state: State, measure: Measure = checksums) -> None:
    present = [name for name in state.files if (folder / "actor" / name).is_file()]
    found = measure(folder / "actor", present)
    for name, expected in state.files.items():
        if found.get(name) != expected:
            harm = "has changed since it was saved" if name in found else "is missing"
            raise Damaged(f"The checkpoint {folder} is damaged: actor/{name} {harm}.")
