"""Agents on other people's libraries, and in another language, train as they are."""

import shutil

import pytest

import rlvlm
from tests.agents import agent_session, calling_model
from tests.conftest import ROOT
from tests.rows import image_row
from tests.runs import metrics, rollouts

pytestmark = [pytest.mark.slow, pytest.mark.extra, pytest.mark.usefixtures("local")]
OUTSIDE = ROOT / "tests/outside"


@pytest.mark.parametrize("name", ["agents_sdk", "langgraph", "smolagents", "node"])
def test_a_step_with_a_tool_and_an_image(tiny, tmp_path, name):
    agent = f"env.agent={OUTSIDE}/with_{name}.py:agent"
    if name == "node":
        if not shutil.which("node"):
            pytest.skip("It needs Node.js.")
        agent = f"env.command=[node,{OUTSIDE}/agent.mjs]"
    model = calling_model(tiny("qwen3_vl"), tmp_path / "model")
    run = ["trainer.steps=1", "trainer.prompts_per_step=2", "rollout.stop=['</tool_call>']"]
    run += ["data.max_prompt_tokens=6000", "env.max_tokens=2000"]
    rows = [image_row(seed) for seed in range(2)]
    folder = rlvlm.train(agent_session(model, tmp_path, agent, *run), train_data=rows)
    (logged,), lines = metrics(folder), rollouts(folder, 1)
    print({key: logged[key] for key in ("mismatch/mean_abs", "grad_norm", "env/turns")})
    assert logged["reward/failed"] == logged["reward/unscored"] == logged["env/errors"] == 0
    assert logged["mismatch/mean_abs"] < 1e-4 < logged["grad_norm"]
    assert all(call["images"] for line in lines for call in line["calls"])
    assert any("Place " in str(line["messages"]) for line in lines)
    if name != "smolagents":
        extended = [
            after["kept"] == before["kept"] + len(before["context_ids"] + before["completion_ids"])
            for line in lines
            for before, after in zip(line["calls"], line["calls"][1:], strict=False)
        ]
        assert extended and all(extended)
