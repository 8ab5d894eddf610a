"""Times the quickstart from its command to the end of its first step."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from scripts.benchmarks.runs import checkout_of

#: The lines that end a phase, by how they start.
MOMENTS = {"Model:": "imported", "Writing to": "loaded", "Validation at": "validated"}
LAST = "Step 1/"


def time_start(commit: str | None, overrides: Sequence[str]) -> None:
    """With a commit, in mirrored order, after compiling that checkout's modules."""
    print("\nstart: seconds since the command")
    with checkout_of(commit) if commit else nullcontext({}) as checkout:
        ours, theirs = ("rlvlm", {}), (commit or "", checkout)
        taken: dict[str, list[float]] = {}
        if commit:
            subprocess.run([sys.executable, "-m", "compileall", "-q", "."], check=True, **checkout)
        for name, where in [ours, theirs, theirs, ours] if commit else [ours]:
            moments = _moments(overrides, where)
            print(f"{name:<10}", ", ".join(f"{what} {at:.1f}" for what, at in moments.items()))
            taken.setdefault(name, []).append(moments["first step"])
    if commit:
        print(f"{mean(taken[commit]) / mean(taken['rlvlm']):.2f} times as fast as {commit}")


def _moments(overrides: Sequence[str], where: dict[str, Any]) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        given = "recipe=quickstart", f"trainer.output_dir={Path(scratch, 'run')}", *overrides
        command = [sys.executable, "-u", "-m", "rlvlm", "train", *given]
        began, moments, said = time.monotonic(), {}, []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with psutil.Popen(command, text=True, **pipes, **where) as process:
            for line in process.stdout:
                said.append(line)
                for name in (name for start, name in MOMENTS.items() if line.startswith(start)):
                    moments[name] = time.monotonic() - began
                if line.startswith(LAST) and "  reward " in line:
                    moments["first step"] = time.monotonic() - began
                    _end(process)
                    return moments
    sys.exit(f"A run failed:\n{''.join(said)[-4000:]}")


def _end(process: psutil.Process) -> None:
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(family)
