"""How a served judge is started. A stand-in plays vLLM; tests/e2e has the real servers."""

import os
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
import torch

from rlvlm.rewards.judge_settings import JudgeSettings
from rlvlm.workers.judge.engine import JudgeEngine, JudgeSetup
from tests.hosts import until

#: Like vLLM on a GPU, it compiles FlashInfer's sampler unless that is switched off.
SERVER = """
import os, shutil, sys, uvicorn

if os.environ.get("VLLM_USE_FLASHINFER_SAMPLER") != "0" and not shutil.which("nvcc"):
    sys.exit("RuntimeError: Could not find nvcc")

async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})

flags = dict(flag[2:].partition("=")[::2] for flag in sys.argv[1:])
uvicorn.run(app, host=flags["host"], port=int(flags["port"]), lifespan="off")
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    folder = tmp_path / "vllm/entrypoints/launchers/api_server"
    folder.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    (folder / "entry.py").write_text(SERVER)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("VLLM_USE_FLASHINFER_SAMPLER", raising=False)
    setup = JudgeSetup(JudgeSettings(path=str(tmp_path)), torch.bfloat16, on_cpu=False)

    def started():
        started.engines.append(JudgeEngine("vllm", setup, "127.0.0.1"))
        return started.engines[-1].address()

    started.engines = []
    yield started
    launchers = [engine._process for engine in started.engines]
    started.engines.clear()  # As when its worker ends.
    for launcher in launchers:
        launcher.wait(30)


def status(server, method, path, key=None):
    connection = HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    connection.request(method, path, headers={"Authorization": f"Bearer {key}"} if key else {})
    with connection.getresponse() as response:
        return response.status


def test_it_starts_on_a_node_without_nvcc(start):
    assert start() is not None


def test_no_path_is_open_without_the_key(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    server = start()
    for method, path in [("GET", "/health"), ("POST", "/invocations"), ("OPTIONS", "/v1/models")]:
        keys = (None, "another", server.key)
        assert [status(server, method, path, key) for key in keys] == [401, 401, 200]


def test_it_ends_though_ray_kills_its_workers_children_first(start, tmp_path):
    def family():
        found = psutil.process_iter(["cmdline"])
        return [p for p in found if f"--model={tmp_path}" in (p.info["cmdline"] or ())]

    start()
    (child,) = (process for process in family() if process.ppid() == os.getpid())
    child.kill()
    start.engines.clear()
    until(lambda: not family(), 30)
