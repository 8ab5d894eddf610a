"""What users' code may do in its processes, and what it may not do to a run."""

import asyncio
import os
import threading

import psutil
import pytest

import rlvlm
from rlvlm.workers.user_code import environments, pool
from tests.episodes import call, follow
from tests.hosts import until
from tests.processes import is_alive
from tests.rows import text_row
from tests.sessions import tiny_session

pytestmark = pytest.mark.usefixtures("local")
CODE = '''
import os, pathlib, subprocess, sys, time
from PIL import Image

def forking(number: int) -> str:
    """Gives the number back.

    Args:
        number: Any.
    """
    if not (child := os.fork()):
        sys.exit(3)
    return f"{number} {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}"

def waiting() -> str:
    """Waits until 24 calls are under way."""
    (here := pathlib.Path(__file__).parent).joinpath(f"{os.getpid()}.call").touch()
    while len([*here.glob("*.call")]) < 24:
        time.sleep(0.01)
    return "Done."

class Daemon:
    def step(self, text):
        start = "setsid sleep 99 > /dev/null 2>&1 & echo $!"
        pid = subprocess.check_output(start, shell=True, text=True).strip()
        pathlib.Path(__file__).with_name(f"{pid}.pid").touch()
        time.sleep(99 if text == "hang" else 0)
        return None, 1, True

class Busy:
    def step(self, text):
        end = time.process_time() + (99 if text == "spin" else 0.06)
        while time.process_time() < end:
            pass
        return None, 1, True

class Remembers:
    episodes = 0

    def step(self, text):
        Remembers.episodes += 1
        return None, Remembers.episodes, True

class Large:
    def step(self, text):
        return Image.new("RGB", (3840, 2160), "red"), 1, False
'''


@pytest.fixture
def open_session(tiny, tmp_path):
    (path := tmp_path / "code.py").write_text(CODE)

    def opened(name, *overrides, family="llama"):
        code = f"env.tools=[{path}:{name}]" if name.islower() else f"env.factory={path}:{name}"
        run = [*tiny_session(tiny(family), tmp_path), code, "rollout.max_tokens=99"]
        return rlvlm.Session([*run, "data.max_prompt_tokens=2000", *overrides])

    return opened


def test_a_tool_whose_fork_exits_gives_each_episode_its_own_result(open_session, monkeypatch):
    follow(monkeypatch, lambda row, sample, turn: call("forking", number=10 * sample + turn))
    with open_session("forking", "env.max_turns=3", "env.concurrency=2") as session:
        (group,) = session.sample([text_row()], n=3)
    for sample, episode in enumerate(group.episodes):
        results = [m["content"] for m in episode.record.messages if m["role"] == "tool"]
        assert results == [f"{10 * sample + turn} 3" for turn in range(2)]


def test_a_daemon_in_a_session_of_its_own_ends_with_its_episode(
    open_session, tmp_path, monkeypatch
):
    follow(monkeypatch, lambda row, sample, turn: ["hang", "end"][sample])
    with open_session("Daemon", "env.timeout_s=1") as session:
        (group,) = session.sample([text_row()], n=2)
        pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
        until(lambda: not any(map(is_alive, pids)), 30)
    assert len(pids) == 2 and [episode.reward for episode in group.episodes] == [0, 1]


def test_waiting_for_a_core_does_not_count_against_the_timeout(open_session, monkeypatch):
    """On one core, the episodes take twice the limit together. Only the one that spins fails."""
    follow(monkeypatch, lambda row, sample, turn: "a" if sample else "spin")
    with open_session("Busy", "env.timeout_s=1") as session:
        for process in psutil.Process().children(recursive=True):
            if any("user_code" in word for word in process.cmdline()):
                process.cpu_affinity([min(os.sched_getaffinity(0))])
        (group,) = session.sample([text_row()], n=32)
    assert [episode.record.timeouts for episode in group.episodes] == [1] + [0] * 31


@pytest.mark.extra
def test_idle_processes_are_trimmed_and_the_driver_gains_no_threads(
    open_session, tmp_path, monkeypatch
):
    monkeypatch.setattr(pool, "IDLE_S", 0.2)
    follow(monkeypatch, lambda row, sample, turn: "." if turn else call("waiting"))
    with open_session("waiting") as session:
        session.sample([text_row()], n=24)
        pids, threads = [int(p.stem) for p in tmp_path.glob("*.call")], threading.active_count()
        until(lambda: sum(map(is_alive, pids)) == environments.IDLE_TOOL_PROCESSES, 30)
        session.sample([text_row()], n=24)
        assert len(pids) == 24 and threading.active_count() <= threads
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(("reuse", "rewards"), [(False, [1, 1, 1]), (True, [1, 2, 3])])
def test_an_episode_sees_nothing_of_the_last_unless_that_is_asked_for(open_session, reuse, rewards):
    overrides = "env.concurrency=1", f"env.reuse_processes={reuse}", "rollout.max_tokens=1"
    with open_session("Remembers", *overrides) as session:
        (group,) = session.sample([text_row()])
    assert [episode.reward for episode in group.episodes] == rewards


def test_pixels_go_around_the_driver_and_leave_no_file(open_session, monkeypatch):
    sizes, framed = [], asyncio.StreamReader.readexactly
    monkeypatch.setattr(
        asyncio.StreamReader, "readexactly", lambda r, size: sizes.append(size) or framed(r, size)
    )
    overrides = "env.max_turns=2", "rollout.max_tokens=2"
    with open_session("Large", *overrides, family="qwen3_vl") as session:
        (group,) = session.sample([text_row()], n=2)
        folder = session._run.inputs.env.local_host.pool.folder
        until(lambda: not [*folder.glob("*.rgb")], 30)
    shown = [episode.record.messages[1]["content"] for episode in group.episodes]
    assert shown == [[{"type": "image", "size": [3840, 2160]}]] * 2 and max(sizes) < 10_000
