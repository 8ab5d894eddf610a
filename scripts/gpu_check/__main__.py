"""Runs every check, whether or not one fails, times some updates, and ends with whole steps."""

import argparse
import gc
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from rlvlm.compat.torch import configure_cudnn
from rlvlm.models.structure import blocks, compile_blocks
from rlvlm.workers.runtime.hardware import Hardware, local_device
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.gpu_check import checks, measuring, models, steps
from scripts.gpu_check.qwen4 import time_qwen4
from scripts.gpu_check.report import reporting_to
from scripts.gpu_check.screens import time_screens

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
Check = Callable[[], checks.Finding]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("--cpu", action="store_true", help="run the same logic at a tiny size")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--no-steps", action="store_true", help="leave out the whole steps")
    parser.add_argument("--output", type=Path, default="gpu-check.txt", help="the report's file")
    given = parser.parse_args()
    if given.cpu:
        os.environ.update(NO_GPU)
    elif not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 8:
        parser.error(f"torch {torch.__version__} finds no GPU that has bf16. --cpu runs without.")
    with reporting_to(given.output):
        has_failed = _run(given)
    print(f"The report is in {given.output.absolute()}")
    sys.exit(has_failed)


def _run(given: argparse.Namespace) -> bool:
    start, compiles = time.monotonic(), not (given.cpu or given.no_compile)
    hardware = "a CPU" if given.cpu else torch.cuda.get_device_name()
    print(
        f"On {hardware}, with torch {torch.__version__} and transformers {transformers.__version__}"
    )
    warnings.simplefilter("ignore", FutureWarning)
    configure_cudnn()  # As the workers do.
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
            "Qwen4 without gradients": partial(_without_gradients, Path(scratch, "no gradients")),
            "plan": partial(measuring.memory, engine, sizes, prediction),
            "offload": lambda: checks.offload(engine()),
            "IPC": lambda: checks.ipc(engine()),
            "checkpoint": partial(_checkpoint, Path(scratch), given.cpu),
            "screens": lambda: time_screens(engine(), given.cpu),
            "timing": lambda: _time(engine(), sizes, prediction, compiles),
            "Qwen4": _after(engine.cache_clear, partial(time_qwen4, 1, sizes.dtype, given.cpu)),
        }
        if given.no_steps or not steps.can_run():
            print("No whole steps will run. They need rlvlm's dependencies.")
        else:
            todo |= _step_checks(Path(scratch), given.cpu)
        failed = [name for name, check in todo.items() if not _passes(name, check)]
    dist.destroy_process_group()
    print(f"{len(todo) - len(failed)} of {len(todo)} passed, in {time.monotonic() - start:.0f} s.")
    return bool(failed)


def _after(release: Callable[[], None], check: Check) -> Check:
    """For a check that needs the memory that earlier ones have held."""

    def with_room() -> checks.Finding:
        release()
        gc.collect()
        torch.cuda.empty_cache()
        return check()

    return with_room


def _without_gradients(folder: Path) -> checks.Finding:
    setup = models.setup_for(models.small(torch.float32), folder, "qwen4_exp")
    return checks.same_without_gradients(FsdpEngine(setup))


def _checkpoint(folder: Path, on_cpu: bool) -> checks.Finding:
    sizes = models.tiny(torch.float32) if on_cpu else models.small(torch.bfloat16)
    engine = FsdpEngine(models.setup_for(sizes, folder / "saved"))
    return checks.checkpoint(engine, models.batch_for(engine.spec, sizes), folder / "checkpoint")


def _step_checks(folder: Path, on_cpu: bool) -> dict[str, Check]:
    """Only the first waits for vLLM to compile."""
    sizes = models.small(torch.float32 if on_cpu else torch.bfloat16)
    if Hardware.detect().vllm:
        first, later = (
            ["rollout=vllm"],
            ["rollout=vllm", "rollout.engine_kwargs.enforce_eager=true"],
        )
    else:
        print("vLLM is not installed, so the whole steps will sample with transformers.")
        first = later = ["rollout=transformers"]
    cases = {
        "Qwen3-VL": ("qwen3_vl", sizes, first),
        "the MoE with LoRA": ("qwen3_vl_moe", sizes, [*later, "model.lora.rank=8"]),
    }
    if find_spec("megatron") and not on_cpu:
        cases["the MoE on Megatron"] = ("qwen3_vl_moe", sizes, [*later, "actor=megatron"])
    if not on_cpu:  # With the real model's budget, since vLLM's kernels are made for that.
        long = replace(sizes, load=replace(sizes.load, prompt=4096))
        cases["Qwen4"] = ("qwen4_exp", long, [*later, "actor.replay_routing=true"])
    return {
        f"whole steps, {name}": _after(
            torch.compiler.reset,
            partial(steps.train, sized, family, Path(tempfile.mkdtemp(dir=folder)), overrides),
        )
        for name, (family, sized, overrides) in cases.items()
    }


def _gradient_checks(folder: Path, on_cpu: bool, compiles: bool) -> dict[str, Check]:
    dtype, sized = (torch.float32, models.tiny) if on_cpu else (torch.bfloat16, models.small)
    cases = {
        "Qwen3-VL": (sized(dtype), "qwen3_vl", False),
        "Qwen2.5-VL": (sized(dtype, tower_head=80), "qwen2_5_vl", False),
        "Qwen3-VL MoE": (sized(dtype), "qwen3_vl_moe", False),
        "Qwen3.5": (sized(dtype), "qwen3_5", False),
        "Qwen4": (sized(dtype), "qwen4_exp", False),
        "Qwen4 under FSDP": (sized(dtype), "qwen4_exp", False),
        "Gemma 3": (sized(dtype), "gemma3", False),
    }
    few_tokens = models.tiny(dtype)
    many_experts = replace(few_tokens, text=few_tokens.text | {"num_experts": 256})
    if on_cpu:  # Only in bf16 are the weights cast.
        cases["Qwen3-VL in bf16"] = (sized(torch.bfloat16), "qwen3_vl", False)
    else:
        for name in ("Qwen3-VL", "Qwen3-VL MoE", "Qwen3.5", "Qwen4"):
            cases[f"{name} in fp32"] = (models.small(torch.float32), cases[name][1], False)
        cases["an MoE with idle experts"] = (many_experts, "qwen3_vl_moe", False)
    if compiles:
        cases["Qwen3-VL compiled"] = (models.small(dtype), "qwen3_vl", True)
        cases["an MoE with idle experts, compiled"] = (many_experts, "qwen3_vl_moe", True)
    return {
        f"gradients, {name}": partial(
            checks.gradients,
            models.setup_for(sizes, folder / name, family, compile=on),
            sizes,
            sharded="FSDP" in name,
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
