"""What a run holds must not grow with its length, nor with the square of a group's."""

import gc
import os
from itertools import accumulate

import psutil
import pytest
import ray
import torch
from ray._private import internal_api

import rlvlm
from rlvlm.models.forward import head
from rlvlm.workers.training.fsdp import FsdpEngine
from tests import tiny as tiny_models
from tests.engines import made_up_rollout, prompt_lengths, ready_to_update, training_setup
from tests.rows import image_row, text_row, write_jsonl
from tests.runs import before_step, small_run

pytestmark = pytest.mark.slow


@pytest.mark.extra
def test_memory_is_flat_over_200_steps_of_distinct_images(
    tiny, tmp_path, pool, pooled, monkeypatch
):
    """Each step's pixels take 0.8 MB, so keeping them would add 120 MB."""
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "trainer.steps=200", "trainer.save_every=0"]
    run += ["trainer.prompts_per_step=1", "rollout.n=2", "rollout.max_tokens=1", "check.scan_s=0"]
    run += ["model.processor.max_pixels=32768", "actor.gradient_checkpointing=false"]
    write_jsonl(tmp_path / "rows.jsonl", [image_row(seed, (256, 128)) for seed in range(200)])
    processes = {"driver": os.getpid()}
    for role in ("rollout", "actor", "reference", "data"):
        processes[role] = ray.get(pool(role, 1)[0].__ray_call__.remote(lambda _: os.getpid()))
    readings = []

    def read():
        gc.collect()
        found = {name: psutil.Process(pid).memory_info() for name, pid in processes.items()}
        store = internal_api.get_memory_info_reply(internal_api.get_state_from_address(address))
        own = {name: memory.rss - memory.shared for name, memory in found.items()}
        readings.append(own | {"store": store.store_stats.object_store_bytes_used})

    address = ray.get_runtime_context().gcs_address
    for step in (50, 200):
        before_step(monkeypatch, step, read)
    rlvlm.train(run)
    growth = {name: (readings[1][name] - readings[0][name]) / 1e6 for name in readings[0]}
    print("Growth in MB:", growth)
    assert readings[0]["store"] > 0 and max(growth.values()) < 25, growth


@pytest.mark.extra
def test_a_long_group_holds_neither_all_its_logits_nor_an_attention_matrix(
    tmp_path, one_rank, monkeypatch
):
    monkeypatch.setitem(tiny_models.TEXT, "vocab_size", 150_000)
    monkeypatch.setitem(tiny_models.TEXT, "hidden_size", 8)
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", head.CHUNK_LOGITS)  # As on a GPU.
    engine = FsdpEngine(training_setup(tiny_models.build("llama", tmp_path)))
    distribution = engine.policy.distribution
    distribution.banned = distribution.banned[:300]  # As in real models. Banning all is slow.
    batch = made_up_rollout(engine.spec, [text_row() | {"prompt": "x" * 6125}], [256] * 8)
    assert sum(prompt_lengths(batch)) + len(batch["completion_ids"].values()) == 8192
    batch = ready_to_update(batch, engine.setup.algorithm)
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        assert engine.update(batch, lr=0.0)["grad_norm"] > 0

    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    print("Largest tensor and peak in MB:", max(sizes) / 1e6, max(accumulate(sizes)) / 1e6)
    assert max(sizes) <= 2**28 and max(accumulate(sizes)) < 2048 * 150_000 * 4
    matrices = [shape[-2:] for event in events for shape in event.shapes() if len(shape) > 1]
    # The head's chunks are 2,048 tokens by more words than the group has tokens.
    assert matrices and not [shape for shape in matrices if 512 < min(shape) <= max(shape) <= 8192]
