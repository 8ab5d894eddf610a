"""The pool of processes in which all of users' code runs, on the node where it is made.

It knows nothing of rewards or environments. Its owner gives it a function that loads the code in a
process, and then calls other functions there.
"""

import asyncio
import resource
import tempfile
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlvlm.errors import UserError
from rlvlm.redaction import redact
from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.user_code.deadline import ProcessTree
from rlvlm.workers.user_code.keeper import GRACE_S
from rlvlm.workers.user_code.process import ProcessFailed, UserProcess
from rlvlm.workers.user_code.surroundings import Surroundings

LOAD_TIMEOUT_S = 600
#: How long a process may be idle, when there are more idle ones than the pool keeps.
IDLE_S = 5.0
_MOST_PRINTED_BYTES = 100_000


class ProcessPool:
    def __init__(
        self,
        name: str,
        surroundings: Surroundings,
        load: Callable[[], Any],
        most_idle: int,
        forks: bool = False,
    ) -> None:
        """`name` says in messages what it runs.

        With `forks`, one process loads the code and the others are forks of it, which start in
        milliseconds. Otherwise each loads it, so that threads and CUDA from its import work.
        """
        self.name, self.surroundings = name, surroundings
        self._load, self._most_idle, self._forks = load, most_idle, forks
        self._scratch = tempfile.TemporaryDirectory(prefix="rlvlm-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        self._printed = (self.folder / "printed").open("a+b", buffering=0)
        self._printed_read = 0
        #: What `load` gave, once a process has started.
        self.loaded: Any = None
        self._processes: set[UserProcess] = set()
        #: Each with the timer that may stop it. The last is used first.
        self._idle: dict[UserProcess, asyncio.TimerHandle] = {}
        self._shared: dict[Hashable, asyncio.Task[UserProcess]] = {}
        self._tree, self._is_closed = ProcessTree(), False
        _allow_many_files()

    async def call(
        self, function: Callable[..., Any], args: Sequence[Any] = (), timeout_s: float | None = None
    ) -> Any:
        """Runs the function in a process that does nothing else meanwhile."""
        process = await self.take()
        try:
            return await process.call(function, args, timeout_s)
        finally:
            self.give_back(process)

    async def take(self) -> UserProcess:
        """An idle process, or else a new one. It is the caller's until it is given back."""
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.is_alive:
                return process
        return await self._fork() if self._forks else await self._spawn()

    def give_back(self, process: UserProcess, reuse: bool = True) -> None:
        if reuse and process.is_idle and not self._is_closed:
            self._idle[process] = asyncio.get_running_loop().call_later(IDLE_S, self._trim, process)
        else:
            process.stop()

    async def shared(self, key: Hashable) -> UserProcess:
        """The process that everyone with this key calls. One that has ended is replaced."""
        return await asyncio.shield(self.start_shared(key))

    def start_shared(self, key: Hashable) -> asyncio.Task[UserProcess]:
        task = self._shared.get(key)
        if task is None or (task.done() and (task.exception() or not task.result().is_alive)):
            task = self._shared[key] = asyncio.create_task(self._spawn())
        return task

    def take_printed(self) -> str:
        """What the processes have printed since the last time."""
        self._printed.seek(self._printed_read)
        printed = self._printed.read(_MOST_PRINTED_BYTES + 1)
        self._printed_read += len(printed)
        if len(printed) > _MOST_PRINTED_BYTES:
            printed += f"\n[more output from {self.name} was left out]\n".encode()
        if self._printed_read > _MOST_PRINTED_BYTES:  # Seldom, since it can lose a new line.
            self._printed_read = self._printed.truncate(0)
        return redact(printed.decode(errors="replace")) if printed else ""

    async def close(self) -> str:
        """Returns once every process has ended, with what they still printed."""
        if self._is_closed:
            return ""
        self._is_closed = True
        await cancel(self._shared.values())
        for timer in self._idle.values():
            timer.cancel()
        for process in self._processes:
            process.stop()
        if self._processes:
            await asyncio.wait([process.ended for process in self._processes], timeout=3 * GRACE_S)
        with self._printed, self._scratch:
            return self.take_printed()

    def _trim(self, process: UserProcess) -> None:
        if len(self._idle) > self._most_idle:
            del self._idle[process]
            process.stop()

    async def _spawn(self) -> UserProcess:
        self._require_open()
        process = self._track(UserProcess.spawn(self.folder, self._printed, self._tree))
        try:
            await process.call(self.surroundings.enter, [self.folder], LOAD_TIMEOUT_S)
            self.loaded = await process.call(self._load, (), LOAD_TIMEOUT_S)
        except ProcessFailed as failure:
            printed = self.take_printed()[-1000:]
            raise UserError(f"Loading {self.name} failed: {failure}\n{printed}".strip()) from None
        except BaseException:
            process.stop()
            raise
        return process

    async def _fork(self) -> UserProcess:
        self._require_open()
        try:
            return self._track(await (await self.shared("fork server")).fork())
        except ProcessFailed:  # The fork server was killed since it was last used.
            return self._track(await (await self.shared("fork server")).fork())

    def _track(self, process: UserProcess) -> UserProcess:
        self._processes.add(process)
        process.ended.add_done_callback(lambda _: self._processes.discard(process))
        if self._is_closed:
            process.stop()
        return process

    def _require_open(self) -> None:
        if self._is_closed:
            raise RuntimeError(f"The pool of {self.name} is closed.")


def _allow_many_files() -> None:
    """Each process takes two sockets, and the usual limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
