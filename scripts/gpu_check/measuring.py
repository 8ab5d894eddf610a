"""An update's memory and speed, beside what a dry run predicts."""

import gc
import statistics
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from rlvlm.trainer.planning.dry_run import compute, dry_run, fake_rank
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.gpu_check.checks import Finding, seconds
from scripts.gpu_check.models import Sizes, batch_for

ENGINE = f"{FsdpEngine.__module__}:{FsdpEngine.__name__}"
# Dense bf16, from NVIDIA's data sheets. The first name that the GPU's own contains counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
PEAK_TFLOPS |= {"A100": 312, "L40S": 362}


@dataclass
class Prediction:
    peak: int
    #: Of the timed batch's forward pass, by `plain` or `shared`.
    flop: dict[str, int]


def predict(setup: TrainingSetup, sizes: Sizes) -> Prediction:
    """Runs in a process of its own."""
    flop = {}
    with fake_rank(ENGINE, setup, 0, 1) as (engine, gpu):
        for name, batch in both_layouts(engine, sizes).items():
            gpu.reset()
            engine.log_probs(batch)
            flop[name] = gpu.flop.total()
    return Prediction(dry_run(ENGINE, setup, 0, 1, sizes.load, 2**28).peak, flop)


def both_layouts(engine: Any, sizes: Sizes) -> dict[str, Any]:
    """`plain` packs a whole sequence for each completion, with no padding either."""
    return {name: batch_for(engine.spec, sizes, name == "shared") for name in ("plain", "shared")}


def peak_bytes(work: Callable[[], Any]) -> int:
    """Of the tensors. On a CPU, only those that `work` itself makes count."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()
    with recording_memory() as recording:
        work()
    return peak_of(recording)


def recording_memory() -> Any:
    return profile(activities=[ProfilerActivity.CPU], profile_memory=True)


def peak_of(recording: Any) -> int:
    """A block that one of gloo's threads freed has no record of that, so it is left out."""
    nodes = list(recording.profiler.kineto_results.experimental_event_tree())
    for node in nodes:
        nodes += node.children
    records = [node for node in nodes if node.name == "[memory]"]
    records.sort(key=lambda node: node.start_time_ns)
    tensors = (own for own in gc.get_objects() if type(own) in (torch.Tensor, torch.nn.Parameter))
    alive = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    freed_later, changes = set(), []
    for record in (node.extra_fields for node in reversed(records)):
        start, size = record.ptr, record.alloc_size
        if size < 0:
            freed_later.add(start)
        elif start in freed_later:
            freed_later.remove(start)
        elif inside := {address for address in alive if start <= address < start + size}:
            alive -= inside  # A mapped file is one block with many tensors.
        else:
            continue
        changes.append(size)
    return max(accumulate(reversed(changes)))


def memory(start: Callable[[], FsdpEngine], sizes: Sizes, prediction: Future) -> Finding:
    def heaviest_update() -> None:
        engine = start()
        compute(engine, sizes.load.heaviest(engine.packing), sizes.load.turns(engine))

    measured, planned = peak_bytes(heaviest_update), prediction.result().peak
    found = f"planned {planned / 2**30:.3g} GiB, measured {measured / 2**30:.3g} GiB"
    return found, abs(planned / measured - 1) <= 0.15


def peak_rate(dtype: torch.dtype, device: torch.device) -> tuple[float, str]:
    """The FLOP a second that MFU is a share of, and where that figure is from."""
    name = torch.cuda.get_device_name() if device.type == "cuda" else ""
    if listed := next((tflops for key, tflops in PEAK_TFLOPS.items() if key in name), None):
        return listed * 1e12, "the data sheet"
    matrix = torch.randn((size := 8192 if name else 512), size, dtype=dtype, device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix) for _ in range(9)), "a timed product"


def update_seconds(engine: FsdpEngine, batch: Any) -> float:
    """The median of three, after one that warms up."""
    before = engine.optimizer_steps
    times = [seconds(lambda: engine.update(batch, 1e-6)) for _ in range(4)]
    if engine.optimizer_steps < before + len(times):
        raise FloatingPointError("An update was skipped, since its loss or gradient wasn't finite.")
    return statistics.median(times[1:])
