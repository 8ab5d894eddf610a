"""Runs users' code in the driver's own process, for `rlvlm play`, so that a debugger works in it.

The calls run one at a time on the main thread, and have no deadline.
"""

import asyncio
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

from rlvlm.plugins import files
from rlvlm.plugins.calling import Stop, exit_actions, user_loop
from rlvlm.progress import Activity, doing
from rlvlm.rewards.swift import stand_in_for_swift
from rlvlm.workers.runtime.event_loop import on_waiting_thread
from rlvlm.workers.user_code.pool import ProcessPool
from rlvlm.workers.user_code.process import UserProcess
from rlvlm.workers.user_code.surroundings import debugger_quit


class InlineProcess(UserProcess):
    def __init__(self) -> None:
        self.is_alive = True
        #: Its own, or the key that an agent is given would also go to a judge.
        self._environment = dict(os.environ)

    @property
    def is_idle(self) -> bool:
        return True

    async def call(
        self, function: Callable[..., Any], args: Sequence[Any] = (), timeout_s: float | None = None
    ) -> Any:
        return await on_waiting_thread(partial(self._run, function, args))

    def stop(self) -> None:
        """There is no process to end."""

    async def spend(self, seconds: float) -> None:
        await asyncio.Event().wait()

    def _run(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Ctrl-C or a debugger's `quit` ends the command, though other errors become results."""
        interrupts = []
        debugger_quit.clear()

        def interrupt(*_: object) -> None:
            interrupts.append(True)
            raise Stop

        with ExitStack() as stack:
            stack.enter_context(doing(Activity("in your code", is_users=True)))
            stack.enter_context(mock.patch.dict(os.environ, self._environment, clear=True))
            if threading.current_thread() is threading.main_thread():
                stack.callback(
                    signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt)
                )
            stack.callback(sys.settrace, sys.gettrace())  # Or a debugger would go on into rlvlm.
            result = function(*args)
            if inspect.isawaitable(result):
                result = user_loop().run_until_complete(result)
            self._environment = dict(os.environ)
        if interrupts or debugger_quit.is_set():
            raise KeyboardInterrupt
        return result


class InlinePool(ProcessPool):
    _process: InlineProcess | None = None

    async def close(self) -> str:
        while self._process and exit_actions:
            await self._process.call(exit_actions.pop())
        return await super().close()

    async def _spawn(self) -> UserProcess:
        if not self._process:
            process = InlineProcess()
            await process.call(files.keep, [self.surroundings.sources])
            await process.call(stand_in_for_swift)
            self.loaded, self._process = await process.call(self._load), process
        return self._process

    async def _fork(self) -> UserProcess:
        return await self._spawn()


def pool_class(in_this_process: bool) -> type[ProcessPool]:
    return InlinePool if in_this_process else ProcessPool
