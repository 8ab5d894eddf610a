"""A user's own agent on two ranks, on vLLM, and through the loss of a worker or a host."""

import threading
import time

import openai
import pytest
import ray

import rlvlm
from rlvlm.workers.rollout import client as rollout_client
from rlvlm.workers.training import client as training_client
from tests.agent_programs import user
from tests.agents import (
    agent_session,
    assert_the_agents_step_equals_the_oracle,
    demanding_session,
)
from tests.conftest import extra
from tests.hosts import until
from tests.rows import image_row, picture
from tests.sessions import recorded_by

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank", "pooled")]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        extra("qwen3_vl", ["rollout=vllm"]),
        extra("qwen3_vl_moe", ["rollout=vllm", "actor.replay_routing=true"]),
        extra("qwen3_5", ["actor.context_parallel=2"]),
        extra("qwen3_vl", ["actor=megatron", "actor.tensor_parallel=2", "env.workers=2"]),
    ],
)
def test_an_agents_gradients_are_those_of_its_calls(
    tiny, pool, tmp_path, monkeypatch, family, overrides
):
    engines = training_client.ENGINES
    monkeypatch.setitem(engines, "fsdp", "tests.engines:RecordingFsdp")
    monkeypatch.setitem(engines, "megatron", "tests.megatron_engine:RecordingMegatron")
    monkeypatch.setitem(rollout_client.ENGINES, "vllm", "tests.vllm_engine:in_turn")
    model, run = demanding_session(tiny(family), tmp_path)
    run += [*overrides, "actor.workers=2", "actor.micro_batch_tokens=900"]
    with rlvlm.Session(run) as session:
        assert_the_agents_step_equals_the_oracle(
            session, model, tmp_path, lambda: recorded_by(pool("actor", 2))
        )


@pytest.mark.extra
@pytest.mark.parametrize("limit", ["2", "{count:2,width:64,height:64}"])
def test_vllms_limit_of_images_is_for_calls_and_not_for_rows(tiny, tmp_path, monkeypatch, limit):
    def agent(images):
        create = openai.OpenAI().chat.completions.create
        with pytest.raises(openai.BadRequestError, match="3 images, over the 2 that vLLM"):
            create(model="", messages=[user("Read.", *images[:3])])
        create(model="", messages=[user("Read.", *images[:2])])
        return len(images)

    monkeypatch.setitem(rollout_client.ENGINES, "vllm", "tests.vllm_engine:in_turn")
    run = ["rollout=vllm", f"+rollout.engine_kwargs.limit_mm_per_prompt={{image:{limit},video:0}}"]
    pages = {"prompt": "Which page?", "images": [picture(n) for n in range(50)]}
    with rlvlm.Session(agent_session(tiny("qwen3_vl"), tmp_path, *run), agent=agent) as session:
        (group,) = session.sample([pages], n=2)
    assert [(episode.reward, episode.turns) for episode in group.episodes] == [(50, 1)] * 2


IMPATIENT = """
import pathlib, time
import psutil
from openai import OpenAI

def agent(folder):
    client, folder = OpenAI(timeout=3, max_retries=0), pathlib.Path(folder)
    messages = [{"role": "user", "content": "Hello."}]
    client.chat.completions.create(model="any", messages=messages)
    if (folder / "kill_host").exists():
        (folder / "kill_host").unlink(missing_ok=True)
        parents = psutil.Process().parents()
        next(p for p in parents if p.cmdline()[0].startswith("ray::RemoteEnvHost")).kill()
    (folder / "called").touch()
    while (folder / "hold").exists():
        time.sleep(0.05)
    began = time.monotonic()
    client.chat.completions.create(model="any", messages=messages)
    return time.monotonic() - began
"""


def impatient(tiny, folder):
    (folder / "impatient.py").write_text(IMPATIENT)
    agent = [f"env.agent={folder}/impatient.py:agent", f"env.kwargs.folder={folder}"]
    return agent_session(tiny("qwen3_vl"), folder, *agent, "rollout.n=2")


@pytest.mark.extra
def test_a_call_waits_for_a_replaced_worker_longer_than_its_clients_timeout(
    tiny, pool, tmp_path, capsys
):
    def replace_the_rollout():
        until((tmp_path / "called").exists)
        time.sleep(1)
        ray.kill(pool("rollout", 1)[0])
        (tmp_path / "hold").unlink()

    with rlvlm.Session(impatient(tiny, tmp_path)) as session:
        (tmp_path / "hold").touch()
        threading.Thread(target=replace_the_rollout, daemon=True).start()
        (group,) = session.sample([image_row()])
    assert [(e.turns, e.env_failure) for e in group.episodes] == [(2, None)] * 2
    assert all(episode.reward > 3 for episode in group.episodes)  # So the wait was long enough.


@pytest.mark.extra
def test_the_agents_of_a_lost_host_play_again(tiny, tmp_path, capsys):
    with rlvlm.Session([*impatient(tiny, tmp_path), "env.workers=1"]) as session:
        (tmp_path / "kill_host").touch()
        (group,) = session.sample([image_row()])
    assert [(e.turns, e.env_failure) for e in group.episodes] == [(2, None)] * 2
    assert "Replacing the host" in "".join(capsys.readouterr())
