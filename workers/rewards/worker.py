"""What runs inside a reward process."""

import asyncio
import multiprocessing
import os
import pickle
import random
import signal
import sys
import time
import traceback
import zlib
from pathlib import Path

from rlvlm.compat.cloudpickle import let_pools_send_copies
from rlvlm.compat.swift import stand_in_for_swift
from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources, digest, is_library, read_sources
from rlvlm.rewards.building import build
from rlvlm.rewards.conventions import Caller, RewardRequest
from rlvlm.rewards.loading import Reward
from rlvlm.rewards.scores import Failure, Reply
from rlvlm.rewards.watching import Answer, watched
from rlvlm.workers.rewards.family import start_guard

MOMENT_S = 0.02
_SOURCES = "RLVLM_REWARD_SOURCES"
_loaded: tuple[list[Reward], list[Caller], asyncio.AbstractEventLoop] | UserError


def start(
    folder: Path, directory: Path, path: list[str], functions: bytes, sources: Sources
) -> None:
    """Loads the functions, so that imports count against no deadline."""
    global _loaded
    folder.mkdir(mode=0o700, exist_ok=True)  # In a long run, the system may have cleared it.
    printed = os.open(folder / "printed", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream, target in enumerate((os.open(os.devnull, os.O_RDONLY), printed, printed)):
        os.dup2(target, stream)
    start_guard(folder)
    # The functions get a process like any other, without what pebble and loky have set for theirs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.set_start_method(None, force=True)
    del sys.argv[1:], os.environ["PYTHONSAFEPATH"]
    os.chdir(directory)
    sys.path[:] = path
    # A pool that a function spawns runs this module as its main one: see the last lines.
    sys.modules["__main__"].__spec__ = __spec__
    os.environ[_SOURCES] = str(folder / "sources")
    Path(os.environ[_SOURCES]).write_bytes(pickle.dumps(sources))
    _prepare()
    loop = asyncio.new_event_loop()  # Reused, since an async client binds to its first loop.
    asyncio.set_event_loop(loop)
    try:
        rewards, kwargs = pickle.loads(functions)
        _loaded = rewards, build(rewards, kwargs), loop
    except UserError as error:
        _loaded = error
    except BaseException as error:
        cause = _explain(error).cause
        _loaded = UserError(f"reward.functions: loading them in a separate process failed: {cause}")


def describe() -> tuple[list[Reward], Sources]:
    """The sources are read again, because a file may have added a folder to sys.path."""
    if isinstance(_loaded, UserError):
        raise _loaded
    rewards = _loaded[0]
    every: Sources = {}
    for module in {reward.module or reward.home for reward in rewards} - {""}:
        every |= (sources := files.as_kept(read_sources(module)))
        for reward in rewards:
            if (reward.module or reward.home) == module:
                reward.digest = digest(sources)
    return rewards, every


def call(index: int, pickled: bytes) -> list[Answer]:
    """Makes the first call, and the others until a moment has passed."""
    if isinstance(_loaded, UserError):
        raise _loaded
    _, callers, loop = _loaded
    answers: list[Answer] = []
    end = time.monotonic() + MOMENT_S
    for convention, form, request in pickle.loads(pickled):
        start = time.monotonic()
        if answers and start > end:
            break
        _seed(request)
        asyncio.set_event_loop(loop)
        with watched(form, convention, request) as (group, message, signs):
            try:
                reply: Reply = callers[index].call(convention, group, loop, message)
            except BaseException as error:  # sys.exit() and math-verify's timeout are no Exception.
                reply = _explain(error)
        answers.append((reply, signs, time.monotonic() - start))
    return answers


def _seed(group: RewardRequest) -> None:
    """A function that draws random numbers gives the same scores in whichever process."""
    seed = zlib.crc32(ascii((group.row, group.completions)).encode())
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _explain(error: BaseException) -> Failure:
    ours = {Path(f.__code__.co_filename).parent for f in (call, build, stand_in_for_swift)}
    frames: list[traceback.FrameSummary] = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if Path(frame.filename).parent not in ours]
    frames = [frame for frame in frames if not is_library(frame.filename)] or frames
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    cause = f"{type(error).__name__}{place}: {' '.join(str(error).split()):.200}"
    outside = isinstance(error, OSError) or not isinstance(error, Exception)
    return Failure(cause, may_be_form=not outside)


def _prepare() -> None:
    files.keep(pickle.loads(Path(os.environ[_SOURCES]).read_bytes()))
    let_pools_send_copies()
    stand_in_for_swift()


if __name__ == "__mp_main__":
    _prepare()
