"""The new process's side: it becomes like the user's own, and says what went wrong there."""

import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from rlvlm.compat.cloudpickle import let_pools_send_copies
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources, is_library
from rlvlm.redaction import redact
from rlvlm.rewards.scores import Failure
from rlvlm.rewards.swift import stand_in_for_swift
from rlvlm.workers.hosting.family import start_guard
from rlvlm.workers.runtime.sockets import shorten_temporary_folders

_SOURCES = "RLVLM_REWARD_SOURCES"
_OURS = Path(files.__file__).parents[1]


@dataclass
class Surroundings:
    folder: Path
    #: The driver's working folder and `sys.path`.
    directory: Path
    path: list[str]
    sources: Sources


def settle(given: Surroundings, grace_s: float = 0) -> None:
    folder = given.folder
    folder.mkdir(mode=0o700, exist_ok=True)  # In a long run, the system may have cleared it.
    printed = os.open(folder / "printed", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream, target in enumerate((os.open(os.devnull, os.O_RDONLY), printed, printed)):
        os.dup2(target, stream)
    start_guard(folder, grace_s)
    # The functions get a process like any other, without what pebble and loky have set for theirs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.set_start_method(None, force=True)
    del sys.argv[1:], os.environ["PYTHONSAFEPATH"]
    os.chdir(given.directory)
    shorten_temporary_folders()
    sys.path[:] = given.path
    # A pool that a function spawns runs this module as its main one: see the last lines.
    sys.modules["__main__"].__spec__ = __spec__
    os.environ[_SOURCES] = str(folder / "sources")
    Path(os.environ[_SOURCES]).write_bytes(pickle.dumps(given.sources))
    _prepare()


def explain(error: BaseException) -> Failure:
    """Names the last line of the user's own code that it passed through."""
    frames: list[traceback.FrameSummary] = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if _OURS not in Path(frame.filename).parents]
    frames = [frame for frame in frames if not is_library(frame.filename)] or frames
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    cause = f"{type(error).__name__}{place}: {' '.join(redact(str(error)).split()):.200}"
    outside = isinstance(error, OSError) or not isinstance(error, Exception)
    return Failure(cause, may_be_form=not outside)


def _prepare() -> None:
    files.keep(pickle.loads(Path(os.environ[_SOURCES]).read_bytes()))
    let_pools_send_copies()
    stand_in_for_swift()


if __name__ == "__mp_main__":
    _prepare()
