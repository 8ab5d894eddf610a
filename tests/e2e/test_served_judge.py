"""A judge that the run serves itself, with vLLM's own server or transformers'."""

import os
import signal
import subprocess
import sys
import time
import uuid
from http.client import HTTPConnection

import psutil
import pytest
import torch
import transformers as tf

from tests.processes import assert_only_loopback, environment, traced
from tests.runs import metrics, rollouts, small_run

pytestmark = pytest.mark.slow

#: The policy stays on the quicker engine, whatever serves the judge.
DRIVER = """
from dataclasses import replace
from rlvlm.trainer.cli import main
from rlvlm.workers import table
role = table._judge_role
table._judge_role = lambda *args: replace(role(*args), engine="{}")
main()
"""
#: It holds the second step back until the test is ready.
WAITS = """
import pathlib, time
def waits(completions: list[str], step):
    while step[0] == 2 and not pathlib.Path("go").exists():
        time.sleep(0.1)
    return [0] * len(completions)
"""


@pytest.fixture
def judge(tiny, tmp_path):
    """A vision-language model whose every token is 1."""
    model = tf.AutoModelForImageTextToText.from_pretrained(tiny("qwen3_vl-untied"))
    processor = tf.AutoProcessor.from_pretrained(tiny("qwen3_vl-untied"))
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 100
        model.lm_head.weight[processor.tokenizer.convert_tokens_to_ids("1"), 0] = 100
    for part in (model, processor):
        part.save_pretrained(tmp_path / "judge")
    return tmp_path / "judge"


def marked(mark):
    found = psutil.process_iter(["environ", "cmdline", "status"])
    return [p for p in found if mark in (p.info["environ"] or ()) and p.info["status"] != "zombie"]


@pytest.mark.extra
@pytest.mark.parametrize(
    ("engine", "dies"), [("vllm", False), ("transformers", True), ("vllm", True)]
)
def test_it_scores_is_replaced_and_ends_with_the_run(tiny, tmp_path, judge, engine, dies):
    (tmp_path / "waits.py").write_text(WAITS)
    flagged = engine == "vllm" and dies
    run = small_run(tiny("qwen3_vl"), tmp_path) + ["algorithm.kl_coef=0", "trainer.steps=3"]
    run += [
        "reward.functions=[judge,waits.py:waits]",
        f"reward.kwargs.judge={{path:{judge},max_tokens:1}}",
    ]
    run += ["reward.kwargs.judge.engine_kwargs.max_model_len=2048"] * flagged
    mark, log = f"MARK_{uuid.uuid4().hex}", tmp_path / "log"
    train = [*traced(tmp_path), sys.executable, "-c", DRIVER.format(engine), "train", *run]
    with log.open("w") as out:
        options = {"env": environment(**{mark: "1"}), "cwd": tmp_path, "stdout": out, "stderr": out}
        process = subprocess.Popen(train, **options)
    try:
        while process.poll() is None and "Step 1/" not in log.read_text():
            time.sleep(0.2)
        servers = [p for p in marked(mark) if "--host=127.0.0.1" in p.info["cmdline"]]
        servers = [p for p in servers if "-P" in p.info["cmdline"]]  # Not its guard.
        assert len(servers) == 1, log.read_text()
        assert ("--max-model-len=2048" in servers[0].info["cmdline"]) == flagged
        port = next(flag[7:] for flag in servers[0].info["cmdline"] if flag.startswith("--port="))
        for path in ("/health", "/docs", "/metrics", "/v1/models"):
            connection = HTTPConnection("127.0.0.1", int(port), timeout=60)
            connection.request("GET", path)
            with connection.getresponse() as response:
                assert response.status == 401, path
        if dies:
            os.kill(servers[0].pid, signal.SIGKILL)
        (tmp_path / "go").touch()
        # strace ends only when every process of the run has.
        assert process.wait(400) == 0, log.read_text()
    finally:
        for left in marked(mark):
            left.kill()
    assert ("Replacing the judge workers" in log.read_text()) == dies
    assert f"judge: 1 × {engine}" in log.read_text() and len(metrics(tmp_path / "run")) == 3
    assert {line["reward"] for step in (1, 2, 3) for line in rollouts(tmp_path / "run", step)} == {
        1
    }
    assert_only_loopback(tmp_path)
