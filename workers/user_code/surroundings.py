"""Makes a new process like the user's own script, and says where in the user's code it failed."""

import os
import pickle
import sys
import threading
import traceback
from bdb import BdbQuit
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlvlm.compat.cloudpickle import let_pools_send_copies
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources, is_library
from rlvlm.redaction import redact
from rlvlm.rewards.results import Failure
from rlvlm.rewards.swift import stand_in_for_swift
from rlvlm.workers.runtime.sockets import shorten_temporary_folders

TRACEBACK_CHARACTERS = 8000
_SOURCES_FILE = "RLVLM_SOURCES_FILE"
#: In `rlvlm play`, that ends the command. Elsewhere a debugger quits for want of a terminal.
debugger_quit = threading.Event()
_PACKAGE = Path(files.__file__).parents[1]


@dataclass
class Surroundings:
    """Made in the driver. With it, a process on any node imports what the driver's would."""

    #: The user's files, as the run found them.
    sources: Sources
    working_folder: Path = field(default_factory=Path.cwd)
    import_path: list[str] = field(default_factory=lambda: [*sys.path])

    def enter(self, scratch: Path) -> None:
        with suppress(OSError):  # Another node may lack it.
            os.chdir(self.working_folder)
        shorten_temporary_folders()
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        # A pool that the user's code spawns runs this module as its main one: see the last lines.
        sys.modules["__main__"].__spec__ = __spec__
        scratch.mkdir(mode=0o700, exist_ok=True)  # In a long run, the system may have cleared it.
        sources_file = scratch / f"sources-{os.getpid()}"
        sources_file.write_bytes(pickle.dumps(self.sources))
        os.environ[_SOURCES_FILE] = str(sources_file)
        _prepare_imports()


def explain(error: BaseException) -> Failure:
    """Names the last line of the user's own code that the error passed through."""
    frames: list[traceback.FrameSummary] = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if _PACKAGE not in Path(frame.filename).parents]
    frames = [frame for frame in frames if not is_library(frame.filename)] or frames
    frames = [frame for frame in frames if not frame.filename.endswith("/contextlib.py")]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    message = " ".join(redact(str(error)).split())
    if isinstance(error, BdbQuit):
        debugger_quit.set()
        message = "breakpoint() works only in `rlvlm play`"
    return Failure(f"{type(error).__name__}{place}: {message:.200}", traceback=_traceback(error))


def _traceback(error: BaseException) -> str:
    """From the first line that isn't rlvlm's."""
    start = error.__traceback__
    while start and _PACKAGE in Path(start.tb_frame.f_code.co_filename).parents:
        start = start.tb_next
    text = "".join(traceback.format_exception(type(error), error, start))
    if len(text := redact(text)) <= TRACEBACK_CHARACTERS:
        return text
    half = TRACEBACK_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def _prepare_imports() -> None:
    files.keep(pickle.loads(Path(os.environ[_SOURCES_FILE]).read_bytes()))
    let_pools_send_copies()
    stand_in_for_swift()


if __name__ == "__mp_main__":
    _prepare_imports()
