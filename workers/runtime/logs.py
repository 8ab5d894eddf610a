"""A worker's output, and NCCL's, in the run's folder, where they outlive the node and the job."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlvlm.redaction import RedactedStream
from rlvlm.workers.runtime.network import set_nccl_default

# The message of a C++ exception that ends the process, as NCCL's watchdog's does.
_ABORT = re.compile(r"what\(\): +(.*?)(?=\nException raised from|\nframe #|\n\*\*\* |\Z)", re.S)
_ERROR = re.compile(r"[\w.]+Error: .*")
TAIL_BYTES = 2**17
NCCL_WARNINGS = 10


@dataclass(frozen=True)
class WorkerLog:
    path: Path

    def capture(self) -> None:
        """Called in the worker. On a node that lacks the folder, the output stays with Ray."""
        with suppress(OSError), self.path.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
            sys.stdout, sys.stderr = RedactedStream(sys.stdout), RedactedStream(sys.stderr)
            # INFO says which network and transports were chosen, and nothing at each collective.
            set_nccl_default("NCCL_DEBUG", "INFO")
            set_nccl_default("NCCL_DEBUG_FILE", str(self.path.with_suffix(".nccl-%p.log")))

    def abort_message(self) -> str:
        found = _ABORT.findall(_tail(self.path))
        return found[-1].strip() if found else ""

    def errors(self) -> list[str]:
        """The last lines of the tracebacks that this process and its children wrote."""
        return list(dict.fromkeys(_ERROR.findall(_tail(self.path))))

    def nccl_warnings(self) -> list[str]:
        """NCCL's error codes are vague, and only these lines give the cause."""
        files = sorted(self.path.parent.glob(f"{self.path.stem}.nccl-*.log"))
        lines = [line for file in files for line in _tail(file).splitlines() if "NCCL WARN" in line]
        return lines[-NCCL_WARNINGS:]


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
    return ""
