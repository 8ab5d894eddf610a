"""No environment outlives its driver, and each is closed first."""

import subprocess
import sys
import time

import psutil
import pytest

from tests.conftest import ROOT

HANGS = """
import os, pathlib, signal, time

class Hangs:
    def step(self, text):
        self.text = text
        if text == "deaf":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pathlib.Path(__file__).with_name(f"in {text}").touch()
        time.sleep(60)

    def close(self):
        pathlib.Path(__file__).with_name(f"closed {getattr(self, 'text', '')}").touch()
"""
DRIVER = """
import sys, time
from rlvlm.data.rows import Row
from rlvlm.env.loading import FromPython
from rlvlm.env.runner import EnvRunner
from rlvlm.settings import Settings
from rlvlm.workers.runtime.event_loop import Job, wait
from rlvlm.workers.user_code.environments import Environments

env = Environments(Settings(), FromPython(factory=sys.argv[1]))
env.wait_until_loaded()
row = Row(0, [], [], [], [], None, "", {})
for lease, text in enumerate(("asleep", "deaf")):
    wait(env.local_host.run_method(lease, EnvRunner.reset, ("", row, 0, 0)))
    Job(env.local_host.run_method(lease, EnvRunner.step, (text,))).start()
time.sleep(60)
"""


@pytest.mark.slow
def test_a_killed_driver_leaves_no_process_and_no_folder(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text(HANGS)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    arguments = [sys.executable, "-c", DRIVER, f"{tmp_path}/hangs.py:Hangs"]
    with subprocess.Popen(arguments, cwd=ROOT) as driver:
        while len([*tmp_path.glob("in *")]) < 2:
            assert driver.poll() is None
            time.sleep(0.05)
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    _, left = psutil.wait_procs(family, timeout=30)
    assert len(family) >= 4 and all(own.status() == psutil.STATUS_ZOMBIE for own in left)
    assert (tmp_path / "closed asleep").exists() and not [*scratch.glob("rlvlm-*")]
