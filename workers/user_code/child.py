"""What every process of users' code does: it takes calls from the driver, and answers them.

A plain function runs on the main thread with no event loop running, so signals work in it and it
may start a loop itself. Calls of `async` functions run side by side, on the process's own loop.
"""

import asyncio
import faulthandler
import gc
import inspect
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from rlvlm.plugins.calling import Stop, exit_actions, user_loop
from rlvlm.workers.user_code.keeper import GRACE_S, fork_out_of_rays_reach, fork_under_keeper
from rlvlm.workers.user_code.messages import HEADER, HEARTBEAT, framed

#: While it has `async` calls, the driver hears from a process about this often.
HEARTBEAT_S = 0.25

#: None in the driver, where `rlvlm play` runs the user's code.
_server: "_Server | None" = None
#: The socket on which the driver passes the sockets for each fork.
_handover: socket.socket


def main() -> NoReturn:
    """Starts a process that was spawned. Its arguments are three sockets and the pool's folder."""
    global _handover
    calls, lifeline, handover = map(int, sys.argv[1:4])
    folder = Path(sys.argv[4])
    del sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fork_out_of_rays_reach([calls, lifeline, handover])
    # A little longer than its forks get, since it waits for them.
    fork_under_keeper(lifeline, [calls, handover], GRACE_S + 1, folder)
    faulthandler.enable()
    _handover = socket.socket(fileno=handover)
    _handover.set_inheritable(False)
    os.register_at_fork(after_in_child=lambda: _server.disconnect() if _server else None)
    _serve(calls)


def fork() -> int:
    """Called by the driver: starts a copy of this process. Gives the id of that copy's keeper."""
    _, (calls, lifeline), _, _ = socket.recv_fds(_handover, 1, 2)
    keepers_alive = _prepare_to_fork()
    if keeper := os.fork():
        os.close(calls)
        os.close(lifeline)
        return keeper
    try:
        _handover.close()
        fork_under_keeper(lifeline, [calls], GRACE_S)
        os.close(keepers_alive)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _serve(calls)
    finally:
        os._exit(1)


def before_exit(action: Callable[[], None]) -> None:
    """From now on a stop breaks into the running call, and `action` gets `GRACE_S` to run."""
    if not _server:
        exit_actions.append(action)
        return
    pid = os.getpid()

    def interrupt(*_: object) -> NoReturn:
        if os.getpid() != pid:  # A process that the user's code forked ends as any other would.
            os._exit(128 + signal.SIGTERM)
        raise Stop

    _server.last_action = action
    signal.signal(signal.SIGTERM, interrupt)


def show_life() -> None:
    """Tells the driver that the event loop is not blocked for good."""
    if _server:
        _server.send_heartbeat()


@cache
def _prepare_to_fork() -> int:
    """Gives the end of a pipe that each keeper holds for as long as it lives."""
    gc.freeze()  # Or each fork's collector would touch, and so copy, every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Keepers that end leave no zombies.
    ended, alive = os.pipe()

    def wait_for_the_forks() -> None:
        """This process's keeper would otherwise kill them before their environments have closed."""
        os.close(alive)
        os.read(ended, 1)

    before_exit(wait_for_the_forks)
    return alive


def _serve(calls: int) -> NoReturn:
    global _server
    _server, pid = _Server(calls), os.getpid()
    try:
        try:
            _server.run()
        finally:
            signal.signal(signal.SIGTERM, lambda *_: None)
    finally:
        try:
            if os.getpid() == pid:
                with ExitStack() as afterwards:
                    for action in exit_actions:
                        afterwards.callback(action)
                    _server.last_action()
        finally:
            os._exit(0)


class _Server:
    def __init__(self, calls: int) -> None:
        os.set_inheritable(calls, False)
        os.set_blocking(calls, True)
        self.last_action: Callable[[], None] = lambda: None
        self._calls = calls
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_heartbeat = 0.0

    def run(self) -> NoReturn:
        """Ends with EOFError, when the driver closes the socket."""
        while True:
            if self._tasks:
                user_loop().run_until_complete(self._until_a_call_comes())
            number, size = HEADER.unpack(self._read(HEADER.size))
            self._call(number, self._read(size))

    def disconnect(self) -> None:
        """In a fork. If that got back to `run`, it would take the calls meant for its parent."""
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, self._calls, inheritable=False)
        os.close(nothing)

    def send_heartbeat(self) -> None:
        if (now := time.monotonic()) > self._last_heartbeat + HEARTBEAT_S / 2:
            self._last_heartbeat = now
            self._write(framed(HEARTBEAT))

    def _call(self, number: int, pickled: bytearray) -> None:
        try:
            function, args = pickle.loads(pickled)
            result = function(*args)
        except Exception as error:
            self._answer(number, error=error)
            return
        if inspect.isawaitable(result):
            task = user_loop().create_task(self._answer_later(number, result))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            self._answer(number, result)

    async def _answer_later(self, number: int, call: Awaitable[Any]) -> None:
        try:
            result = await call
        except Exception as error:
            self._answer(number, error=error)
        else:
            self._answer(number, result)

    def _answer(self, number: int, result: Any = None, error: Exception | None = None) -> None:
        try:
            pickled = cloudpickle.dumps((result, error))
        except Exception as unpicklable:
            text = "".join(traceback.format_exception(error or unpicklable))
            pickled = cloudpickle.dumps((None, RuntimeError(text)))
        self._write(framed(number, pickled))

    async def _until_a_call_comes(self) -> None:
        loop, has_come = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._calls, has_come.set)
        waiting = loop.create_task(has_come.wait())
        try:
            while not waiting.done():
                self.send_heartbeat()
                await asyncio.wait([waiting], timeout=HEARTBEAT_S if self._tasks else None)
        finally:
            loop.remove_reader(self._calls)

    def _read(self, size: int) -> bytearray:
        """Unbuffered, so that a call which waits is always seen in the socket."""
        data = bytearray()
        while len(data) < size:
            if not (piece := os.read(self._calls, min(size - len(data), 2**20))):
                raise EOFError
            data += piece
        return data

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._calls, rest) :]
