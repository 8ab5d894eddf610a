"""What surrounds each call of a user's function, in the process that runs it."""

import asyncio
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

#: What a process of users' code calls as it ends, after any `close`. It runs no `atexit` handlers.
exit_actions: list[Callable[[], None]] = []


class Stop(KeyboardInterrupt):
    """Breaks into the user's code when its time is up. asyncio lets this kind through."""


@cache
def user_loop() -> asyncio.AbstractEventLoop:
    """The loop for users' `async` code. It is reused, since an async client binds to its first."""
    return asyncio.new_event_loop()


@contextmanager
def ending_forks() -> Iterator[None]:
    """A process that the user's code forks in this block exits at its end, as at a script's."""
    pid, exit_code = os.getpid(), 0
    try:
        yield
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    except BaseException:
        exit_code = 1
        if os.getpid() != pid:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != pid:
            sys.stdout.flush()
            os._exit(exit_code)


def run_user_code(function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """The asyncio loop runs only for async functions, so a plain one may start its own."""
    with ending_forks():
        result = function(*args, **named)
        return user_loop().run_until_complete(result) if inspect.isawaitable(result) else result
