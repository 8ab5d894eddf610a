"""Runs one trainer on one work, in processes of its own, and reads its figures."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any

import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rlvlm.trainer.storage.folder import read_lines
from scripts.benchmarks import environments, rewards
from scripts.benchmarks.memory import peak_pss
from scripts.benchmarks.traces import by_role
from scripts.benchmarks.works import Work

PHASES = ("rollout", "reference", "update", "sync", "step")
# As many tokens as four of the `text` work's sequences, which TRL takes at a time.
CPU_BUDGET = 2304


@dataclass
class Figures:
    #: By phase: the median over the steps after the warm-up.
    seconds: dict[str, float]
    actor_gib: float
    all_gib: float
    #: The mean lengths of a prompt and of a completion.
    tokens: tuple[float, float]
    #: With `trainer.profile_step`: each role's seconds, by operator.
    traced: dict[str, Counter[str]]


@dataclass
class Runner:
    steps: int
    dtype: str
    overrides: Sequence[str]
    trl_options: dict[str, Any]

    def settings(self, work: Work, rows: Path, folder: Path, *overrides: str) -> list[str]:
        settings = {
            "model.path": work.model,
            "model.dtype": self.dtype,
            "model.processor": json.dumps(work.processor).replace('"', ""),
            "model.freeze_vision": work.frozen,
            "data.train": rows,
            "data.shuffle": False,
            "data.max_prompt_tokens": 1024,
            "data.video": "{min_frames: 2, max_frames: 2}",
            "check.scan_s": 0,
            "reward.functions": f"[{rewards.__file__}:checksum]",
            "rollout": "transformers" if work.kind == "video" else "auto",
            "rollout.n": work.n,
            "rollout.max_tokens": work.completion_tokens,
            "rollout.ignore_eos": True,
            "rollout.workers": 1,
            "actor.workers": 1,
            "actor.gradient_checkpointing": False,
            "actor.micro_batch_tokens": 8192 if torch.cuda.is_available() else CPU_BUDGET,
            "trainer.prompts_per_step": work.prompts,
            "trainer.steps": self.steps + (2 if work.frozen else 1),  # Those run every tower.
            "trainer.save_every": 0,
            "trainer.output_dir": folder,
        }
        if work.environment:
            settings["env.factory"] = f"{environments.__file__}:{work.environment}"
            settings |= {"env.max_turns": work.turns, "env.max_tokens": 512}
        given = [f"{key}={value}" for key, value in settings.items()]
        return [*given, *self.overrides, *overrides]

    def rlvlm(self, work: Work, *overrides: str, commit: str | None = None) -> Figures:
        def command(rows: Path, folder: Path) -> list[str]:
            return ["-m", "rlvlm", "train", *self.settings(work, rows, folder, *overrides)]

        if commit is None:
            return _measure(work, self.steps, command)
        with checkout_of(commit) as options:
            return _measure(work, self.steps, command, **options)

    def trl(self, work: Work) -> Figures:
        def command(rows: Path, folder: Path) -> list[str]:
            given = [asdict(work), rows, folder, self.steps + 1, self.dtype, self.trl_options]
            return ["-m", "scripts.benchmarks.with_trl", json.dumps(given, default=str)]

        return _measure(work, self.steps, command)


@contextmanager
def checkout_of(commit: str) -> Iterator[dict[str, Any]]:
    """Gives the options of `subprocess` with which a process runs that commit's code."""
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.run(["git", "archive", commit], stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        _add_dropped_dependencies(Path(source))
        # Both come before the installed checkout, in the driver and in its workers.
        yield {"cwd": source, "env": os.environ | {"PYTHONPATH": source}}


def _add_dropped_dependencies(source: Path) -> None:
    """Installs into the checkout the packages that it needs and this environment lacks.

    Their own dependencies are left out, since a second copy would hide the environment's.
    """
    needed = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    installed = {canonicalize_name(package.name) for package in distributions()}
    missing = [
        text for text in needed if canonicalize_name(Requirement(text).name) not in installed
    ]
    if missing:
        install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", sys.executable]
        subprocess.run([*install, "--no-deps", "--target", source, *missing], check=True)


def _measure(
    work: Work, steps: int, command: Callable[[Path, Path], list[str]], **options: Any
) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch, "run"), Path(scratch, "log")
        arguments = [sys.executable, *command(work.write_rows(Path(scratch)), folder)]
        with (
            log.open("w") as out,
            subprocess.Popen(arguments, stdout=out, stderr=out, **options) as process,
        ):
            peak = peak_pss(process)
        if process.returncode:
            sys.exit(f"A run failed:\n{log.read_text()[-4000:]}")
        lines = list(read_lines(folder / "metrics.jsonl"))[-steps:]
        traced = by_role(folder)

    def middle(name: str) -> float:
        return median(line.get(name, 0) for line in lines)

    return Figures(
        {phase: middle(f"time/{phase}") for phase in PHASES},
        lines[-1]["memory/actor_peak_gib"],
        peak / 2**30,
        (middle("length/prompt_mean"), middle("length/mean")),
        traced,
    )
