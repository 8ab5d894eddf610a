"""Trains one work with TRL, and writes a `metrics.jsonl` with rlvlm's names."""

import json
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import vision_parameters
from rlvlm.settings import ModelSettings
from scripts.benchmarks.rewards import checksum
from scripts.benchmarks.works import Work


class Recorder(TrainerCallback):
    def __init__(self, path: Path, sequences: int) -> None:
        self.path, self.sequences, self.tokens = path, sequences, 0
        self.times: dict[str, float] = defaultdict(float)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = _now()
            result = function(*args, **kwargs)
            self.times[name] += _now() - start
            return result

        return call

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = _now()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if "num_tokens" not in logs:
            return
        seconds, length = _now() - self.start, logs["completions/mean_length"]
        line = {
            "step": state.global_step,
            "time/step": seconds,
            "time/rollout": self.times["rollout"],
            "time/reference": self.times["scoring"] - self.times["rollout"],
            "time/update": seconds - self.times["scoring"],
            "length/mean": length,
            "length/prompt_mean": (logs["num_tokens"] - self.tokens) / self.sequences - length,
            "memory/actor_peak_gib": _peak_memory() / 2**30,
        }
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.times.clear()
        self.start, self.tokens = _now(), logs["num_tokens"]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def train(
    work: Work, rows: Path, folder: Path, steps: int, dtype: str, own: dict[str, Any]
) -> None:
    lines = [json.loads(line) for line in rows.read_text().splitlines()]
    data = Dataset.from_list(
        [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in lines]
    )
    if work.kind == "image":
        data = data.cast_column("images", List(Image()))
    banned = ModelSpec(ModelSettings(work.model, processor=work.processor)).banned_ids
    sequences = work.prompts * work.n
    options = {
        "use_cpu": not torch.cuda.is_available(),
        "bf16": dtype == "bfloat16",
        "model_init_kwargs": {"dtype": "float32"},
        "beta": 0.04,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": sequences if torch.cuda.is_available() else 4,
        "num_generations": work.n,
        "max_completion_length": work.completion_tokens,
        # A sampled image token would end its run with an error.
        "generation_kwargs": {
            "min_new_tokens": work.completion_tokens,
            "suppress_tokens": banned or None,
        },
        "shuffle_dataset": False,
        "max_steps": steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    } | own
    options["gradient_accumulation_steps"] = sequences // options["per_device_train_batch_size"]
    recorder = Recorder(folder / "metrics.jsonl", sequences)
    trainer = GRPOTrainer(
        work.model,
        checksum,
        GRPOConfig(str(folder), **options),
        data,
        processing_class=AutoProcessor.from_pretrained(
            work.model, padding_side="left", **work.processor
        ),
        callbacks=[recorder],
    )
    for parameter in vision_parameters(trainer.model) if work.frozen else ():
        parameter.requires_grad_(False)
    trainer._generate = recorder.timed("rollout", trainer._generate)
    scoring = trainer._generate_and_score_completions
    trainer._generate_and_score_completions = recorder.timed("scoring", scoring)
    trainer.train()


if __name__ == "__main__":
    given, rows, folder, *rest = json.loads(sys.argv[1])
    train(Work(**given), Path(rows), Path(folder), *rest)
