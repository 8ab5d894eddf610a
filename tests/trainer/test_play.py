"""`rlvlm play`."""

import io
import os
import pdb
import sys

import pytest

from tests.runs import command, rollouts, small_run, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]

MINE = """
import json, os, threading, urllib.request
from PIL import Image

def where(name):
    print(f"{name} ran in {os.getpid()} on {threading.current_thread().name}")

class Game:
    def reset(self, prompt):
        self.turn = 0
        return Image.new("RGB", (32, 32), "red")

    def step(self, text):
        self.turn += 1
        if self.turn == 1:
            breakpoint()
        return [f"Screen {self.turn}", Image.new("RGB", (32, 32), "blue")], 0.25, self.turn == 2

    def close(self):
        where("close")

class Lottery(Game):
    def reset(self, seed):
        return f"Your number is {seed}."

    def step(self, text):
        return "", 0, True

class Broken(Game):
    def step(self, text):
        return {}["board"]

async def reward(completions, **columns):
    breakpoint()
    return [float(os.environ["OPENAI_API_KEY"] == "the user's own")] * len(completions)

def agent(base_url, api_key):
    breakpoint()
    messages = [{"role": "user", "content": "Hello from the agent"}]
    body = json.dumps({"model": "any", "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers))
    return 2
"""
HERE = f"ran in {os.getpid()} on MainThread"


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Its breakpoints open the real debugger, which reads these commands."""
    typed = io.StringIO("!where('the debugger')\ncontinue\n" * 2)

    def stop_here():
        debugger = pdb.Pdb(stdin=typed, stdout=sys.stdout, nosigint=True, readrc=False)
        debugger.set_trace(sys._getframe(1))

    monkeypatch.setattr(sys, "breakpointhook", stop_here)
    monkeypatch.setenv("OPENAI_API_KEY", "the user's own")
    (path := tmp_path / "mine.py").write_text(MINE)
    return path


def test_it_stops_at_breakpoints_and_prints_each_context(tiny, tmp_path, mine, capsys):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), f"env.factory={mine}:Game", "env.keep_images=1"]
    assert command("play", *run, f"reward.functions=[{mine}:reward]", "play.row=1") == 0
    said = capsys.readouterr().out
    first, second = said.partition("--- turn 1 sees")[2].split("--- turn 2 sees")
    assert "What is this?" in first and "images: 2" in first and f"the debugger {HERE}" in first
    assert all(text in second for text in ("What is this?", "[image omitted]", "Screen 1"))
    assert said.count(f"the debugger {HERE}") == 2 and f"close {HERE}" in second
    assert "each turn's reward: 0.25, 1.25" in second
    assert "reward: 1.5 (reward 1.0, env 0.5)" in second
    assert not (tmp_path / "run").exists()


def test_an_agent_runs_here_too_and_keeps_its_key_to_itself(tiny, tmp_path, mine, capsys):
    run = [*text_run(tiny, tmp_path), f"env.agent={mine}:agent", "data.train=null"]
    assert command("play", *run, f"reward.functions=[{mine}:reward]") == 0
    said = capsys.readouterr().out
    assert said.count(f"the debugger {HERE}") == 2 and "Hello from the agent" in said
    assert "reward: 3.0" in said and os.environ["OPENAI_API_KEY"] == "the user's own"


def test_a_failure_has_its_traceback_and_a_wrong_row_is_refused(tiny, tmp_path, mine, capsys):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), f"env.factory={mine}:Broken"]
    assert command("play", *run) == 2
    said = capsys.readouterr()
    assert 'return {}["board"]' in said.out and "The episode failed in step: KeyError" in said.err
    assert command("play", *run, "play.row=3") == 2
    assert "play.row=3 is not allowed: it must be below 3" in capsys.readouterr().err


def test_quitting_the_debugger_ends_the_command(tiny, tmp_path, mine, monkeypatch, capsys):
    debugger = pdb.Pdb(stdin=io.StringIO("quit\n"), stdout=sys.stdout, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    assert (
        command("play", *small_run(tiny("qwen3_vl"), tmp_path), f"env.factory={mine}:Game") == 130
    )
    assert f"close {HERE}" in capsys.readouterr().out


def test_the_problem_of_a_later_step_can_be_played_again(tiny, tmp_path, mine, capsys):
    run = [*text_run(tiny, tmp_path), f"env.factory={mine}:Lottery", "data.train=null"]
    run += ["reward.functions=[]", "trainer.steps=2"]
    assert command("train", *run) == 0
    line = rollouts(tmp_path / "run", 2)[-1]
    again = [f"run={tmp_path / 'run'}", f"play.row={line['row']}"]
    for seed, is_same in (("null", False), (line["group_seed"], True)):
        capsys.readouterr()
        assert command("play", *again, f"play.seed={seed}") == 0
        assert (line["messages"][0]["content"] in capsys.readouterr().out) == is_same
