"""The process that imports the user's tools once, and forks a child for each episode.

It runs none of their code after that, so it is always free to end a child that hangs.
"""

import faulthandler
import gc
import os
import resource
import shutil
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from rlvlm.env.loading import Code
from rlvlm.env.runner import EnvRunner, Stop
from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources, read_sources
from rlvlm.rewards.scores import Failure
from rlvlm.settings.data import DataSettings
from rlvlm.workers.hosting.family import end_family
from rlvlm.workers.hosting.inside import Surroundings, explain, settle

#: What `close` gets, in an episode that is being stopped.
GRACE_S = 5
_TICK_S = 0.05


@dataclass
class Death:
    """The last message on a child's connection."""

    exit_code: int


@dataclass
class _Child:
    pid: int
    #: Kept to report its death, which a process that it started may hide by holding the socket.
    connection: Connection
    kill_at: float = float("inf")


def serve(control: Connection, given: Surroundings, code: Code, settings: DataSettings) -> None:
    """A message names a child by a number: to `fork` it, with its socket, or to `stop` it."""
    driver = os.getppid()
    settle(given, GRACE_S + 1)
    allow_many_files()
    faulthandler.enable()
    try:
        session = EnvRunner(code, settings)
    except BaseException as error:
        control.send(_failure(error))
        return
    sources: Sources = {}
    for module in code.modules:  # Read again, because a file may have added a folder to sys.path.
        sources |= files.as_kept(read_sources(module))
    control.send(sources)
    gc.freeze()  # Or a child's collector would touch, and so copy, every page.
    children: dict[int, _Child] = {}
    with suppress(EOFError, OSError):
        while True:
            if control.poll(_TICK_S):
                order, number = control.recv()
                if order == "fork":
                    children[number] = _fork(session, control, children)
                elif number in children:
                    _stop(children[number])
            _reap(children)
    for child in children.values():
        _stop(child)
    while children:
        time.sleep(_TICK_S / 5)
        _reap(children)
    if os.getppid() != driver:
        shutil.rmtree(given.folder, ignore_errors=True)


def allow_many_files() -> None:
    """Each child takes a socket, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def _fork(session: EnvRunner, control: Connection, children: dict[int, _Child]) -> _Child:
    connection = Connection(recv_handle(control))
    if pid := os.fork():
        return _Child(pid, connection)
    try:
        os.setpgid(0, 0)
        for inherited in (control, *(child.connection for child in children.values())):
            inherited.close()
        os.set_inheritable(connection.fileno(), False)
        _answer(session, connection)
    finally:
        os._exit(0)


def _answer(session: EnvRunner, connection: Connection) -> None:
    own = os.getpid()

    def interrupt(*_: Any) -> NoReturn:
        if os.getpid() != own:  # A process that the user's code forked ends as any other would.
            os._exit(128 + signal.SIGTERM)
        raise Stop

    try:
        signal.signal(signal.SIGTERM, interrupt)
        connection.send(own)
        while True:
            method, args = connection.recv()
            try:
                reply = getattr(session, method)(*args)
            except Stop:
                raise
            except BaseException as error:
                reply = _failure(error)
            connection.send(reply)
    finally:
        signal.signal(signal.SIGTERM, lambda *_: None)
        session.close()


def _failure(error: BaseException) -> Failure:
    return Failure(str(error)) if isinstance(error, UserError) else explain(error)


def _stop(child: _Child) -> None:
    os.kill(child.pid, signal.SIGTERM)
    child.kill_at = min(child.kill_at, time.monotonic() + GRACE_S)


def _reap(children: dict[int, _Child]) -> None:
    now = time.monotonic()
    for child in children.values():
        if child.kill_at < now:
            end_family(child.pid)
    while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        for number in [key for key, child in children.items() if child.pid == ended[0]]:
            with suppress(OSError):
                os.killpg(ended[0], signal.SIGKILL)  # Whatever it left running.
            with children.pop(number).connection as connection, suppress(OSError):
                os.set_blocking(connection.fileno(), False)
                connection.send(Death(os.waitstatus_to_exitcode(ended[1])))
