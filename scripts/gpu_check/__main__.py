"""Runs every check, whether or not one fails, and then times an update."""

import argparse
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from rlvlm.models.structure import blocks, compile_blocks
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.gpu_check import checks, measuring, models

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
Check = Callable[[], checks.Finding]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("--cpu", action="store_true", help="run the same logic at a tiny size")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    given, start = parser.parse_args(), time.monotonic()
    compiles = not (given.cpu or given.no_compile)
    if given.cpu:
        os.environ.update(NO_GPU)
    elif not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 8:
        parser.error(f"torch {torch.__version__} finds no GPU that has bf16. --cpu runs without.")
    hardware = "a CPU" if given.cpu else torch.cuda.get_device_name()
    print(
        f"On {hardware}, with torch {torch.__version__} and transformers {transformers.__version__}"
    )
    warnings.simplefilter("ignore", FutureWarning)
    torch.backends.cudnn.allow_tf32 = False  # Or the fp32 baseline's convolution would be inexact.
    backend = "gloo" if given.cpu else "cuda:nccl,cpu:gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        checks.other_process() as planner,
    ):
        if given.cpu:
            sizes = models.tiny(torch.float32)
        else:
            sizes = models.qwen3_vl_2b(torch.cuda.get_device_properties().total_memory / 2**30)
        setup = models.setup_for(sizes, Path(scratch, "timed"))
        with mock.patch.dict(os.environ, NO_GPU):  # The process starts here.
            prediction = planner.submit(measuring.predict, setup, sizes)
        engine = cache(lambda: FsdpEngine(setup))
        todo = _gradient_checks(Path(scratch), given.cpu, compiles) | {
            "plan": partial(measuring.memory, engine, sizes, prediction),
            "offload": lambda: checks.offload(engine()),
            "IPC": lambda: checks.ipc(engine()),
            "timing": lambda: _time(engine(), sizes, prediction, compiles),
        }
        failed = [name for name, check in todo.items() if not _passes(name, check)]
    dist.destroy_process_group()
    print(f"{len(todo) - len(failed)} of {len(todo)} passed, in {time.monotonic() - start:.0f} s.")
    sys.exit(bool(failed))


def _gradient_checks(folder: Path, on_cpu: bool, compiles: bool) -> dict[str, Check]:
    dtype, sized = (torch.float32, models.tiny) if on_cpu else (torch.bfloat16, models.small)
    cases = {
        "Qwen3-VL": (sized(dtype), "qwen3_vl", False),
        "Qwen2.5-VL": (sized(dtype, tower_head=80), "qwen2_5_vl", False),
        "Qwen3-VL MoE": (sized(dtype), "qwen3_vl_moe", False),
        "Qwen3.5": (sized(dtype), "qwen3_5", False),
        "Gemma 3": (sized(dtype), "gemma3", False),
    }
    if on_cpu:  # Only with bf16 does a lone rank use FSDP.
        cases["Qwen3-VL in bf16"] = (sized(torch.bfloat16), "qwen3_vl", False)
    else:
        cases["Qwen3-VL in fp32"] = (models.small(torch.float32), "qwen3_vl", False)
    if compiles:
        cases["Qwen3-VL compiled"] = (models.small(dtype), "qwen3_vl", True)
    return {
        f"gradients, {name}": partial(
            checks.gradients, models.setup_for(sizes, folder / name, family, compile=on), sizes
        )
        for name, (sizes, family, on) in cases.items()
    }


def _passes(name: str, check: Check) -> bool:
    try:
        found, right = check()
    except Exception as error:
        traceback.print_exc()
        found, right = type(error).__name__, False
    print(f"{'ok' if right else 'FAILED':<7}{name}: {found}", flush=True)
    return right


def _time(
    engine: FsdpEngine, sizes: models.Sizes, prediction: Future, compiles: bool
) -> checks.Finding:
    """Tokens are counted as in plain sequences, and MFU from the FLOP that a layout needs."""
    batches, flop = measuring.both_layouts(engine, sizes), prediction.result().flop
    tokens = len(batches["plain"]["input_ids"].values())
    rate, source = measuring.peak_rate(sizes.dtype, local_device())
    weights = sum(parameter.numel() for parameter in engine.model.parameters())
    print(f"\nAn update of {weights / 1e9:.3g} B weights on {tokens:,} tokens.")
    print(f"MFU is of {rate / 1e12:.3g} TFLOP/s, from {source}, and leaves out recomputation.")
    print(f"{'':<18}{'seconds':>8}{'tokens/s':>10}{'MFU':>6}{'peak GiB':>10}")
    taken = {}
    for name in ("plain", "shared", "plain, compiled", "shared, compiled")[: 4 if compiles else 2]:
        if name == "plain, compiled":
            torch.compiler.reset()
            compile_blocks(blocks(engine.model))
        batch = batches[layout := name.partition(",")[0]]
        took = taken[name] = measuring.update_seconds(engine, batch)
        peak = measuring.peak_bytes(partial(engine.update, batch, 1e-6)) / 2**30
        share = 3 * flop[layout] / took / rate
        print(f"{name:<18}{took:8.2f}{tokens / took:10,.0f}{share:6.0%}{peak:10.2f}", flush=True)
    speed, saved = taken["plain"] / taken["shared"], flop["plain"] / flop["shared"]
    return (
        f"shared is {speed:.2f} times as fast as plain, which has {saved:.2f} times its FLOP",
        True,
    )


if __name__ == "__main__":
    main()
