"""The driver's side. loky starts a fresh interpreter, where multiprocessing would fork the
driver's threads or re-run its __main__."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from loky.backend.process import LokyProcess

from rlvlm.plugins.sources import Sources
from rlvlm.redaction import redact
from rlvlm.workers.hosting.family import end_family
from rlvlm.workers.hosting.inside import Surroundings

LOAD_TIMEOUT_S = 600
_MAX_PRINTED_BYTES = 100_000


class FreshProcess(LokyProcess):
    def __init__(self, **arguments: Any) -> None:
        # A safe path, because a math.py in the working folder would be imported as Python's.
        env = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
        env["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
        super().__init__(**arguments, env=env)

    def start(self) -> None:
        # A daemon may have no children, lest they outlive it. The guard sees to that here.
        multiprocessing.current_process().daemon = False
        super().start()

    def terminate(self) -> None:
        if self.is_alive():
            end_family(self.pid)
            super().terminate()  # In case it has no process group yet.


class Home:
    """A process's temporary folder, which takes what it prints."""

    def __init__(self, sources: Sources, guest: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rlvlm-", ignore_cleanup_errors=True)
        self._printed = Path(self._folder.name, "printed").open("w+b", buffering=0)  # noqa: SIM115
        self.surroundings = Surroundings(Path(self._folder.name), Path.cwd(), [*sys.path], sources)
        self._guest = guest

    def take_printed(self) -> str:
        """What has been printed since the last time."""
        printed = self._printed.read(_MAX_PRINTED_BYTES + 1)
        if len(printed) > _MAX_PRINTED_BYTES:
            printed += f"\n[more output from {self._guest} was left out]\n".encode()
        if self._printed.tell() > _MAX_PRINTED_BYTES:  # Seldom, since it can lose a new line.
            self._printed.truncate(self._printed.seek(0))
        return redact(printed.decode(errors="replace"))

    def close(self) -> None:
        self._printed.close()
        self._folder.cleanup()
