"""The routes that real vLLM reports."""

from dataclasses import replace

import pytest
import ray
import torch

import rlvlm
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Sampling
from rlvlm.workers.rollout import client as rollout_group
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.training import client as training_group
from tests.conftest import extra
from tests.engines import prompt_groups, rollout_setup, training_setup
from tests.episodes import wandering
from tests.routes import share_unlike_transformers
from tests.rows import mixed_rows
from tests.runs import (
    actor_role,
    metrics,
    rollout_role,
    rollouts,
    sampled_by,
    small_run,
    start_groups,
)

pytestmark = pytest.mark.slow
#: Prompts are cut between steps, and the cache can't hold all the sequences to their ends.
CRAMPED = "rollout.engine_kwargs={max_num_batched_tokens:72,num_gpu_blocks_override:18}"


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    monkeypatch.setitem(rollout_group.ENGINES, "vllm", "tests.vllm_engine:in_turn")


def started(pool, setup):
    actor = actor_role(training_setup(setup.model.path, dtype=setup.dtype))
    return start_groups(pool, rollout_role(replace(setup, keeps_routes=True), "vllm"), actor)[0]


def in_the_worker(rollout, function):
    return ray.get(rollout.workers[0].__ray_call__.remote(function))


def watch_the_scheduler(worker):
    """Notes each preemption, and the tokens that each request finds in the cache."""
    scheduler = worker.engine.llm.llm_engine.engine_core.engine_core.scheduler
    preempt, schedule = scheduler._preempt_request, scheduler.schedule
    worker.preempted, worker.cached = [], []

    def scheduled(*args, **named):
        step = schedule(*args, **named)
        worker.cached += [request.num_computed_tokens for request in step.scheduled_new_reqs]
        return step

    scheduler.schedule = scheduled
    scheduler._preempt_request = lambda *a, **k: worker.preempted.append(1) or preempt(*a, **k)


@pytest.mark.parametrize("ranks", [1, extra(2)])
def test_cached_cut_and_preempted_tokens_have_their_routes(tiny, pool, ranks):
    path, rows = tiny("qwen3_vl_moe"), [*mixed_rows("image"), {"prompt": "A long one. " * 12}]
    setup = rollout_setup(path, CRAMPED, f"rollout.tensor_parallel={ranks}", media={"image": 2})
    rollout, groups = started(pool, setup), prompt_groups(ModelSpec(setup.model), rows)
    in_the_worker(rollout, watch_the_scheduler)
    batch = sampled_by(rollout, groups, Sampling(3, 1.0, max_tokens=60, stop=["a"]))
    assert share_unlike_transformers(path, rows, batch) == 0
    assert in_the_worker(rollout, lambda worker: worker.preempted and any(worker.cached))

    (episode,) = rollout.sample(Request(groups[0].prompt, Sampling(max_tokens=3), 0, 0))
    assert len(episode.ids) == 3 and not episode.routes

    def stop_capturing(model):
        *_, last = (own for own in model.modules() if hasattr(own, "router"))
        last.router.capture_fn.func.__self__.device_buffer.zero_()
        last.router.set_capture_fn(None)

    if ranks == 1:
        in_the_worker(rollout, lambda worker: worker.engine.llm.apply_model(stop_capturing))
        with pytest.raises(Exception, match="did not report the experts of every layer"):
            sampled_by(rollout, groups[:1], Sampling(1, 1.0, max_tokens=3))


@pytest.mark.extra
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gemma4", "qwen3_5_moe"])
def test_other_families_report_their_routes(tiny, pool, family):
    # On a CPU, vLLM has Qwen3.5's recurrent layers only in bf16, which changes a few choices.
    dtype, most = (torch.bfloat16, 0.05) if family == "qwen3_5_moe" else (torch.float32, 0)
    setup = rollout_setup(tiny(family), media={"image": 0, "video": 0}, dtype=dtype)
    rows = [{"prompt": "Short."}, {"prompt": "Longer than a recurrent model's block. " * 40}]
    rollout = started(pool, replace(setup, longest=2048))
    in_the_worker(rollout, watch_the_scheduler)
    groups = prompt_groups(ModelSpec(setup.model), rows)
    for tokens in (20, 3):
        batch = sampled_by(rollout, groups, Sampling(2, 1.0, max_tokens=tokens))
        assert share_unlike_transformers(tiny(family), rows, batch) <= most
    assert in_the_worker(rollout, lambda worker: any(worker.cached))


@pytest.mark.extra
@pytest.mark.usefixtures("pooled")
def test_a_disturbed_actor_uses_vllms_experts_over_all_turns(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(training_group.ENGINES, "fsdp", "tests.routes:Disturbed")
    run = [*small_run(tiny("qwen3_vl_moe"), tmp_path), *wandering(tmp_path), "rollout=vllm"]
    folder = rlvlm.train(
        [*run, "actor.replay_routing=true", "algorithm.kl_coef=0", "actor.lr=1e-2"]
    )
    assert [line["actor/routing_differs"] > 0.5 for line in metrics(folder)] == [True, True]
    assert len({line["turns"] for line in rollouts(folder, 2)}) > 2


@pytest.mark.extra
def test_vllm_without_its_prefix_cache_is_refused(tiny, pool):
    setup = rollout_setup(tiny("mixtral"), "rollout.engine_kwargs={enable_prefix_caching:false}")
    with pytest.raises(Exception, match="(?s)requires prefix caching.*unset actor.replay_routing"):
        started(pool, setup)
