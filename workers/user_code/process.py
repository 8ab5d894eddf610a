"""One process of users' code, as the driver sees it."""

import asyncio
import itertools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import cloudpickle

import rlvlm
from rlvlm.workers.user_code import child
from rlvlm.workers.user_code.deadline import PERIODS, ProcessTree, Stopwatch
from rlvlm.workers.user_code.messages import HEADER, HEARTBEAT, framed

# It imports this very copy of rlvlm. With -P, a math.py in the working folder isn't Python's.
_START = (
    f"import sys; sys.path.insert(0, {str(Path(rlvlm.__file__).parents[1])!r}); import rlvlm; "
    f"del sys.path[0]; from {child.__name__} import main; main()"
)
#: The most forks that are asked for at once. A socket's buffer always has room for these.
_FORKS_AT_ONCE = 16
DIED = "its process died"


class ProcessFailed(Exception):
    """The process died, or was stopped because a call ran out of time."""

    def __init__(self, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class UserProcess:
    """Use `spawn` for a new interpreter, and `fork` for a copy of a running one."""

    def __init__(
        self, keeper: int, calls: socket.socket, lifeline: socket.socket, tree: ProcessTree
    ) -> None:
        self.is_alive = True
        self._keeper, self._lifeline, self._tree = keeper, lifeline, tree
        self._writer = asyncio.get_running_loop().create_future()
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._numbers = itertools.count(HEARTBEAT + 1)
        self._messages_heard = 0
        self._handover: socket.socket | None = None
        self._forking = asyncio.Semaphore(_FORKS_AT_ONCE)
        #: Done once the process and all that it started have ended.
        self.ended = asyncio.create_task(self._listen(calls))

    @classmethod
    def spawn(cls, folder: Path, output: IO[bytes], tree: ProcessTree) -> "UserProcess":
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        environment = {"PYTHONHASHSEED": "0"} | dict(os.environ) | {"PYTHONUNBUFFERED": "1"}
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *map(str, descriptors), folder],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            env=environment,
        )
        for end in theirs:
            end.close()
        calls, lifeline, handover = ours
        process = cls(keeper.pid, calls, lifeline, tree)
        process._handover = handover
        process.ended.add_done_callback(lambda _: (keeper.wait(), handover.close()))
        return process

    async def fork(self) -> "UserProcess":
        assert self._handover, "Only a process that was spawned can fork."
        async with self._forking:
            with ExitStack() as on_failure:
                calls, their_calls = socket.socketpair()
                lifeline, their_lifeline = socket.socketpair()
                on_failure.enter_context(calls)
                on_failure.enter_context(lifeline)
                with their_calls, their_lifeline, suppress(OSError):  # The call finds it dead.
                    descriptors = [their_calls.fileno(), their_lifeline.fileno()]
                    socket.send_fds(self._handover, [b"."], descriptors)
                keeper = await self.call(child.fork)
                on_failure.pop_all()
        return UserProcess(keeper, calls, lifeline, self._tree)

    @property
    def is_idle(self) -> bool:
        return self.is_alive and not self._answers

    async def call(
        self, function: Callable[..., Any], args: Sequence[Any] = (), timeout_s: float | None = None
    ) -> Any:
        """Runs the function in the process. Raises its exception, or ProcessFailed.

        For an `async` function, `timeout_s` limits only how long its event loop may be blocked.
        """
        pickled = cloudpickle.dumps((function, args))
        writer = (
            self._writer.result() if self._writer.done() else await asyncio.shield(self._writer)
        )
        if not self.is_alive:
            raise ProcessFailed(DIED)
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        writer.write(framed(number, pickled))
        try:
            if timeout_s is not None:
                await self._limit(answer, timeout_s)
            result, error = pickle.loads(await answer)
        finally:
            answer.cancel()
        if error:
            raise error
        return result

    def stop(self) -> None:
        """Asks the keeper to end it, and does not wait."""
        if self.is_alive:
            self.is_alive = False
            with suppress(OSError):
                self._lifeline.send(b".")

    async def spend(self, seconds: float) -> None:
        """Returns once it has had so much time, not counting its waits for a core."""
        stopwatch, period_s = Stopwatch(self._keeper, self._tree), seconds / PERIODS
        while stopwatch.seconds < seconds - period_s / 2:
            await asyncio.sleep(period_s)
            await stopwatch.count(period_s)

    async def _limit(self, answer: asyncio.Future[bytes], timeout_s: float) -> None:
        stopwatch, period_s = Stopwatch(self._keeper, self._tree), timeout_s / PERIODS
        while True:
            heard = self._messages_heard
            await asyncio.wait([answer], timeout=period_s)
            if answer.done():
                return
            if self._messages_heard > heard:
                stopwatch.seconds = 0
            else:
                await stopwatch.count(period_s)
            if stopwatch.seconds > timeout_s - period_s / 2 and not answer.done():
                self.stop()
                raise ProcessFailed(f"no result after {timeout_s:g} s", timed_out=True)

    async def _listen(self, calls: socket.socket) -> None:
        """Hands each answer to its call. When the process has gone, fails the other calls."""
        reader, writer = await asyncio.open_connection(sock=calls)
        self._writer.set_result(writer)
        with suppress(EOFError, OSError):
            while True:
                number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                pickled = await reader.readexactly(size)
                self._messages_heard += 1
                if (answer := self._answers.pop(number, None)) and not answer.done():
                    answer.set_result(pickled)
        self.stop()  # It may have closed its socket and lived on.
        writer.close()
        exit_code = b""
        with self._lifeline, suppress(OSError):
            self._lifeline.setblocking(False)
            exit_code = await asyncio.get_running_loop().sock_recv(self._lifeline, 16)
        cause = DIED + (f" with exit code {exit_code.decode()}" if exit_code else "")
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(ProcessFailed(cause))
