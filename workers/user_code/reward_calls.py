"""What the driver calls in a process that runs reward functions."""

import asyncio
import importlib
import math
import pickle
import random
import sys
import time
import zlib
from functools import cache

from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.calling import user_loop
from rlvlm.plugins.sources import Sources, digest
from rlvlm.rewards import trial
from rlvlm.rewards.building import build
from rlvlm.rewards.conventions import Caller, MakeMessage, RewardRequest
from rlvlm.rewards.judge import Judge, JudgeFailed
from rlvlm.rewards.loading import Reward
from rlvlm.rewards.results import Failure
from rlvlm.rewards.scores import Reply, TimedReply
from rlvlm.workers.user_code.child import HEARTBEAT_S, show_life
from rlvlm.workers.user_code.surroundings import explain

_rewards: list[Reward] = []
_callers: list[Caller] = []


def load(pickled: bytes) -> tuple[list[Reward], Sources]:
    """Imports the functions. Gives what that has shown about each, and their source files."""
    asyncio.set_event_loop(user_loop())
    try:
        _rewards[:], kwargs = pickle.loads(pickled)
        _callers[:] = build(_rewards, kwargs)
    except UserError:
        raise
    except BaseException as error:
        raise UserError(f"Loading reward.functions failed: {explain(error).cause}") from None
    if any(isinstance(caller, Judge) for caller in _callers):
        importlib.import_module("openai.resources.chat")  # Or the first step would wait for it.
    all_sources: Sources = {}
    for reward in _rewards:
        if module := reward.module or reward.home:
            sources = files.kept_sources([module])
            reward.digest = digest(sources)
            all_sources |= sources
    return _rewards, all_sources


def score(index: int, convention: str, request: RewardRequest) -> TimedReply:
    """Calls the function with that index, and nothing else meanwhile."""
    start = time.monotonic()
    reply = _call(index, convention, request)
    return reply, time.monotonic() - start


def try_form(index: int, convention: str, request: RewardRequest) -> trial.Attempt:
    return trial.observe(lambda make_message: _call(index, convention, request, make_message))


async def score_async(
    index: int, convention: str, request: RewardRequest, timeout_s: float, concurrency: int
) -> TimedReply:
    """Calls an `async` function, beside up to `concurrency` other calls in this process."""

    async def call(completions: RewardRequest) -> TimedReply:
        async with _semaphore(concurrency):
            return await _call_in_time(_callers[index], convention, completions, timeout_s)

    if not _rewards[index].is_independent:
        return await call(request)
    singles = [request.select([number]) for number in range(len(request.completions))]
    replies = await asyncio.gather(*map(call, singles))
    outcomes = [reply if isinstance(reply, Failure) else reply[0] for reply, _ in replies]
    worked = [seconds for reply, seconds in replies if not isinstance(reply, Failure)]
    return outcomes, max(worked or [seconds for _, seconds in replies])


def _call(
    index: int, convention: str, request: RewardRequest, make_message: MakeMessage = dict
) -> Reply:
    _seed(request)
    asyncio.set_event_loop(user_loop())  # The function may have run a loop of its own last time.
    try:
        return _callers[index].call(convention, request, user_loop(), make_message)
    except BaseException as error:  # sys.exit() and math-verify's timeout are no Exception.
        return _failure(error)


async def _call_in_time(
    caller: Caller, convention: str, request: RewardRequest, timeout_s: float
) -> TimedReply:
    """It counts short waits, not seconds, so a call isn't blamed while another blocks the loop."""
    start, waits = time.monotonic(), math.ceil(timeout_s / HEARTBEAT_S)
    task = asyncio.create_task(_call_async(caller, convention, request))
    waits_left = waits
    while waits_left:
        wait_start = time.monotonic()
        await asyncio.wait([task], timeout=timeout_s / waits)
        if task.done():
            return task.result(), time.monotonic() - start
        waits_left -= 1
        if isinstance(caller, Judge) and caller.throttle(request).busy_until > wait_start:
            waits_left = waits  # Its server is answering others, so this request may be in a queue.
    task.cancel()
    advice = "reward.timeout_s; for a server that is overloaded, lower reward.concurrency"
    return Failure(f"no result after {timeout_s:g} s ({advice})", timed_out=True), timeout_s


async def _call_async(caller: Caller, convention: str, request: RewardRequest) -> Reply:
    show_life()
    try:
        if not isinstance(caller, Judge):  # One of the judge's threads may be importing numpy.
            _seed(request)
        return await caller.call_async(convention, request)
    except BaseException as error:  # Also sys.exit(), which would end every other call.
        return _failure(error)
    finally:
        show_life()


@cache
def _semaphore(concurrency: int) -> asyncio.Semaphore:
    return asyncio.Semaphore(concurrency)


def _failure(error: BaseException) -> Failure:
    return error.failure if isinstance(error, JudgeFailed) else explain(error)


def _seed(request: RewardRequest) -> None:
    """A function that draws random numbers gives the same scores in whichever process."""
    seed = zlib.crc32(ascii((request.row, request.completions)).encode())
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
