"""Runs `rlvlm train` several times. Each SIGKILLs itself in one phase of one step.

Arguments: PHASE:STEP,... WORKERS OVERRIDE... WORKERS is a file of Ray actors to borrow.
After each run, a line gives its exit status and the checkpoints that it left.
"""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest

from rlvlm.workers.runtime.client import Client
from rlvlm.workers.runtime.cluster import connected
from tests.runs import before_step, command, use_workers

moments, workers, *overrides = sys.argv[1:]


def train(phase, step):
    patch, send = pytest.MonkeyPatch(), Client.send

    def deadly(group, worker, method, *args):
        call = send(group, worker, method, *args)
        if method.__name__ == phase:
            while phase == "begin_checkpoint" and not any(args[0].glob("*.distcp")):
                time.sleep(0.001)
            os.killpg(0, signal.SIGKILL)
        return call

    before_step(patch, int(step), lambda: patch.setattr(Client, "send", deadly))
    with connected():
        use_workers(lambda role, count: pickle.loads(Path(workers).read_bytes())[role], patch)
        return command("train", *overrides)


for moment in moments.split(","):
    if not (child := os.fork()):  # A fork has no imports to wait for.
        os.setsid()
        os._exit(train(*moment.split(":")))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    kept = Path(workers).parent.glob("run/checkpoints/step_*")
    print("Ended:", status, *(path.name for path in kept), flush=True)
