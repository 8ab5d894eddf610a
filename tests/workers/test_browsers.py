"""No browser outlives its driver, and demonstrations hold what the environment shows."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from rlvlm.data.media.images import load_image
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import UserError
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.commands import demonstrate
from rlvlm.trainer.inputs.composition import compose
from tests.conftest import ROOT, cases, extra

pytestmark = pytest.mark.slow
STUCK = """
from rlvlm.screens.miniwob import MiniWoB

class Stuck(MiniWoB):
    async def step(self, text):
        await self.page.evaluate("while (true) {}")
"""
DRIVER = """
import sys
from rlvlm.data.rows import Row
from rlvlm.env.loading import FromPython
from rlvlm.env.runner import EnvRunner
from rlvlm.settings import Settings
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.user_code.environments import Environments

settings = Settings()
settings.env.reuse_processes = True
with Environments(settings, FromPython(factory=sys.argv[1])) as env:
    host, row = env.local_host, Row(0, [], [], [], [], None, "", {})
    wait(host.run_method(0, EnvRunner.reset, ("", row, 0, 0)))
    print("open", flush=True)
    ending = input()
    if ending == "exception":
        raise RuntimeError
    if ending == "timeout":
        settings.env.timeout_s = 0.5
        print(wait(host.run_method(0, EnvRunner.step, ("",))).timed_out, flush=True)
        input()  # The browser must end while the run goes on.
    wait(host.run_method(0, EnvRunner.close, ()))
"""
ENDINGS = ["normal", "exception", "timeout", "SIGTERM", "SIGKILL"]


def running(processes):
    left = psutil.wait_procs(processes, timeout=30)[1]
    return [process for process in left if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("ending", cases(ENDINGS, "SIGKILL"))
def test_no_browser_and_no_profile_is_left(ending, tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text(STUCK)
    arguments = [sys.executable, "-c", DRIVER, f"{tmp_path}/stuck.py:Stuck"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with tempfile.TemporaryDirectory() as scratch:  # Short, since Chromium puts a socket there.
        monkeypatch.setenv("TMPDIR", scratch)
        with subprocess.Popen(arguments, cwd=ROOT, **pipes) as driver:
            assert driver.stdout.readline() == "open\n"
            family = psutil.Process(driver.pid).children(recursive=True)
            browsers = [process for process in family if "chrom" in process.name()]
            assert len(browsers) > 2 and [*Path(scratch).glob("playwright*")]
            if ending.startswith("SIG"):
                driver.send_signal(getattr(signal, ending))
                driver.wait()
            else:
                print(ending, file=driver.stdin)
            if ending == "timeout":
                assert driver.stdout.readline() == "True\n" and running(browsers) == []
                print(file=driver.stdin)
            driver.wait()
        assert running(family) == [] and [*Path(scratch).glob("playwright*")] == []


COUNTER = """
from PIL import Image

class Counter:
    def reset(self, seed):
        self.count = 0
        return [Image.new("RGB", (9, 9), (1, 2, 3)), "Count."]

    def demonstrate(self):
        return str(self.count + 1)

    def step(self, text):
        self.count = int(text)
        return ["Now:", Image.new("RGB", (9, 9), (self.count, 0, 0))], 1, self.count == 2
"""


def test_a_demonstration_is_read_back_as_the_environment_showed_it(tmp_path, capsys):
    (tmp_path / "counter.py").write_text(COUNTER)
    file = f"{tmp_path}/new/rows.jsonl"
    overrides = [f"env.factory={tmp_path}/counter.py:Counter", f"data.train={file}"]
    settings = compose(["recipe=cpu_sft", "trainer.steps=2", *overrides])
    demonstrate.run(settings)
    rows = open_rows(file, DataSettings(), "data.train", supervised=True)
    assert len(rows) == 16 and "mean reward is 2.000" in capsys.readouterr().out
    turns = [[part.get("text", "image") for part in turn["content"]] for turn in rows[0].messages]
    assert turns == [["image", "Count."], ["1"], ["Now:", "image"], ["2"]]
    pixels = [load_image(image, DataSettings()).getpixel((4, 4)) for image in rows[0].images]
    assert pixels == [(1, 2, 3), (1, 0, 0)] and rows[0].taught == (1, 3)
    with pytest.raises(UserError, match="exists"):
        demonstrate.run(settings)


@extra
def test_the_recipes_demonstrations_succeed(tmp_path, capsys):
    overrides = [f"data.train={tmp_path}/rows.jsonl", "trainer.steps=1"]
    demonstrate.run(compose(["recipe=browser_sft", *overrides]))
    assert "mean reward is 1.000" in capsys.readouterr().out
