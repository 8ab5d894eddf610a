"""Turns the signals that ask a run to stop into KeyboardInterrupt."""

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

#: A scheduler's stop, Ctrl-C, and a terminal that was closed.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
STDOUT, STDERR = 1, 2


class StopSignals:
    """The first signal stops the run where it can be saved. A Ctrl-C after it does not wait."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        #: Whether a signal has come, and the user is still willing to wait for a checkpoint.
        self.wants_save = False
        #: False while the run starts, when there is nothing to save.
        self.has_started = False
        self._holds = 0
        self._is_deferred = False
        #: Whether the signal has already been raised as a KeyboardInterrupt.
        self.has_interrupted = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Enter it after Ray is up, since `ray.init` sets a handler of its own."""
        with ExitStack() as restoring:
            if threading.current_thread() is threading.main_thread():
                for number in SIGNALS:
                    before = signal.getsignal(number)
                    # `nohup` ignores SIGHUP. None is a handler that Python couldn't put back.
                    if number == signal.SIGTERM or before not in (signal.SIG_IGN, None):
                        signal.signal(number, self._on_signal)
                        restoring.callback(signal.signal, number, before or signal.SIG_DFL)
            yield

    def listen_again(self) -> None:
        """A notebook's kernel puts Python's own handler of Ctrl-C back, before each cell."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_signal)

    @contextmanager
    def held(self, then_stop: bool = True) -> Iterator[None]:
        """A first signal that comes inside interrupts only once the section has ended."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
        if then_stop:
            self._interrupt_if_due()

    def defer(self) -> None:
        """Holds a first signal until the next `check`."""
        self._is_deferred = True

    def check(self) -> None:
        """Interrupts, if a signal has come meanwhile."""
        if self.has_interrupted and self.received == signal.SIGINT:
            # The caller has caught that Ctrl-C and goes on, as a user at a prompt does.
            self.received, self.wants_save, self.has_interrupted = None, False, False
        self._is_deferred = False
        self._interrupt_if_due()

    def _interrupt_if_due(self) -> None:
        if self.received and not (self._holds or self._is_deferred):
            self.has_interrupted = True
            raise KeyboardInterrupt

    def _on_signal(self, number: int, _: object) -> None:
        mute_closed_output()
        if self.received:
            # Schedulers and shells repeat the other two, which must not cut the save short.
            if number == signal.SIGINT:
                self.wants_save = False
                raise KeyboardInterrupt
            return
        self.received, self.wants_save = signal.Signals(number), True
        if number == signal.SIGINT and self.has_started:
            with suppress(OSError):  # Not by `say`, which this signal may have interrupted.
                os.write(STDOUT, b"\nSaving first. Press Ctrl-C again to exit without saving.\n")
        self._interrupt_if_due()


def mute_closed_output() -> None:
    """Printing fails once the terminal has closed, or once Ctrl-C has ended a `| tee` too."""
    poll = select.poll()
    for descriptor in (STDOUT, STDERR):
        poll.register(descriptor, select.POLLOUT)
    for descriptor, events in poll.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, descriptor)
            os.close(null)
