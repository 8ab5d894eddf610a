"""Times a step of rlvlm beside TRL's, its plain path's or an earlier commit's, in turn."""

import argparse
import asyncio
import json
import math
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from rlvlm.workers.runtime.hardware import Hardware
from scripts.benchmarks import rewards
from scripts.benchmarks.agents import measure_agents
from scripts.benchmarks.attention import time_attention
from scripts.benchmarks.checkpoint import time_checkpoint
from scripts.benchmarks.clip import measure_clip
from scripts.benchmarks.decoding import time_decoding
from scripts.benchmarks.driver import time_driver
from scripts.benchmarks.episodes import measure_episodes
from scripts.benchmarks.limit import needed_flops, peak_flops, processor_name
from scripts.benchmarks.recurrent import one_rank, time_recurrent
from scripts.benchmarks.rows import time_rows
from scripts.benchmarks.runs import PHASES, Figures, Runner, checkout_of
from scripts.benchmarks.screens import time_screens
from scripts.benchmarks.staleness import time_staleness
from scripts.benchmarks.start import time_start
from scripts.benchmarks.traces import show_trace
from scripts.benchmarks.works import SMOLLM, WORKS, Work
from scripts.gpu_check.qwen4 import time_qwen4
from tests import tiny
from tests.judges import StubJudge

COLUMNS = (*(f"{phase} s" for phase in PHASES), "actor GiB", "all GiB")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    names = [*WORKS, "waiting", "judge", "scaling", "driver", "episodes", "recurrent"]
    names += ["staleness", "attention", "decoding", "clip", "rows", "screens", "agents"]
    names += ["start", "qwen4", "checkpoint"]
    about = f"any of {', '.join(names)} (by default all), and rlvlm's KEY=VALUE overrides"
    parser.add_argument("works", nargs="*", metavar="WORK", help=about)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float32"])
    parser.add_argument("--against", nargs="*", default=["trl"], choices=["trl", "plain"])
    parser.add_argument("--commit", help="also time this commit of rlvlm, in the same environment")
    parser.add_argument("--trl", type=json.loads, default={}, help="GRPOConfig fields, as JSON")
    parser.add_argument("--trace", action="store_true", help="trace rlvlm's last step instead")
    given = parser.parse_intermixed_args()
    chosen = [text for text in given.works if "=" not in text] or names
    if not set(chosen) <= set(names) or given.steps < 1:
        parser.error(f"the works are {', '.join(names)}, and --steps must be 1 or more")

    hardware = Hardware.detect()
    dtype = hardware.compute_dtype(given.dtype)
    overrides = [text for text in given.works if "=" in text]
    runner = Runner(given.steps, str(dtype).removeprefix("torch."), overrides, given.trl)
    peak = peak_flops(dtype)
    print(
        f"{processor_name()}, {torch.get_num_threads()} threads, {runner.dtype}: "
        f"matrix products reach {peak / 1e9:.0f} GFLOP/s"
    )
    apart: dict[str, Callable[[], None]] = {
        "driver": lambda: time_driver(given.steps),
        "episodes": measure_episodes,
        "agents": measure_agents,
        "recurrent": lambda: time_recurrent(given.steps, dtype),
        "qwen4": one_rank()(lambda: print(time_qwen4(given.steps, dtype)[0])),
        "checkpoint": lambda: time_checkpoint(runner),
        "staleness": lambda: time_staleness(dtype),
        "attention": lambda: time_attention(dtype, peak),
        "decoding": time_decoding,
        "clip": measure_clip,
        "rows": time_rows,
        "screens": lambda: time_screens(given.steps, runner.dtype, overrides),
    }
    for name in chosen:
        if name == "start":
            time_start(given.commit, overrides)
            continue
        if name in apart:
            if given.commit:
                compare_scripts(
                    given.commit, name, [f"--steps={given.steps}", f"--dtype={given.dtype}"]
                )
            else:
                apart[name]()
            continue
        if given.commit and name not in WORKS:
            print(f"\n{name} compares rlvlm with itself, so {given.commit} is not timed.")
        print(f"\n{name:<22}{''.join(f'{column:>13}' for column in COLUMNS)}", flush=True)
        if name == "scaling":
            scale(runner)
        elif name == "waiting":
            wait_for_tools(runner)
        elif name == "judge":
            wait_for_a_judge(runner)
        elif given.trace:
            trace(runner, WORKS[name], given.commit)
        else:
            compare(runner, WORKS[name], given.against, given.commit, peak)


def compare_scripts(commit: str, work: str, options: list[str]) -> None:
    """Times a work by our script and by that commit's, since each calls its own internals."""
    with checkout_of(commit) as checkout:
        ours, theirs = ("rlvlm", {}), (commit, checkout)
        order = [ours, theirs, theirs, ours]  # Mirrored, as in `compare`.
        script = Path(checkout["cwd"], "scripts", "benchmarks", "__main__.py")
        if not (script.exists() and f'"{work}"' in script.read_text()):
            print(f"\n{commit} has no {work} benchmark, so only rlvlm is timed.")
            order = [ours]
        for name, where in order:
            print(f"\nBy the script of {name}:", flush=True)
            command = [sys.executable, "-m", __package__, work, *options]
            if subprocess.run(command, **where).returncode:
                raise SystemExit(f"The script of {name} failed.")


