"""What runs inside a process for `async` rewards: many calls at once, on one event loop."""

import asyncio
import importlib
import math
import pickle
import time
import traceback
from multiprocessing.connection import Connection

from rlvlm.errors import UserError
from rlvlm.rewards.conventions import Caller, RewardRequest
from rlvlm.rewards.judge import Judge
from rlvlm.rewards.loading import JUDGE
from rlvlm.rewards.scores import Failure, Reply
from rlvlm.rewards.watching import Signs
from rlvlm.workers.hosting.inside import Surroundings
from rlvlm.workers.rewards import worker

#: While there are calls, the driver hears from the loop about this often.
TICK_S = 0.25


def serve(connection: Connection, given: Surroundings, functions: bytes, slots: int) -> None:
    """A message to the driver is a call's number and its answer, or None as a sign of life."""
    worker.start(given, functions)
    try:
        worker.loaded()[2].run_until_complete(_Loop(connection, slots).run())
    except UserError as error:
        connection.send(error)


class _Loop:
    def __init__(self, connection: Connection, slots: int) -> None:
        self.connection, self.slots = connection, asyncio.Semaphore(slots)
        self.rewards, self.callers, self.loop = worker.loaded()
        self.tasks: set[asyncio.Task] = set()
        self.closed, self.last_sign = asyncio.Event(), -math.inf

    async def run(self) -> None:
        if any(reward.source == JUDGE for reward in self.rewards):
            importlib.import_module("openai.resources.chat")  # Or the first step would wait for it.
        self.loop.add_reader(self.connection.fileno(), self._receive)
        self._show_life()
        await self.closed.wait()

    def _receive(self) -> None:
        try:
            task = self.loop.create_task(self._take(self.connection.recv_bytes()))
        except (EOFError, OSError):
            self.closed.set()
            return
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _take(self, message: bytes) -> None:
        try:
            await self._answer(*pickle.loads(message))
        except Exception:  # The driver notices an ended process at once, but not a lost answer.
            traceback.print_exc()
            self.closed.set()

    async def _answer(
        self, number: int, index: int, convention: str, group: RewardRequest, limit: float
    ) -> None:
        caller = self.callers[index]
        if self.rewards[index].is_independent:
            singles = [group.select([i]) for i in range(len(group.completions))]
            each = await asyncio.gather(
                *(self._timed(caller, convention, g, limit) for g in singles)
            )
            reply: Reply = [own if isinstance(own, Failure) else own[0] for own, _ in each]
            worked = [taken for own, taken in each if not isinstance(own, Failure)]
            seconds = max(worked or [taken for _, taken in each])
        else:
            reply, seconds = await self._timed(caller, convention, group, limit)
        self.connection.send((number, (reply, Signs(), seconds)))

    async def _timed(
        self, caller: Caller, convention: str, group: RewardRequest, limit: float
    ) -> tuple[Reply, float]:
        """Ticks are counted, not seconds, so a call is not blamed while another blocks the loop.

        A judge's count starts again while its server is busy, since the call may be in a queue.
        """
        async with self.slots:
            start, ticks = time.monotonic(), math.ceil(limit / TICK_S)
            task = self.loop.create_task(self._call(caller, convention, group))
            left = ticks
            while left:
                self._show_life()
                tick_start = time.monotonic()
                if (await asyncio.wait([task], timeout=limit / ticks))[0]:
                    return task.result(), time.monotonic() - start
                left -= 1
                if isinstance(caller, Judge) and caller.throttle(group).busy_until > tick_start:
                    left = ticks
            task.cancel()
            advice = "reward.timeout_s; for a server that is overloaded, lower reward.concurrency"
            return Failure(f"no result after {limit:g} s ({advice})", timed_out=True), limit

    async def _call(self, caller: Caller, convention: str, group: RewardRequest) -> Reply:
        try:
            if not isinstance(caller, Judge):  # One of its threads may be importing numpy.
                worker.seed(group)
            return await caller.call_async(convention, group)
        except BaseException as error:  # Also sys.exit(), which would end every other call.
            return worker.failure(error)
        finally:
            self._show_life()

    def _show_life(self) -> None:
        if (now := time.monotonic()) > self.last_sign + TICK_S / 2:
            self.last_sign = now
            self.connection.send(None)
