"""Tools of a real MCP server, by its command and by its URL."""

import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

import rlvlm
from rlvlm.errors import UserError
from tests.agents import agent_session
from tests.conftest import ROOT, extra
from tests.episodes import call, follow
from tests.hosts import until
from tests.rows import text_row

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
SERVER = ROOT / "tests/outside/mcp_server.py"


def over_http(cleanup):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = cleanup.enter_context(subprocess.Popen([sys.executable, SERVER, str(port)]))
    cleanup.callback(process.kill)
    until(psutil.Process(process.pid).net_connections)
    return f"http://127.0.0.1:{port}/mcp"


@pytest.mark.parametrize("way", ["command", extra("url")])
def test_an_episode_sees_an_mcp_tools_text_images_and_errors(tiny, tmp_path, monkeypatch, way):
    turns = [call("look", at={"x": x}) for x in (200, -1, -300, 100)] + ["Done."]
    follow(monkeypatch, lambda row, sample, turn: turns[turn])
    with ExitStack() as cleanup:
        place = over_http(cleanup) if way == "url" else f"{sys.executable} {SERVER}"
        run = [f"env.tools=[zoom,'mcp:{place}']", "rollout.max_tokens=90", "rollout.n=2"]
        run = agent_session(tiny("qwen3_vl"), tmp_path, *run, "data.max_prompt_tokens=2000")
        run.append("env.max_tokens=2000")
        with rlvlm.Session(run, rewards=[lambda completions, **_: [0, 1]]) as session:
            (group,) = session.sample([text_row()])
            assert session.update([group])["mismatch/mean_abs"] < 1e-4
    assert '"name": "look", "description": "Shows a place."' in group.prompt.text
    for episode in group.episodes:
        first, error, refusal, second = (m for m in episode.record.messages if m["role"] == "tool")
        assert first["content"][1] == {"type": "image", "size": [32, 48]}
        assert error["content"].startswith("Error:") and "no such place" in error["content"]
        assert refusal["content"].startswith("Error:") and refusal["content"].endswith("far away")
        assert episode.record.errors == 2 and len({*episode.record.image_digests}) == 2
        if way == "command":  # Each episode has its own, which ends with it.
            pid = re.fullmatch(r"Visited \[200, 100\] as (\d+).", second["content"][0]["text"])[1]
            assert not psutil.pid_exists(int(pid))


@pytest.mark.extra
def test_an_episode_fails_if_its_server_dies(tiny, tmp_path, monkeypatch):
    follow(monkeypatch, lambda row, sample, turn: call("look", at={"x": 300 * sample}))
    run = [f"env.tools=['mcp:{sys.executable} {SERVER}']", "rollout.max_tokens=90"]
    with rlvlm.Session(
        agent_session(tiny("qwen3_vl"), tmp_path, *run, "env.max_turns=2")
    ) as session:
        whole, lost = session.sample([text_row()], n=2)[0].episodes
    assert whole.env_failure is None and lost.penalty_cause.startswith("look: its MCP server has")


def test_a_server_that_does_not_start_is_named_with_its_error(tiny, tmp_path):
    (tmp_path / "broken.py").write_text("raise SystemExit('no licence')")
    run = [f"env.tools=['mcp:{sys.executable} {tmp_path}/broken.py']"]
    with pytest.raises(UserError, match=r"(?s)MCP server .*broken.py can't be reached.*no licence"):
        rlvlm.Session(agent_session(tiny("llama"), tmp_path, *run))
