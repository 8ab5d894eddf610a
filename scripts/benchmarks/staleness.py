"""Times the real driver and Ray with and without `trainer.max_staleness`, on sleeping engines."""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlvlm
from rlvlm.batch import collate
from rlvlm.episode import Episode, Segment
from rlvlm.packing import tokens_fed
from rlvlm.settings import Sampling
from rlvlm.trainer.storage.folder import read_lines
from rlvlm.workers.rollout import client as rollout_group
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.cluster import LOOPBACK_ONLY
from rlvlm.workers.training import client as training_group
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.benchmarks import sleepers
from scripts.benchmarks.rewards import checksum
from scripts.benchmarks.sleepers import LONG, Times
from scripts.benchmarks.works import SMOLLM
from tests import engines

STEPS, ROWS = 12, [{"prompt": "Continue: " + "red " * 32, "answer": 0}] * 2


def time_staleness(dtype: torch.dtype) -> None:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_ONLY["GLOO_SOCKET_IFNAME"])
        times = _measured(dtype)
        shown = ", ".join(f"{name} {1e3 * value:.1f}" for name, value in times._asdict().items())
        print(f"\nstaleness: the engines sleep for what real ones took, in ms: {shown}", flush=True)
        patch.setenv(sleepers.VARIABLE, json.dumps(times))
        patch.setenv("PYTHONPATH", str(Path.cwd()))
        patch.setitem(rollout_group.ENGINES, "transformers", f"{sleepers.__name__}:Rollout")
        patch.setitem(training_group.ENGINES, "fsdp", f"{sleepers.__name__}:Training")
        rates = {ahead: _tokens_per_s(ahead) for ahead in (0, 1, 2)}
    for ahead, rate in rates.items():
        print(f"max_staleness={ahead}: {rate:.1f} tokens a second, {rate / rates[0]:.2f} times")


def _tokens_per_s(ahead: int) -> float:
    """Over the whole run, with its first step, which nothing overlaps."""
    settings = {"model.path": SMOLLM, "rollout": "transformers", "rollout.max_tokens": LONG}
    settings |= {"cluster.placement": "split", "trainer.max_staleness": ahead}
    settings |= {"trainer.steps": STEPS, "trainer.prompts_per_step": 2, "trainer.save_every": 0}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        settings["trainer.output_dir"] = scratch
        folder = rlvlm.train(settings, train_data=ROWS, rewards=[checksum])
        lines = list(read_lines(folder / "metrics.jsonl"))
    return sum(line["tokens"] for line in lines) / sum(line["time/step"] for line in lines)


def _measured(dtype: torch.dtype) -> Times:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rollout = TransformersEngine(engines.rollout_setup(SMOLLM, dtype=dtype))
    overrides = "actor.gradient_checkpointing=false", "algorithm.kl_coef=0"
    actor = FsdpEngine(engines.training_setup(SMOLLM, *overrides, dtype=dtype))
    groups, steps = engines.prompt_groups(rollout.spec, ROWS), {}
    for n in (1, 16):
        request = Request(
            groups[0].prompt, Sampling(n, 1.0, max_tokens=LONG, ignore_eos=True), 0, 0
        )
        rollout.submit(request)
        prefill = _seconds(rollout.step, 1)
        steps[n] = _seconds(rollout.step, 30)
        rollout.abort({request.id})
    for group in groups:
        turns = (Segment(np.full(n, 9), sampled=True) for n in sleepers.lengths(group.row))
        group.episodes = [Episode([turn], reward=index) for index, turn in enumerate(turns)]
    batch = engines.ready_to_update(collate(groups), actor.setup.algorithm)
    fed, each = tokens_fed(batch, True), (steps[16] - steps[1]) / 15
    update = _seconds(lambda: actor.update(batch, 0.0), 3) / fed
    reference = _seconds(lambda: actor.log_probs(batch), 3) / fed
    sync = _seconds(lambda: engines.sync(actor, rollout, 2**28), 3)
    dist.destroy_process_group()
    return Times(prefill, steps[1] - each, each, reference, update, sync)


def _seconds(work: Callable[[], Any], repeats: int) -> float:
    moments = [time.perf_counter()]
    for _ in range(repeats):
        work()
        moments.append(time.perf_counter())
    return float(np.median(np.diff(moments)))
