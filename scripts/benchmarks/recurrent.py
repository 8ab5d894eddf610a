"""Times the actor's update of a random Qwen3.5, with the shared prompt and without, in turn."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoConfig

from rlvlm.models.forward.made_up import random_batch, random_prompt
from rlvlm.settings import ActorSettings, ModelSettings
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.workers.runtime.cluster import LOOPBACK_ONLY
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.fsdp import FsdpEngine

PROMPTS, PROMPT_TOKENS, N, COMPLETION_TOKENS = 2, 512, 8, 32
# Three recurrent layers for each one of attention, as in the real models.
TEXT = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 2**15}
TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}


@contextmanager
def one_rank() -> Iterator[None]:
    backend = "cuda:nccl,cpu:gloo" if torch.cuda.is_available() else "gloo"
    with mock.patch.dict(os.environ, LOOPBACK_ONLY):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@one_rank()
def time_recurrent(steps: int, dtype: torch.dtype) -> None:
    shared, plain = _engines(dtype)
    spec = shared.spec
    prompts = [random_prompt(spec, PROMPT_TOKENS, 0, dtype) for _ in range(PROMPTS)]
    batch = random_batch(spec, [(prompt, [COMPLETION_TOKENS] * N) for prompt in prompts])
    print(
        f"\nrecurrent: {spec.skeleton.num_parameters() / 1e6:.0f}M weights, "
        f"{PROMPTS} × {N} completions of {PROMPT_TOKENS} + {COMPLETION_TOKENS} tokens"
    )
    taken: dict[str, list[float]] = {"rlvlm": [], "plain": []}
    for step in range(steps + 1):
        for (name, times), engine in zip(taken.items(), (shared, plain), strict=True):
            start = time.perf_counter()
            found = engine.update(batch, 1e-6)
            times.append(time.perf_counter() - start)
            print(
                f"{name:<8}{times[-1]:8.2f} s{found['forward_tokens']:8.0f} tokens computed, "
                f"gradient norm {found['grad_norm']:.5f}{'' if step else ', to warm up'}",
                flush=True,
            )
    print(f"{median(taken['plain'][1:]) / median(taken['rlvlm'][1:]):.2f} times as fast as plain")


def _engines(dtype: torch.dtype) -> list[FsdpEngine]:
    """Plain sequences run four at a time, as in the other benchmarks."""
    budget = 4 * (PROMPT_TOKENS + COMPLETION_TOKENS)
    actor = ActorSettings(micro_batch_tokens=budget, gradient_checkpointing=False)
    with TemporaryDirectory() as folder:
        parts = {"text_config": TEXT, "vision_config": TOWER, "tie_word_embeddings": True}
        AutoConfig.for_model("qwen3_5", **parts).save_pretrained(folder)
        model, algorithm = ModelSettings(folder), AlgorithmSettings(kl_coef=0)
        setup = TrainingSetup(model, actor, algorithm, dtype, 1.0, budget, made_up=True)
        plain = replace(setup, actor=replace(actor, share_prefix=False))
        return [FsdpEngine(setup), FsdpEngine(plain)]
