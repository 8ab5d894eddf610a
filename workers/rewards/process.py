"""The driver's handle on one reward process, which it starts on demand and kills when late."""

import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from rlvlm.errors import UserError
from rlvlm.rewards.conventions import Result, RewardRequest
from rlvlm.rewards.loading import Reward

# A fresh interpreter: multiprocessing would fork the driver's threads or re-run its __main__.
_BOOT = (
    "import sys; descriptor, driver, *sys.path = sys.argv[1:]; del sys.argv[1:]; "
    "from rlvlm.workers.rewards.worker import main; main(int(descriptor), int(driver))"
)
_LOAD_TIMEOUT_S = 600
_MAX_PRINTED_BYTES = 100_000


@dataclass(frozen=True)
class Failure:
    cause: str
    timed_out: bool = False


class RewardProcess:
    """One thread at a time may `call`, and any thread may `close`."""

    def __init__(self, rewards: list[Reward]) -> None:
        self._rewards = [(reward.source, reward.convention, reward.kwargs) for reward in rewards]
        self._directory = Path.cwd()
        self._printed = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process: subprocess.Popen | None = None
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> None:
        """Returns once the functions are loaded, so that imports count against no deadline."""
        with self._lock:
            if self._closed:
                raise RuntimeError("The scorer is closed.")
            if self._process:
                return
            self._connection, theirs = Pipe()
            with theirs:
                arguments = [str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _BOOT, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=self._printed,
                    stderr=self._printed,
                    pass_fds=[theirs.fileno()],
                    cwd=self._directory,
                    env={"PYTHONHASHSEED": "0", **os.environ},
                    start_new_session=True,  # Ctrl-C is for the driver to handle.
                )
        if failure := self._ask(self._rewards, _LOAD_TIMEOUT_S):
            self._stop()
            raise UserError(
                f"reward.functions: loading them in a separate process failed: {failure.cause}\n"
                f"{self.take_printed()[-1000:]}".strip()
            )

    def call(self, index: int, group: RewardRequest, timeout_s: float) -> list[Result] | Failure:
        self.start()
        return self._ask((index, group), timeout_s)

    def take_printed(self) -> str:
        """What the functions have printed since the last time."""
        self._printed.seek(0)
        printed = self._printed.read(_MAX_PRINTED_BYTES)
        if self._printed.read(1):
            printed += b"\n[more output from reward functions was left out]\n"
        self._printed.seek(0)  # The process shares this offset.
        self._printed.truncate()
        return printed.decode(errors="replace")

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._printed.close()

    def _ask(self, request: Any, timeout_s: float) -> Any:
        message = cloudpickle.dumps(request)
        try:
            self._connection.send_bytes(message)
            if not self._connection.poll(min(timeout_s, 1e6)):  # poll() overflows at 24 days.
                self._stop()
                return Failure(f"no result after {timeout_s:g} s (reward.timeout_s)", True)
            reply = self._connection.recv()
        except (EOFError, OSError):
            return Failure(f"its process died with exit code {self._stop()}")
        return Failure(reply) if isinstance(reply, str) else reply

    def _stop(self) -> int | None:
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return None
            process.communicate(b"stop")
            return process.returncode