def compare(
    runner: Runner, work: Work, against: list[str], commit: str | None, peak: float
) -> None:
    ours = show("rlvlm", runner.rlvlm(work))
    rivals = {}
    if commit:
        # Two runs each, in mirrored order, so that a steady drift in the machine's speed cancels.
        theirs = [show(commit, runner.rlvlm(work, commit=commit)) for _ in range(2)]
        ours, rivals[commit] = mean(ours, show("rlvlm", runner.rlvlm(work))), mean(*theirs)
    # TRL takes no video, and refuses tools for a chat template that has none, as SmolVLM's.
    trl_can = work.kind != "video" and not work.environment
    if "plain" in against or (against and not trl_can):
        # As many sequences at a time as TRL has, since all at once wouldn't fit a CPU's memory.
        budget = int(4 * sum(ours.tokens)) if not torch.cuda.is_available() else 8192
        plain = runner.rlvlm(work, "actor.share_prefix=false", f"actor.micro_batch_tokens={budget}")
        rivals["plain"] = show("plain", plain)
    if "trl" in against and trl_can:
        rivals["TRL"] = show("TRL", runner.trl(work))
    for name, rival in rivals.items():
        # A turn that happens to end in an end token needs none from the template.
        slack = 1 if work.environment else 0
        if math.dist(rival.tokens, ours.tokens) > slack:
            raise SystemExit(f"{name} had {rival.tokens} tokens, and rlvlm {ours.tokens}.")
        speed, memory = rival.seconds["step"] / ours.seconds["step"], ours.all_gib / rival.all_gib
        print(f"{speed:.2f} times as fast as {name}, with {memory:.2f} times its memory")
    if work.environment:
        print(f"{ours.tokens[0]:g} + {ours.tokens[1]:g} tokens, in {work.turns} turns")
        return
    flops = needed_flops(work)
    shares = (f"{phase} {own / ours.seconds[phase] / peak:.0%}" for phase, own in flops.items())
    print(
        f"{ours.tokens[0]:g} + {ours.tokens[1]:g} tokens need {flops['step'] / 1e12:.2f} TFLOP a "
        f"step, or {flops['step'] / peak:.1f} s. Shares of that limit: {', '.join(shares)}"
    )


def trace(runner: Runner, work: Work, commit: str | None) -> None:
    last = runner.steps + (2 if work.frozen else 1)
    for source in dict.fromkeys([None, commit]):
        overrides = f"trainer.steps={last}", f"trainer.profile_step={last}"
        figures = replace(runner, steps=1).rlvlm(work, *overrides, commit=source)
        show_trace(show(source or "rlvlm", figures).traced, figures.seconds["step"])


def wait_for_tools(runner: Runner) -> None:
    work = Work(SMOLLM, "text", 4, prompt_tokens=48, prompts=8, turns=3)
    instant, slow = (
        show(name, runner.rlvlm(replace(work, environment=name), "algorithm.kl_coef=0"))
        for name in ("Hints", "Sleeps")
    )
    more = slow.seconds["rollout"] - instant.seconds["rollout"]
    print(f"64 episodes that sleep for 1 s in each of 3 turns: {more:+.2f} s in the rollout")


def wait_for_a_judge(runner: Runner) -> None:
    """On a tiny model, whose rollout is too short to hide the judge behind."""

    async def answer(text: str) -> str:
        await asyncio.sleep(1)
        return f"Score: {len(text) % 10 / 10}"

    with TemporaryDirectory() as scratch, StubJudge(answer) as stub:
        work = Work(str(tiny.build("qwen3_vl", scratch)), "image", 4, prompts=32)
        both = f"reward.functions=[{rewards.__file__}:checksum,judge]"
        judge = f"reward.kwargs.judge={{url:{stub.url},model:stub}}"
        without, judged = (
            show("no judge", runner.rlvlm(work)),
            show("judge", runner.rlvlm(work, both, judge)),
        )
    more, asked = (
        judged.seconds["step"] - without.seconds["step"],
        len(stub.requests) / (runner.steps + 1),
    )
    print(f"{asked:g} completions a step, with a judge that takes 1 s: {more:+.2f} s a step")


def scale(runner: Runner) -> None:
    work = Work(SMOLLM, "text", 16, prompt_tokens=64)

    def run(prompts: int, n: int, budget: int) -> Figures:
        sized = replace(work, prompts=prompts, n=n)
        figures = runner.rlvlm(sized, f"actor.micro_batch_tokens={budget}")
        return show(f"{prompts} × {n}, budget {budget}", figures)

    few, many, at_once = run(2, 4, 256), run(20, 4, 256), run(20, 4, 2560)
    wide = [run(2, n, 2560) for n in (8, 16, 32)]
    ratio = wide[-1].seconds["update"] / few.seconds["update"]
    print(f"8 times the completions: {ratio:.2f} times the update")
    print(
        f"10 times the prompts: {many.seconds['step'] / few.seconds['step']:.2f} times the step, "
        f"and {many.actor_gib - few.actor_gib:+.2f} GiB in the actor"
    )
    print(f"10 times the budget: {at_once.actor_gib - many.actor_gib:+.2f} GiB in the actor")


def mean(first: Figures, second: Figures) -> Figures:
    seconds = {phase: (first.seconds[phase] + second.seconds[phase]) / 2 for phase in PHASES}
    return replace(first, seconds=seconds, all_gib=(first.all_gib + second.all_gib) / 2)


def show(name: str, figures: Figures) -> Figures:
    values = (*figures.seconds.values(), figures.actor_gib, figures.all_gib)
    print(f"{name:<22}{''.join(f'{value:>13.2f}' for value in values)}", flush=True)
    return figures


main()
