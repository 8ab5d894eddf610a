"""Real vLLM in a Ray actor, fed by a real actor."""

import re
from dataclasses import replace

import pytest
import ray
import torch

from rlvlm.batch import by_episode, collate, column, set_tokens
from rlvlm.chat.conversation import ToolResult
from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Sampling
from rlvlm.settings.data import DataSettings
from rlvlm.workers.rollout import client as rollout_group
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.runtime.hardware import Hardware
from tests.engines import (
    RecordingFsdp,
    assert_streams,
    prompt_groups,
    rollout_setup,
    training_setup,
)
from tests.rows import mixed_rows, picture, video_row
from tests.runs import (
    actor_role,
    command,
    metrics,
    rollout_role,
    sampled_by,
    small_run,
    start_groups,
    use_workers,
)

pytestmark = pytest.mark.slow

# Qwen3-VL-MoE is in the last test.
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
    "qwen3_5_moe": "image video",
    "internvl": "image video",
    "internvl_qwen2": "image video",
    "glm4v": "image video",
    "mistral3": "image",
    "mistral3_mini": "image",
    "gemma4_small": "image video",
    "gemma4": "",
    "gemma4-causal": "image video",
    "gemma2": "",
    "mistral": "",
}
EXTRA = FAMILIES.keys() - {"qwen3_vl", "smolvlm"}
# Options that bound the size of images, which vLLM must follow.
BOUNDS = {
    "qwen3_vl": "max_pixels=1024",
    "internvl": "max_patches=2",
    "glm4v": "size={shortest_edge:256,longest_edge:4096}",
    "mistral3": "size={longest_edge:48}",
}
# Half-size tiles, as in the quickstart.
SMALL_TILES = (
    "model.processor={max_image_size:{longest_edge:16},size:{longest_edge:32},image_seq_len:1}"
)
ROUTES = {"qwen3_vl": "ipc", "qwen2_vl": "nccl", "qwen2_5_vl": "nccl", "llama": "nccl"}
SAMPLING = Sampling(n=3, temperature=0.6, max_tokens=12)


@pytest.fixture
def workers(pool, monkeypatch):
    """All the engines take turns in one process, since importing vLLM takes longest."""
    monkeypatch.setitem(rollout_group.ENGINES, "vllm", "tests.vllm_engine:in_turn")
    return pool


