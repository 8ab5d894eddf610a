"""What runs inside a reward process."""

import asyncio
import pickle
import random
import sys
import time
import zlib

from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources, digest, read_sources
from rlvlm.rewards.building import build
from rlvlm.rewards.conventions import Caller, RewardRequest
from rlvlm.rewards.judge import JudgeFailed
from rlvlm.rewards.loading import Reward
from rlvlm.rewards.scores import Failure, Reply
from rlvlm.rewards.watching import Answer, watched
from rlvlm.workers.hosting.inside import Surroundings, explain, settle

MOMENT_S = 0.02
Loaded = tuple[list[Reward], list[Caller], asyncio.AbstractEventLoop]
_loaded: Loaded | UserError


def start(surroundings: Surroundings, functions: bytes) -> None:
    """Loads the functions, so that imports count against no deadline."""
    global _loaded
    settle(surroundings)
    loop = asyncio.new_event_loop()  # Reused, since an async client binds to its first loop.
    asyncio.set_event_loop(loop)
    try:
        rewards, kwargs = pickle.loads(functions)
        _loaded = rewards, build(rewards, kwargs), loop
    except UserError as error:
        _loaded = error
    except BaseException as error:
        cause = explain(error).cause
        _loaded = UserError(f"reward.functions: loading them in a separate process failed: {cause}")


def loaded() -> Loaded:
    if isinstance(_loaded, UserError):
        raise _loaded
    return _loaded


def describe() -> tuple[list[Reward], Sources]:
    """The sources are read again, because a file may have added a folder to sys.path."""
    rewards = loaded()[0]
    every: Sources = {}
    for module in {reward.module or reward.home for reward in rewards} - {""}:
        every |= (sources := files.as_kept(read_sources(module)))
        for reward in rewards:
            if (reward.module or reward.home) == module:
                reward.digest = digest(sources)
    return rewards, every


def call(index: int, pickled: bytes) -> list[Answer]:
    """Makes the first call, and the others until a moment has passed."""
    _, callers, loop = loaded()
    answers: list[Answer] = []
    end = time.monotonic() + MOMENT_S
    for convention, form, request in pickle.loads(pickled):
        start = time.monotonic()
        if answers and start > end:
            break
        seed(request)
        asyncio.set_event_loop(loop)
        with watched(form, convention, request) as (group, message, signs):
            try:
                reply: Reply = callers[index].call(convention, group, loop, message)
            except BaseException as error:  # sys.exit() and math-verify's timeout are no Exception.
                reply = failure(error)
        answers.append((reply, signs, time.monotonic() - start))
    return answers


def failure(error: BaseException) -> Failure:
    return error.failure if isinstance(error, JudgeFailed) else explain(error)


def seed(group: RewardRequest) -> None:
    """A function that draws random numbers gives the same scores in whichever process."""
    seed = zlib.crc32(ascii((group.row, group.completions)).encode())
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
