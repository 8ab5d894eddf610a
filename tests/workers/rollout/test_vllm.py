"""Real vLLM in a Ray actor, fed by a real actor. It takes one process per model."""

from contextlib import ExitStack

import pytest
import torch

from rlvlm.batch import column, completions
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Sampling
from rlvlm.workers.rollout.group import RolloutGroup
from rlvlm.workers.runtime.hardware import Hardware
from rlvlm.workers.runtime.placement import start_local_workers
from rlvlm.workers.training.group import TrainingGroup
from tests.engines import prompt_batch, rollout_setup, training_setup
from tests.rows import mixed_rows, video_row

pytestmark = pytest.mark.slow

# Qwen3-VL-MoE is in e2e/test_both_engines.py.
FAMILIES = {
    "qwen3_vl": "image video",
    "qwen2_vl": "image video",
    "qwen2_5_vl": "image video",
    "qwen3_5": "image video",
    "idefics3": "image",
    "smolvlm": "image",
    "llava": "image",
    "gemma3": "",
    "llama": "",
}
EXTRA = ("qwen2_5_vl", "qwen3_5", "idefics3", "llava", "gemma3")
# Half-size tiles, as in the quickstart.
SMALL_TILES = (
    "model.processor={max_image_size:{longest_edge:16},size:{longest_edge:32},image_seq_len:1}"
)
ROUTES = {"qwen3_vl": "ipc", "qwen2_5_vl": "nccl", "llama": "nccl"}
SAMPLING = Sampling(n=3, temperature=0.6, max_tokens=12)


def test_a_vllm_build_for_this_machine_is_installed():
    assert Hardware.detect().rollout_engine("auto") == "vllm"


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.extra] * (f in EXTRA)) for f in FAMILIES]
)
def test_log_probs_match_the_actor_before_and_after_an_update(tiny, pool, family):
    overrides = ["rollout.temperature=0.6", "algorithm.kl_coef=0", "rollout.bucket_mb=1"]
    overrides += [SMALL_TILES] if family == "smolvlm" else []
    overrides += ["model.lora.rank=8"] if family == "qwen2_vl" else []  # On the tower too.
    overrides += ["rollout.tensor_parallel=2"] if family == "llama" else []
    media, rows = dict.fromkeys(FAMILIES[family].split(), 2), mixed_rows(FAMILIES[family])
    if "video" in media:
        rows.append(video_row(frames=12))  # It lasts longer than it is wide.
    # On a CPU, vLLM has Qwen3.5's recurrent layers only in bf16, whose rounding is far coarser.
    dtype, noise = (torch.bfloat16, 0.05) if family == "qwen3_5" else (torch.float32, 1e-4)
    with ExitStack() as cleanup:
        setup = rollout_setup(tiny(family), *overrides, media=media, dtype=dtype)
        actor_setup = training_setup(tiny(family), *overrides, dtype=dtype)
        actor = TrainingGroup("actor", pool("actor", 1), actor_setup)
        route = ROUTES.get(family, "host")
        rollout = RolloutGroup(start_local_workers(1, cleanup), "vllm", setup, route=route)
        rollout.sync.bucket_bytes = 2**16
        actor.ready()
        rollout.ready()
        spec = ModelSpec(setup.model)
        prompts = prompt_batch(spec, rows)

        def gaps(batch):
            """The mean for each row, so that a wrong modality can't hide behind the others."""
            found = actor.log_probs(batch).split(batch["completion_lengths"].sum(1).tolist())
            pairs = zip(found, column(batch, "rollout_log_probs"), strict=True)
            return torch.stack([(ours - theirs).abs().mean() for ours, theirs in pairs])

        rollout.load_weights(actor)
        before = rollout.generate(prompts, SAMPLING)
        assert gaps(before).max() < noise, gaps(before)
        again = rollout.generate(prompts, SAMPLING)
        assert torch.equal(again["completion_ids"].values(), before["completion_ids"].values())
        assert len({tuple(ids.tolist()) for ids in completions(before)[0]}) == SAMPLING.n

        before["advantages"] = torch.ones(len(before), SAMPLING.n)
        actor.update(before, lr=1e-2, max_tokens=12, seed=0)
        assert gaps(before).min() > 0.1
        if route == "ipc":  # As when colocated. On a CPU, sleep only pauses the scheduler.
            rollout.hold(())
            rollout.hold({"weights"})
        rollout.load_weights(actor)
        rollout.hold({"weights", "cache"})
        after = rollout.generate(prompts, SAMPLING)
        assert gaps(after).max() < noise, gaps(after)

        if family == "qwen3_vl":
            check_ends_and_bans(rollout, prompts, spec)


def check_ends_and_bans(rollout, prompts, spec):
    hot = rollout.generate(prompts, Sampling(n=8, temperature=2.0, max_tokens=100))
    assert not torch.isin(hot["completion_ids"].values(), torch.tensor(spec.banned_ids)).any()
    sampled = [ids.tolist() for group in completions(hot) for ids in group]
    for ids, truncated in zip(sampled, hot["truncated"].flatten(), strict=True):
        assert not set(ids[:-1]) & set(spec.end_ids)
        assert bool(truncated) == (ids[-1] not in spec.end_ids)
    assert {ids[-1] for ids in sampled if len(ids) < 100} == set(spec.end_ids)
    endless = Sampling(n=8, temperature=2.0, max_tokens=100, ignore_eos=True)
    assert (rollout.generate(prompts, endless)["completion_lengths"] == 100).all()