def test_a_vllm_build_for_this_machine_is_installed():
    assert Hardware.detect().rollout_engine("auto") == "vllm"


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.extra] * (f in EXTRA)) for f in FAMILIES]
)
def test_log_probs_match_the_actor_before_and_after_an_update(tiny, workers, family):
    overrides = ["rollout.temperature=0.6", "algorithm.kl_coef=0"]
    overrides += [SMALL_TILES] if family == "smolvlm" else []
    overrides += ["model.lora.rank=8"] if family == "qwen2_vl" else []  # On the tower too.
    overrides += ["rollout.tensor_parallel=2"] if family == "llama" else []
    overrides += [f"model.processor.{BOUNDS[family]}"] if family in BOUNDS else []
    media, rows = dict.fromkeys(FAMILIES[family].split(), 2), mixed_rows(FAMILIES[family])
    if "video" in media:
        rows.append(video_row(frames=12))  # It lasts longer than it is wide.
        cut = {"video": [picture(n, (96, 64)) for n in range(16)], "sample_fps": 1, "video_end": 4}
        rows.append(video_row() | {"videos": [cut]})
        rows.append(video_row(frames=5) | {"images": [picture(3)], "prompt": "<video>, <image>?"})
        clip = video_row()["videos"][0]  # With another last frame, the ids are the same.
        rows.append(video_row() | {"videos": [[*clip[:3], picture(4, (32, 32))]]})
        if family != "glm4v":
            rows.append(video_row() | {"videos": [clip[::-1], clip]})
    # On a CPU, vLLM has Qwen3.5's recurrent layers only in bf16, whose rounding is far coarser.
    dtype, noise = (torch.bfloat16, 0.05) if "qwen3_5" in family else (torch.float32, 1e-4)
    setup = rollout_setup(tiny(family), *overrides, media=media, dtype=dtype)
    setup = replace(setup, longest=1024)  # Gemma 4 gives each frame 64 tokens.
    training, route = training_setup(tiny(family), *overrides, dtype=dtype), ROUTES.get(family)
    table = rollout_role(setup, "vllm"), actor_role(training)
    rollout, actor = start_groups(workers, *table, sync=route or "host")
    rollout.sync.bucket_bytes = 2**16
    spec = ModelSpec(setup.model)
    prompts = prompt_groups(spec, rows)
    if family == "internvl":  # As if an earlier turn had sampled it.
        prompts[0].prompt.ids[-3] = spec.tokenizer.convert_tokens_to_ids("<video>")

    def gaps(batch):
        """The mean for each row, so that a wrong modality can't hide behind the others."""
        found = actor.log_probs(batch).split(batch["completion_lengths"].sum(1).tolist())
        pairs = zip(found, column(batch, "rollout_log_probs"), strict=True)
        return torch.stack([(ours - theirs).abs().mean() for ours, theirs in pairs])

    def in_the_worker(function):
        return ray.get(rollout.workers[0].__ray_call__.remote(lambda w: function(w.engine)))

    before = sampled_by(rollout, prompts, SAMPLING)
    assert gaps(before).max() < noise, gaps(before)
    again = sampled_by(rollout, prompts, SAMPLING)
    assert torch.equal(again["completion_ids"].values(), before["completion_ids"].values())
    assert len({tuple(ids.tolist()) for ids in by_episode(before)[0]}) == SAMPLING.n
    if family == "qwen3_vl":
        in_the_worker(lambda engine: assert_streams(engine, prompts))
        assert in_the_worker(lambda engine: engine.holds_one_copy_of(prompts[3].prompt))

    if "video" in media:
        turns = with_a_second_turn(rollout, spec, rows[3])
        assert gaps(turns).max() < noise, gaps(turns)

    set_tokens(before, "advantages", before["sampled"].values())
    actor.update(before, lr=1e-2)
    assert gaps(before).min() > 0.1
    if route == "ipc":  # As when colocated. On a CPU, sleep only pauses the scheduler.
        rollout.hold(())
        rollout.hold({"weights"})
        in_the_worker(lambda engine: engine.spoil_scratch_buffers())
    rollout.load_weights()
    rollout.hold({"weights", "cache"})
    after = sampled_by(rollout, prompts, SAMPLING)
    assert gaps(after).max() < noise, gaps(after)

    if family == "qwen3_vl":
        check_ends_and_bans(rollout, prompts, spec)
        check_stops(rollout, prompts, spec)
        check_a_prompt_that_is_cut_between_steps(rollout, spec)
        check_cuts(rollout, prompts, actor)
        assert torch.cuda.is_available() or in_the_worker(lambda engine: engine.fused_norms())


@pytest.mark.extra
def test_vllms_own_processor_gives_a_video_the_same_log_probs(tiny, workers, monkeypatch):
    monkeypatch.setitem(rollout_group.ENGINES, "vllm", "tests.vllm_engine:with_raw_media")
    model, warm = tiny("qwen3_vl"), "rollout.temperature=0.6"
    setup = rollout_setup(model, warm, media={"image": 2, "video": 2})
    table = rollout_role(setup, "vllm"), actor_role(training_setup(model, warm))
    (rollout, actor), spec = start_groups(workers, *table), ModelSpec(setup.model)
    spec.adapter.has_vllm_media = False
    prompts = prompt_groups(spec, [video_row(), video_row(frames=12)])
    assert all(group.prompt.raw_media["video"] for group in prompts)
    batch = sampled_by(rollout, prompts, SAMPLING)
    assert (actor.log_probs(batch) - batch["rollout_log_probs"].values()).abs().max() < 1e-3


def with_a_second_turn(rollout, spec, row):
    """A batch of one episode, which is shown two images after its first turn."""
    (group,), one = prompt_groups(spec, [row]), replace(SAMPLING, n=1)
    sampled_by(rollout, [group], one)
    segments = group.episodes[0].segments
    encoder = ObservationEncoder(PromptEncoder(spec, DataSettings()))
    said = [ToolResult([picture(5), "and", picture(6, (32, 64))])]
    opened = open_rows([row], DataSettings(), "data.train")[0]
    segments.append(encoder.encode_results(opened, said, int(segments[0].ids[-1]), 999).segment)
    (turn,) = rollout.sample(Request(group.prompt, one, 0, 0, [*segments]))
    segments += turn.segments
    return collate([group])


