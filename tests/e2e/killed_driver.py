"""`rlvlm train`, which SIGKILLs itself while its workers are busy with one phase of one step.

Arguments: PHASE STEP HOSTS OVERRIDE... HOSTS is a file of workers to borrow.
"""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest

from rlvlm.trainer.loop import Loop
from rlvlm.workers.runtime.group import WorkerGroup
from tests.runs import command, use_hosts

phase, step, hosts, *overrides = sys.argv[1:]
patch, take_step, results = pytest.MonkeyPatch(), Loop.step, WorkerGroup.results


def arming(loop, number):
    def deadly(group, calls, *args):
        if phase == "save":
            if not any(loop.journal.folder.glob("checkpoints/.*.partial")):
                return results(group, calls, *args)
            while not any(loop.journal.folder.glob("checkpoints/.*.partial/actor/*.distcp")):
                time.sleep(0.001)
        elif group.name != {"rollout": "rollout", "update": "actor"}[phase]:
            return results(group, calls, *args)
        return os.killpg(0, signal.SIGKILL)

    if number == int(step):
        patch.setattr(WorkerGroup, "results", deadly)
    return take_step(loop, number)


patch.setattr(Loop, "step", arming)
use_hosts(lambda role, count: pickle.loads(Path(hosts).read_bytes())[role], patch)
sys.exit(command("train", *overrides))
