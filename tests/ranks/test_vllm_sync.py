"""Real vLLM keeps its frozen weights, passes on its tower's features, and takes weights midway."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray
import torch

from rlvlm.batch import collate, set_tokens
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Sampling
from rlvlm.workers.rollout import client as rollout_group
from rlvlm.workers.rollout.engine import Request
from tests.conftest import extra
from tests.engines import prompt_groups, rollout_setup, training_setup
from tests.ranks.test_vllm import FAMILIES
from tests.rows import image_row, mixed_rows
from tests.runs import actor_role, rollout_role, sampled_by, start_groups

pytestmark = pytest.mark.slow
FROZEN, LORA = "model.freeze_vision=true", "model.lora={rank:4,targets:[q_proj]}"
SAMPLING = Sampling(2, 1.0, max_tokens=8, ignore_eos=True)
# On a CPU, vLLM has Qwen3.5 only in bf16.
OTHERS = [f for f in (*FAMILIES, "qwen3_vl_moe") if f != "qwen3_vl" and "qwen3_5" not in f]


@pytest.fixture
def start(pool, tiny, monkeypatch):
    monkeypatch.setitem(rollout_group.ENGINES, "vllm", "tests.vllm_engine:in_turn")

    def started(family, *overrides, engine="vllm", sleeps=False):
        overrides += ("algorithm.kl_coef=0",)
        media = dict.fromkeys(FAMILIES.get(family, "image video").split(), 2)
        setup = rollout_setup(tiny(family), *overrides, media=media)
        setup = replace(setup, longest=1024, keeps_features=FROZEN in overrides and bool(media))
        setup = replace(setup, shares_gpu=sleeps)
        table = rollout_role(setup, engine), actor_role(training_setup(tiny(family), *overrides))
        return *start_groups(pool, *table), ModelSpec(setup.model), " ".join(media)

    return started


def move(actor, batch):
    set_tokens(batch, "advantages", batch["sampled"].values())
    actor.update(batch, lr=3e-2)


def gaps(actor, batch):
    return (actor.log_probs(batch) - batch["rollout_log_probs"].values()).abs()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl", [FROZEN, LORA]),
        extra("qwen3_vl", [FROZEN, "rollout.tensor_parallel=2"]),
        *(extra(family, [FROZEN, LORA]) for family in OTHERS),
    ],
)
def test_frozen_weights_stay_and_the_actor_trains_on_vllms_features(start, family, overrides):
    rollout, actor, spec, media = start(family, *overrides)
    rows = mixed_rows(media)
    rows += rows[1:2]  # The same image twice.
    move(actor, first := sampled_by(rollout, prompt_groups(spec, rows), SAMPLING))
    assert gaps(actor, first).mean() > 1e-3
    actor.version += 1  # Features are passed on from the second update.
    rollout.load_weights()
    assert rollout.sync.plan.skipped
    batch = sampled_by(rollout, groups := prompt_groups(spec, rows), SAMPLING)
    assert [bool(g.prompt.features) for g in groups] == [bool(g.prompt.media) for g in groups]
    assert gaps(actor, batch).mean() < 1e-4
    for group in groups:
        group.prompt.features = None
    own = actor.log_probs(collate(groups))
    torch.testing.assert_close(actor.log_probs(batch), own, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl_moe", ["model.lora.rank=4"]),
        extra("qwen3_vl_moe", [LORA, "rollout.tensor_parallel=2"]),
        extra("qwen3_vl", [FROZEN]),
    ],
)
def test_after_a_sleep_vllm_gets_its_frozen_weights_from_its_own_copy(start, family, overrides):
    rollout, actor, spec, media = start(family, *overrides, sleeps=True)
    batch = sampled_by(rollout, prompt_groups(spec, mixed_rows(media)), SAMPLING)
    for _ in range(2):
        move(actor, batch)
        assert gaps(actor, batch).mean() > 1e-3 and rollout.sync.plan.skipped
        ray.get(rollout.workers[0].__ray_call__.remote(lambda w: w.engine.drop_weights()))
        rollout.load_weights()
        batch = sampled_by(rollout, prompt_groups(spec, mixed_rows(media)), SAMPLING)
        assert gaps(actor, batch).mean() < 1e-4


@pytest.mark.parametrize("family", ["qwen3_vl_moe", extra("qwen3_moe")])
def test_vllm_loads_a_projection_of_all_experts_in_one_call(start, family):
    rollout, *_ = start(family)

    def watch(worker):
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

        worker.axes, load = set(), RoutedExperts._load_w2

        def noting(layer, **named):
            worker.axes.add(named["loaded_weight"].ndim)
            return load(layer, **named)

        worker.undo = lambda: setattr(RoutedExperts, "_load_w2", load) or worker.axes
        RoutedExperts._load_w2 = noting

    ray.get(rollout.workers[0].__ray_call__.remote(watch))
    rollout.load_weights()
    assert ray.get(rollout.workers[0].__ray_call__.remote(lambda worker: worker.undo())) == {3}


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_request_goes_on_with_new_weights_and_a_later_one_shares_nothing_old(start, engine):
    rollout, actor, spec, _ = start("qwen3_vl", engine=engine)
    rows = [image_row() | {"prompt": "A long question. " * 8}] * 2  # It fills the cache's blocks.
    early, late = groups = prompt_groups(spec, rows)
    unbroken = sampled_by(rollout, prompt_groups(spec, rows[:1]), SAMPLING)
    requests = [Request(g.prompt, SAMPLING, g.seed, g.row) for g in groups]

    def run(request, steps):
        def in_the_worker(worker):
            worker.engine.submit(request)
            ends = [worker.engine.step() for _ in range(steps) if worker.engine.running]
            return {key: episodes for finished in ends for key, episodes in finished.items()}

        return ray.get(rollout.workers[0].__ray_call__.remote(in_the_worker))

    assert not run(requests[0], 3)
    move(actor, unbroken.clone())
    rollout.load_weights()
    finished = run(requests[1], 12)
    early.episodes, late.episodes = (finished[request.id] for request in requests)
    assert [group.episodes[0].segments[0].version for group in groups] == [0, 1]
    assert gaps(actor, collate([late])).max() < 1e-4
    before, after = (
        b["rollout_log_probs"].values().view(2, -1) for b in (unbroken, collate([early]))
    )
    torch.testing.assert_close(after[:, :3], before[:, :3], rtol=0, atol=1e-5)
    assert (after[:, 3] - before[:, 3]).abs().min() > 1e-3
    if engine == "vllm":
        packed = ray.get(rollout.workers[0].__ray_call__.remote(lambda w: w.engine.packed_layers()))
        assert packed and all(name.startswith("language_model") for name in packed)


def test_a_sleep_keeps_qwen4s_constant_and_not_its_scratch():
    from rlvlm.compat.vllm import prepare_qwen4_for_sleep

    model, offsets = torch.nn.Sequential(layer := torch.nn.Module()), torch.arange(-2, 0)
    layer.register_buffer("topk_indices_buffer", scratch := torch.empty(4), persistent=False)
    runner = SimpleNamespace(model_state=SimpleNamespace(ngram_context_offsets=offsets))
    prepare_qwen4_for_sleep(runner, model)
    assert [*map(id, model.buffers())] == [id(offsets)] and layer.topk_indices_buffer is scratch


def test_on_a_gpu_a_layer_that_derives_tensors_from_its_weights_is_not_loaded_in_place():
    from rlvlm.compat import vllm as compat

    class Inherits(compat.UnquantizedLinearMethod):
        pass

    class Derives(Inherits):
        def process_weights_after_loading(self, layer):
            layer.doubled = 2 * layer.weight

    layers = [SimpleNamespace(quant_method=object.__new__(kind)) for kind in (Inherits, Derives)]
    assert [compat._loads_in_place(layer, on_cpu=False) for layer in layers] == [True, False]