def check_ends_and_bans(rollout, prompts, spec):
    hot = sampled_by(rollout, prompts, Sampling(n=8, temperature=2.0, max_tokens=100))
    assert not torch.isin(hot["completion_ids"].values(), torch.tensor(spec.banned_ids)).any()
    sampled = [ids.tolist() for group in by_episode(hot) for ids in group]
    for ids, truncated in zip(sampled, hot["truncated"].flatten(), strict=True):
        assert not set(ids[:-1]) & set(spec.end_ids)
        assert bool(truncated) == (ids[-1] not in spec.end_ids)
    assert {ids[-1] for ids in sampled if len(ids) < 100} == set(spec.end_ids)
    endless = Sampling(n=8, temperature=2.0, max_tokens=100, ignore_eos=True)
    assert (sampled_by(rollout, prompts[:2], endless)["completion_lengths"] == 100).all()


def check_a_prompt_that_is_cut_between_steps(rollout, spec):
    """Together, these prompts are more than vLLM computes in one step."""
    groups = prompt_groups(spec, [{"prompt": f"{index} " + "a" * 450} for index in range(12)])
    together = by_episode(sampled_by(rollout, groups, SAMPLING))
    for group, expected in zip(groups, together, strict=True):
        torch.testing.assert_close(by_episode(sampled_by(rollout, [group], SAMPLING))[0], expected)


def check_stops(rollout, prompts, spec):
    """One has two tokens, and one is a special token."""
    free = Sampling(n=8, temperature=2.0, max_tokens=60, ignore_eos=True)
    sampled = [ids.tolist() for ids in by_episode(sampled_by(rollout, prompts[:1], free))[0]]
    stops = [
        "<|im_start|>",
        re.findall("[a-zA-Z0-9]{2}", spec.tokenizer.decode(sum(sampled, [])))[0],
    ]
    batch = sampled_by(rollout, prompts[:1], replace(free, stop=stops))
    for whole, ids, truncated in zip(
        sampled, by_episode(batch)[0], batch["truncated"][0], strict=True
    ):
        texts = [spec.tokenizer.decode(whole[:end]) for end in range(61)]
        ends = [end for end, text in enumerate(texts) if any(stop in text for stop in stops)]
        assert ids.tolist() == whole[: min(ends, default=60)] and bool(truncated) == (not ends)
    assert not batch["truncated"].all()


def check_cuts(rollout, prompts, actor):
    sampling = replace(SAMPLING, min_p=0.1, top_k=20, top_p=0.8)
    batch, worker = sampled_by(rollout, prompts, sampling), actor.workers[0]
    assert (actor.log_probs(batch) - batch["rollout_log_probs"].values()).abs().mean() > 0.1
    cut = {"truncation": sampling.truncation}
    ray.get(worker.__ray_call__.remote(lambda w: vars(w.engine.policy.distribution).update(cut)))
    assert (actor.log_probs(batch) - batch["rollout_log_probs"].values()).abs().mean() < 1e-4


@pytest.mark.extra
def test_fsdp_and_megatron_give_the_same_steps(tiny, workers, one_rank, tmp_path, monkeypatch):
    # FSDP starts from the Hub's layout of the experts, and Megatron from transformers'.
    RecordingFsdp(training_setup(tiny("qwen3_vl_moe"))).save_model(tmp_path / "hub")
    runs = {
        "fsdp": [f"model.path={tmp_path}/hub", "reference.workers=1"],
        "megatron": ["actor.expert_parallel=2"],
    }
    use_workers(workers, monkeypatch)
    for engine, own in runs.items():
        overrides = small_run(tiny("qwen3_vl_moe"), tmp_path / engine, "image video")
        overrides += [f"actor={engine}", "rollout=vllm", "trainer.steps=3", "actor.workers=2"]
        # Its weights would put each engine's rounding of log-probs, about 3e-7, into the loss.
        overrides += ["algorithm.rollout_correction=none"]
        assert command("train", *overrides, "actor.lr=1e-4", *own) == 0
    lines = {engine: metrics(tmp_path / engine / "run") for engine in runs}

    assert len(lines["fsdp"]) == 3
    for fsdp, megatron in zip(lines["fsdp"], lines["megatron"], strict=True):
        assert max(fsdp["mismatch/mean_abs"], megatron["mismatch/mean_abs"]) < 1e-4
        assert megatron["reward/mean"] == fsdp["reward/mean"]
        assert megatron["grad_norm"] == pytest.approx(fsdp["grad_norm"], rel=1e-3)
        assert megatron["kl"] == pytest.approx(fsdp["kl"], rel=1e-3)
        # With equal lengths, the first loss is 0 but for rounding.
        assert megatron["loss"] == pytest.approx(fsdp["loss"], rel=1e-3, abs=1e-7)
