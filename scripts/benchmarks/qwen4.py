"""Times the update of a random Qwen4 beside transformers' own, and shows how its memory grows."""

import time
from itertools import accumulate
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tensordict import TensorDict
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from rlvlm.batch import by_episode, column
from rlvlm.models.forward.made_up import RandomWeights, random_batch, random_prompt
from rlvlm.models.structure import checkpoint_blocks, frozen_parameters
from rlvlm.settings import ActorSettings, ModelSettings
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.benchmarks.recurrent import TOWER, one_rank

PROMPT_TOKENS, N, COMPLETION_TOKENS = 2048, 8, 32
LENGTHS = (2048, 4096, 8192, 16384)
# The real model's pattern of layers, with a budget at which three queries in four drop keys.
TEXT = {"num_hidden_layers": 8, "hidden_size": 512, "vocab_size": 2**15, "eos_token_id": 1}
TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "hc_lowrank": 64}
TEXT |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
TEXT |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
TEXT |= {"shared_expert_intermediate_size": 256, "ngram_vocab_size_base": 80_000}
TEXT |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
TEXT |= {"indexer_budget": 512, "indexer_compress_ratio": 4}


def time_qwen4(steps: int, dtype: torch.dtype) -> None:
    with TemporaryDirectory() as folder, one_rank():
        parts = {"text_config": TEXT | {"ple_layer_ids": [2]}, "vision_config": TOWER}
        AutoConfig.for_model("qwen4_exp", **parts).save_pretrained(folder)
        actor = ActorSettings(micro_batch_tokens=2 * max(LENGTHS), gradient_checkpointing=False)
        model, algorithm = ModelSettings(folder), AlgorithmSettings(kl_coef=0)
        engine = FsdpEngine(TrainingSetup(model, actor, algorithm, dtype, 1.0, 2**15, made_up=True))
        print(
            f"\nqwen4: {engine.spec.skeleton.num_parameters() / 1e6:.0f}M weights, "
            f"{N} completions of {PROMPT_TOKENS} + {COMPLETION_TOKENS} tokens"
        )
        _compare(engine, steps)
        checkpoint_blocks(engine.layers())
        for tokens in LENGTHS:
            size = _activation_bytes(engine, _batch(engine, tokens)) / 2**20
            print(
                f"{tokens:>6} tokens: {size:6.0f} MiB of activations and gradients, {size / tokens:.3f} each"
            )


def _batch(engine: FsdpEngine, tokens: int) -> TensorDict:
    prompt = random_prompt(engine.spec, tokens, 0, engine.setup.dtype)
    return random_batch(engine.spec, [(prompt, [COMPLETION_TOKENS] * N)])


def _compare(engine: FsdpEngine, steps: int) -> None:
    """The rate is 0, so that both keep the same weights, and so have the same gradient."""
    stock = RandomWeights(engine.spec).stock_model(torch.float32).to(engine.device)
    for weight in frozen_parameters(stock, engine.setup.model):
        weight.requires_grad_(False)
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0, fused=True)
    batch, taken = _batch(engine, PROMPT_TOKENS), dict[str, list[float]]()
    updates = {
        "rlvlm": lambda: engine.update(batch, 0)["grad_norm"],
        "transformers": lambda: _stock_update(stock, optimizer, batch, engine),
    }
    for step in range(steps + 1):
        for name, update in updates.items():
            start, norm = time.perf_counter(), update()
            taken.setdefault(name, []).append(seconds := time.perf_counter() - start)
            note = "" if step else ", to warm up"
            print(f"{name:<14}{seconds:8.2f} s, gradient norm {norm:.5f}{note}", flush=True)
    ours, theirs = (median(times[1:]) for times in taken.values())
    print(f"{theirs / ours:.2f} times as fast as transformers' own")


def _stock_update(model: Any, optimizer: Any, batch: TensorDict, engine: FsdpEngine) -> float:
    """A sequence at a time, with logits only for its completion."""
    (ids,), dtype = column(batch, "input_ids"), engine.setup.dtype
    names = "completion_ids", "advantages", "loss_weights"
    for completion, advantages, weights in zip(
        *(by_episode(batch, n)[0] for n in names), strict=True
    ):
        sequence = torch.cat([ids[:PROMPT_TOKENS], completion]).long().to(engine.device)
        with torch.autocast(engine.device.type, dtype, enabled=dtype != torch.float32):
            logits = model(
                sequence[None, :-1], use_cache=False, logits_to_keep=len(completion)
            ).logits
        log_probs = logits[0].float().log_softmax(-1).gather(1, sequence[PROMPT_TOKENS:, None])
        (-(advantages * weights).to(engine.device) @ log_probs[:, 0]).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)


def _activation_bytes(engine: FsdpEngine, batch: TensorDict) -> int:
    """The most that an update holds, with gradient checkpointing, over what it started with."""
    if engine.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        engine.update(batch, 0)
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        engine.update(batch, 0)
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate(size for _, size in changes))
