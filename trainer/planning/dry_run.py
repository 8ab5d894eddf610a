"""Runs one rank of a real training engine on a fake GPU, and reports what it took."""

import gc
import math
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlvlm.compat.fake_cuda import cuda_on, stand_in
from rlvlm.models.forward.made_up import random_batch, random_prompt
from rlvlm.packing import Packing
from rlvlm.trainer.planning.fake_gpu import FakeGpu
from rlvlm.workers.runtime.offload import local
from rlvlm.workers.training.engine import TrainingEngine, TrainingSetup


@dataclass(frozen=True)
class Load:
    """`groups` prompts of `prompt` tokens, each with `n` completions of `completion` tokens."""

    groups: int
    prompt: int
    n: int
    completion: int
    #: Whether a completion may be shorter.
    ends_early: bool = True

    @property
    def tokens(self) -> int:
        return self.groups * (self.prompt + self.n * self.completion)

    def longest(self, packing: Packing) -> "Load":
        """A micro-batch of this load, as it is cut when no sequence ends early."""
        room = (packing.budget - self.prompt) // self.completion if packing.shared else 1
        piece = replace(self, groups=1, n=min(max(room, 1), self.n))
        pieces = self.groups * math.ceil(self.n / piece.n)
        return replace(piece, groups=min(max(packing.budget // piece.tokens, 1), pieces))

    def heaviest(self, packing: Packing) -> "Load":
        """The micro-batch that takes the most memory: a full one, mostly of prompts."""
        groups, n = (self.groups, self.n) if packing.shared else (self.groups * self.n, 1)
        if not self.ends_early or self.prompt + max(self.completion, 2 * n) > packing.budget:
            return self.longest(packing)
        groups = min(math.ceil(packing.budget / (self.prompt + 2 * n)), groups)
        prompt = max(min(self.prompt, packing.budget // groups - 2 * n), 1)
        room = max((packing.budget // groups - prompt) // n, 1)
        return Load(groups, prompt, n, min(room, self.completion))

    def turns(self, engine: TrainingEngine) -> int:
        """Micro-batches to reach the peak: FSDP has gradients after one; a pipeline must fill."""
        actor = engine.setup.actor
        enough = 2 if actor.engine == "fsdp" else actor.pipeline_parallel
        enough = enough if engine.setup.trains else 1
        each = self.longest(engine.packing)
        return min(enough, math.ceil(self.groups * self.n / (each.groups * each.n)))


@dataclass
class Usage:
    """One rank's tensors, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    #: The peaks while it loads, while it computes, and above `weights` while it exports them.
    loading: int
    peak: int
    exporting: int
    largest_bucket: int
    #: The pinned host memory that it waits in, and a prompt's pixels.
    offloaded: int
    pixels: int
    #: For one completion at its longest, with its share of the prompt. A recomputation is backward.
    forward_flop: float
    backward_flop: float
    notes: list[str]

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer


@contextmanager
def fake_rank(
    engine: str, setup: TrainingSetup, rank: int, ranks: int
) -> Iterator[tuple[TrainingEngine, FakeGpu]]:
    """`engine` is `module:Class`. This process can't use a real GPU, or another process group."""
    stand_in()
    engine_class = pkgutil.resolve_name(engine)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        with cuda_on(gpu := FakeGpu()):
            running = engine_class(replace(setup, made_up=True))
            # A small weight was made for real, but nothing is to be computed from it.
            gpu.values.forget([local(weight) for weight in running.offload.parts["weights"]()])
            yield running, gpu
    finally:
        dist.destroy_process_group()
        gc.collect()


def dry_run(
    engine: str, setup: TrainingSetup, rank: int, ranks: int, load: Load, bucket_bytes: int
) -> Usage:
    """`load` is the most that this rank gets in one update."""
    with fake_rank(engine, setup, rank, ranks) as (running, gpu):
        loading, packing = gpu.peak, running.packing
        longest, heaviest = load.longest(packing), load.heaviest(packing)
        gpu.reset()
        pixels = compute(running, heaviest, turns := load.turns(running), gpu)
        peak = gpu.peak
        if heaviest != longest:
            gpu.reset()
            compute(running, longest, turns := 1, gpu)
        completions, peak = turns * longest.groups * longest.n, max(peak, gpu.peak)
        flop = [gpu.flop[p, "matmul"] + gpu.flop[p, "attention"] for p in ("forward", "backward")]

        running.hold({"weights"})
        gpu.reset()
        weights, largest = gpu.allocated, 0
        running.begin_export(bucket_bytes)
        while setup.trains and (bucket := running.next_bucket()[0]):
            largest = max(largest, bucket.size)
        exporting = gpu.peak - weights
        running.hold(())
        held = {part: sum(sizes.values()) for part, sizes in running.offload.offloaded.items()}
        pinned = sum(block.nbytes for part in running.offload.blocks.values() for block in part)
        return Usage(
            weights=held["weights"],
            gradients=running.gradient_bytes(),
            optimizer=held["optimizer"],
            loading=loading,
            peak=peak,
            exporting=exporting,
            largest_bucket=largest,
            offloaded=pinned,
            pixels=pixels,
            forward_flop=flop[0] / completions,
            backward_flop=flop[1] / completions,
            notes=running.notes,
        )


def compute(engine: TrainingEngine, micro: Load, turns: int, gpu: FakeGpu | None = None) -> int:
    """An update, or a pass for log-probs, of `turns` such micro-batches. Gives a prompt's bytes."""
    spec, setup = engine.spec, engine.setup
    prompt = random_prompt(spec, micro.prompt, micro.prompt, setup.dtype)
    batch = random_batch(spec, [(prompt, [micro.completion] * micro.n)] * micro.groups * turns)
    order = [[turn + 1] * micro.n for turn in range(turns) for _ in range(micro.groups)]
    if gpu:
        fed = micro.groups * (len(prompt.ids) + micro.n * (micro.completion - 1))
        width = spec.config.get_text_config().hidden_size
        gpu.incoming_shape = (math.ceil(fed / setup.actor.tensor_parallel), 1, width)
    if setup.trains:
        engine.update(batch, setup.actor.lr, order)
    else:
        engine.log_probs(batch, True, order)
    return sum(value.nbytes for value in prompt.media.values())
