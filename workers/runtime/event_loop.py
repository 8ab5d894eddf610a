"""The driver's one asyncio loop, on which it does all its waiting.

The loop has a thread of its own. So a notebook's loop is not in its way, signals interrupt only the
caller's thread, and episodes go on while the caller is busy.
"""

import asyncio
import concurrent.futures
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()
#: Inside `lending_this_thread`: the calls that the loop wants made on the thread that waits for it.
_handed_over: queue.SimpleQueue[Callable[[], None]] | None = None


class Job(Generic[T]):
    """A coroutine that runs on the driver's loop, as another thread sees it.

    Ctrl-C can come between any two lines. So its owner stores it first and then calls `start`,
    and no job runs that nobody could cancel.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._outcome = concurrent.futures.Future[T]()
        self._outcome.set_running_or_notify_cancel()  # It ends only when the task has.
        self._coroutine = coroutine
        self._task: asyncio.Task[T] | None = None
        self._is_cancelled = False

    def start(self) -> None:
        _driver_loop().call_soon_threadsafe(self._start)

    @property
    def is_done(self) -> bool:
        return self._outcome.done()

    def ends_within(self, seconds: float) -> bool:
        return bool(concurrent.futures.wait([self._outcome], seconds).done)

    def result(self) -> T:
        """Waits for it. An interrupt, such as Ctrl-C, cancels it."""
        try:
            self._lend_this_thread()
            return self._outcome.result()
        finally:
            self.cancel()

    def run(self) -> T:
        """`start` and `result`, with no gap in which an interrupt would leave it running."""
        try:
            self.start()
            self._lend_this_thread()
            return self._outcome.result()
        finally:
            self.cancel()

    async def result_async(self) -> T:
        """The same, for a caller that has an event loop of its own."""
        try:
            return await asyncio.wrap_future(self._outcome)
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Returns once the coroutine has cleaned up."""
        if not self._outcome.done():
            self.cancel_soon()
            self._lend_this_thread()
            concurrent.futures.wait([self._outcome])

    def cancel_soon(self) -> None:
        _driver_loop().call_soon_threadsafe(self._cancel_task)

    def _lend_this_thread(self) -> None:
        if calls := _handed_over:
            self._outcome.add_done_callback(lambda _: calls.put(lambda: None))
            while not self._outcome.done():
                calls.get()()

    def _start(self) -> None:
        if not self._outcome.done():
            self._task = asyncio.create_task(self._coroutine)
            self._task.add_done_callback(self._finish)

    def _cancel_task(self) -> None:
        # Cancelling a task twice would cut its clean-up short.
        if self._outcome.done() or self._is_cancelled:
            return
        self._is_cancelled = True
        if self._task:
            self._task.cancel()
        else:
            self._coroutine.close()
            self._outcome.set_exception(concurrent.futures.CancelledError())

    def _finish(self, task: asyncio.Task[T]) -> None:
        if task.cancelled():
            self._outcome.set_exception(concurrent.futures.CancelledError())
        elif error := task.exception():
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(task.result())


def wait(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on the driver's loop, from any other thread."""
    return Job(coroutine).run()


@contextmanager
def lending_this_thread() -> Iterator[None]:
    """Inside, this thread makes the calls of `on_waiting_thread` while it waits for the loop."""
    global _handed_over
    _handed_over = queue.SimpleQueue()
    try:
        yield
    finally:
        _handed_over = None


async def on_waiting_thread(function: Callable[[], T]) -> T:
    """For code that needs the main thread, as signals and a debugger do."""
    assert _handed_over
    outcome = concurrent.futures.Future[T]()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

    _handed_over.put(call)
    return await asyncio.wrap_future(outcome)


async def together(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, except that an error cancels the others before it is raised."""
    awaitables = list(awaitables)
    if len(awaitables) == 1:  # A task's overhead can exceed the cost of the call itself.
        return [await awaitables[0]]
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        raise


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and waits until they have cleaned up. Their errors are dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _driver_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=[loop], name="rlvlm-loop", daemon=True).start()
            _loop = loop  # Only now, or an interrupt could leave a loop that no thread runs.
        return _loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio stops when a task raises one of these. The task's caller still gets it.
        with suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()


def _forget_after_fork() -> None:
    global _loop, _lock
    _loop, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
