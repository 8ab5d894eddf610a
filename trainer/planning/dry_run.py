"""Runs one rank of a real training engine on a fake GPU, and reports what it took."""

import gc
import math
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch.distributed as dist
from tensordict import TensorDict
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlvlm.batch import column, from_rows, rows_of
from rlvlm.compat.fake_cuda import cuda_on, stand_in
from rlvlm.episode import Segment
from rlvlm.models.forward.made_up import as_another, random_batch, random_prompt
from rlvlm.packing import Packing, tokens_fed
from rlvlm.trainer.planning.episodes import Play, cost, made_up_group, micro_batches
from rlvlm.trainer.planning.fake_gpu import FakeGpu
from rlvlm.workers.runtime.offload import local
from rlvlm.workers.sync.kept import SyncPlan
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
    #: If the completions are episodes with observations.
    play: Play | None = None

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
    #: The pinned host memory that it waits in, and a group's pixels.
    offloaded: int
    pixels: int
    #: For one completion at its longest, with its share of the prompt. A recomputation is backward.
    forward_flop: float
    backward_flop: float
    notes: list[str]
    sync_plan: SyncPlan
    #: The tokens in the longest sequence.
    longest: int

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
        loading = gpu.peak
        gpu.reset()
        measure = _run_episodes if load.play else _run_completions
        peak, completions, pixels = measure(running, load, gpu)
        flop = [gpu.flop[p, "matmul"] + gpu.flop[p, "attention"] for p in ("forward", "backward")]

        running.hold({"weights"})
        gpu.reset()
        weights, largest = gpu.allocated, 0
        running.begin_export(bucket_bytes, plan=(plan := running.sync_plan()))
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
            sync_plan=plan,
            longest=load.prompt + (load.play.longest if load.play else load.completion),
        )


def _run_completions(engine: TrainingEngine, load: Load, gpu: FakeGpu) -> tuple[int, float, int]:
    """Gives the peak, the completions that the GPU's FLOP are for, and a group's pixel bytes."""
    longest, heaviest = load.longest(engine.packing), load.heaviest(engine.packing)
    pixels = compute(engine, heaviest, turns := load.turns(engine), gpu)
    peak = gpu.peak
    if heaviest != longest:
        gpu.reset()
        compute(engine, longest, turns := 1, gpu)
    return max(peak, gpu.peak), turns * longest.groups * longest.n, pixels


def _run_episodes(engine: TrainingEngine, load: Load, gpu: FakeGpu) -> tuple[int, float, int]:
    """The same for episodes, of whose micro-batches only the largest runs."""
    play, packing, setup = load.play, engine.packing, engine.setup
    assert play
    if load.ends_early and play.images:  # Short turns leave a micro-batch the most images.
        images = Load(load.groups * load.n * play.images, play.observation, 1, 2)
        compute(engine, images.longest(packing), images.turns(engine), gpu)
    if load.ends_early and load.prompt + 2 * load.n <= packing.budget:
        prompts = replace(load, completion=min(load.completion, packing.budget - load.prompt))
        compute(engine, prompts.heaviest(packing), prompts.turns(engine), gpu)
    peak, largest = gpu.peak, []
    gpu.reset()
    for _ in range(load.turns(engine)):  # Each has pictures of its own.
        group = made_up_group(engine.spec, setup.dtype, load.prompt, load.n, play)
        micros = micro_batches(group, packing)
        largest.append(max(micros, key=lambda micro: tokens_fed(micro, packing.shared)))
    batch = from_rows([row for micro in largest for row in rows_of(micro)])
    if batch["loss_mask"].values().sum() > batch["sampled"].values().sum():
        batch["current_log_probs"] = batch["current_entropy"] = batch["ref_log_probs"]
    order = [[turn] * len(tree.leaves) for turn, tree in enumerate(column(batch, "tree"), 1)]
    _run(engine, batch, order, tokens_fed(largest[0], packing.shared), gpu)
    observations = (segment for segment in group.episodes[0].segments if segment.media)
    pixels = _bytes(group.prompt) + load.n * play.images * max(map(_bytes, observations), default=0)
    return max(peak, gpu.peak), load.n * cost(largest, packing) / cost(micros, packing), pixels


def compute(engine: TrainingEngine, micro: Load, turns: int, gpu: FakeGpu | None = None) -> int:
    """An update, or a pass for log-probs, of `turns` such micro-batches. Gives a prompt's bytes."""
    spec, setup = engine.spec, engine.setup
    prompt = random_prompt(spec, micro.prompt, micro.prompt, setup.dtype)
    completions = [micro.completion] * micro.n
    batch = random_batch(
        spec, [(as_another(prompt), completions) for _ in range(micro.groups * turns)]
    )
    order = [[turn + 1] * micro.n for turn in range(turns) for _ in range(micro.groups)]
    _run(
        engine,
        batch,
        order,
        micro.groups * (len(prompt.ids) + micro.n * (micro.completion - 1)),
        gpu,
    )
    return _bytes(prompt)


def _run(
    engine: TrainingEngine, batch: TensorDict, order: list[list[int]], fed: int, gpu: FakeGpu | None
) -> None:
    """Each micro-batch has `fed` tokens."""
    setup = engine.setup
    if gpu:
        width = engine.spec.config.get_text_config().hidden_size
        gpu.incoming_shape = (math.ceil(fed / setup.actor.tensor_parallel), 1, width)
    if setup.trains:
        engine.update(batch, setup.actor.lr, order)
    else:
        engine.log_probs(batch, True, order)


def _bytes(segment: Segment) -> int:
    return sum(value.nbytes for value in segment.media.values())
