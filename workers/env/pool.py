"""The environment processes, as the driver sees them."""

import itertools
import multiprocessing
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

import cloudpickle

from rlvlm.env.catalogue import Catalogue
from rlvlm.env.loading import FromPython, list_code
from rlvlm.env.runner import EnvRunner
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.plugins.sources import Sources, digest, read_sources, with_neighbours
from rlvlm.rewards.scores import Failure
from rlvlm.settings import Settings
from rlvlm.workers.env.server import GRACE_S, Death, allow_many_files, serve
from rlvlm.workers.hosting.outside import LOAD_TIMEOUT_S, FreshProcess, Home


class EnvProcess:
    """One child of the server. It takes one call at a time."""

    def __init__(self, connection: Connection, stop: Callable[[], None]) -> None:
        self._connection, self._stop, self._greeted = connection, stop, False
        self.alive = True

    def ask(self, method: Callable[..., Any], args: tuple, timeout_s: float) -> Any:
        """What that method of its `EnvRunner` gives, or a Failure."""
        try:
            if not self._greeted:  # The wait for a fork counts against no deadline.
                self._receive(LOAD_TIMEOUT_S)
                self._greeted = True
            self._connection.send_bytes(cloudpickle.dumps((method.__name__, args)))
            return self._receive(timeout_s)
        except TimeoutError:
            self.stop()
            return Failure(f"no result after {timeout_s:g} s (env.timeout_s)", timed_out=True)
        except Exception as error:  # A message that a death cut short may raise anything.
            self.stop()
            return Failure(f"its process died{error if isinstance(error, _Died) else ''}")

    def is_waiting(self) -> bool:
        """For an idle one, any message is news of its death."""
        return self.alive and not self._connection.poll()

    def stop(self) -> None:
        """Breaks into its call, and closes its environment. It is killed if that takes long."""
        if self.alive:
            self.alive = False
            self._stop()

    def _receive(self, timeout_s: float) -> Any:
        if not self._connection.poll(timeout_s):
            raise TimeoutError
        if isinstance(reply := self._connection.recv(), Death):
            raise _Died(f" with exit code {reply.exit_code}")
        return reply


class _Died(Exception):
    pass


class Environments(AbstractContextManager):
    def __init__(self, settings: Settings, spec: ModelSpec, given: FromPython) -> None:
        """Loads the user's code, and raises UserError for a mistake in it."""
        self.settings, self.spec, self._data = settings.env, spec, settings.data
        #: Whether a reward function reads the finished environments.
        self.keeps_copies = False
        self.is_first_step = True
        self._code, self._sources = list_code(settings.env, given), Sources()
        for module in self._code.modules:
            self._sources |= with_neighbours(read_sources(module))
        self._home = Home(self._sources, "tools and environments")
        # A thread only waits for the process that its episode has borrowed.
        self._threads = ThreadPoolExecutor(self.settings.concurrency, thread_name_prefix="env")
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._idle: list[EnvProcess] = []
        self._server: FreshProcess | None = None
        allow_many_files()
        try:
            #: Of the user's source, if it is in files.
            self.digest = digest(found) if (found := self._start()) else None
            process = self.borrow()
            self.catalogue: Catalogue = self._loaded(
                process.ask(EnvRunner.describe, (), LOAD_TIMEOUT_S)
            )
            process.stop()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()

    def borrow(self) -> EnvProcess:
        while self._idle:
            if (process := self._idle.pop()).is_waiting():
                return process
        if not (self._server and self._server.is_alive()):
            self._start()
        (ours, theirs), number = multiprocessing.Pipe(), next(self._numbers)
        with theirs:
            self._order("fork", number, theirs)
        return EnvProcess(ours, lambda: self._order("stop", number))

    def give_back(self, process: EnvProcess) -> None:
        if process.alive:
            self._idle.append(process)

    def submit(self, process: EnvProcess, method: Callable[..., Any], *args: Any) -> Future:
        return self._threads.submit(process.ask, method, args, self.settings.timeout_s)

    def show_printed(self) -> None:
        sys.stdout.write(self._home.take_printed())

    def close(self) -> None:
        """Returns once every environment has been closed, or killed."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._end_server()
        self.show_printed()
        self._home.close()

    def _start(self) -> Sources:
        self._end_server()
        self._control, theirs = multiprocessing.Pipe()
        given = theirs, self._home.surroundings, self._code, self._data
        server = FreshProcess(target=serve, args=given)
        with theirs:
            server.start()
        self._server, reply = server, Failure("its process died")
        if not wait([self._control, server.sentinel], LOAD_TIMEOUT_S):
            reply = Failure(f"it took over {LOAD_TIMEOUT_S} s")
        with suppress(EOFError, OSError):
            reply = self._control.recv() if self._control.poll() else reply
        self._sources |= (found := self._loaded(reply))
        return found

    def _loaded(self, reply: Any) -> Any:
        if not isinstance(reply, Failure):
            return reply
        ours = reply.cause.startswith(("env.", "The tool "))
        start = "" if ours else "Loading env.tools and env.factory failed: "
        raise UserError(f"{start}{reply.cause}\n{self._home.take_printed()[-1000:]}".strip())

    def _order(self, order: str, number: int, socket: Connection | None = None) -> None:
        """If the server has died, the child's socket closes, which fails its episode."""
        with self._lock, suppress(OSError):
            self._control.send((order, number))
            if socket:
                send_handle(self._control, socket.fileno(), 0)

    def _end_server(self) -> None:
        if server := self._server:
            with self._lock:
                self._server = None
                self._control.close()
            try:
                server.join(GRACE_S + 1)
            finally:
                server.terminate()
