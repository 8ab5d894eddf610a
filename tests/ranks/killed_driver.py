"""`rlvlm train`, which SIGKILLs itself while its workers are busy with one phase of one step.

Arguments: PHASE STEP WORKERS OVERRIDE... WORKERS is a file of Ray actors to borrow.
"""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest

from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.group import WorkerGroup
from tests.runs import before_step, command, use_workers

phase, step, workers, *overrides = sys.argv[1:]
patch, send = pytest.MonkeyPatch(), WorkerGroup.send


def deadly(group, worker, method, *args):
    call = send(group, worker, method, *args)
    if method.__name__ == phase:
        while phase == "save_checkpoint" and not any(args[0].glob("*.distcp")):
            time.sleep(0.001)
        os.killpg(0, signal.SIGKILL)
    return call


before_step(patch, int(step), lambda: patch.setattr(WorkerGroup, "send", deadly))
with connected():
    use_workers(lambda role, count: pickle.loads(Path(workers).read_bytes())[role], patch)
    sys.exit(command("train", *overrides))
