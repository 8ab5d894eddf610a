"""Times the update of a random Qwen4 beside transformers' own, and shows how its memory grows."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tensordict import TensorDict
from transformers import AutoConfig

from rlvlm.batch import by_episode, rows_of
from rlvlm.models.forward.made_up import RandomWeights, random_batch, random_prompt
from rlvlm.models.structure import checkpoint_blocks, frozen_parameters
from rlvlm.settings import ActorSettings, ModelSettings
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.gpu_check.checks import Finding
from scripts.gpu_check.measuring import peak_bytes

N, COMPLETION_TOKENS = 8, 32
#: Of the prompt. The first is timed.
LENGTHS, TINY_LENGTHS = (2048, 4096, 8192), (24, 96)
# The real model's pattern of layers, with a budget at which three queries in four drop keys.
TEXT = {"num_hidden_layers": 8, "hidden_size": 512, "vocab_size": 2**15, "eos_token_id": 1}
TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "hc_lowrank": 64}
TEXT |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
TEXT |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
TEXT |= {"shared_expert_intermediate_size": 256, "ngram_vocab_size_base": 80_000}
TEXT |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
TEXT |= {"indexer_budget": 512, "indexer_compress_ratio": 4}
TINY = {"num_hidden_layers": 4, "hidden_size": 32, "vocab_size": 64, "ngram_vocab_size_base": 50}
TINY |= {"num_experts": 4, "indexer_budget": 16, "linear_key_head_dim": 8}
TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}


def time_qwen4(steps: int, dtype: torch.dtype, tiny: bool = False) -> Finding:
    """Right if the gradients' norms agree, and a token takes no more memory in a longer prompt."""
    text, lengths = (TEXT | TINY, TINY_LENGTHS) if tiny else (TEXT, LENGTHS)
    with TemporaryDirectory() as folder:
        parts = {"text_config": text | {"ple_layer_ids": [2]}, "vision_config": TOWER}
        AutoConfig.for_model("qwen4_exp", **parts).save_pretrained(folder)
        actor = ActorSettings(micro_batch_tokens=2**15, gradient_checkpointing=False)
        model, algorithm = ModelSettings(folder), AlgorithmSettings(kl_coef=0)
        engine = FsdpEngine(TrainingSetup(model, actor, algorithm, dtype, 1.0, 2**15, made_up=True))
    print(
        f"\nA Qwen4 of {engine.spec.skeleton.num_parameters() / 1e6:.0f}M weights, "
        f"on {N} completions of {lengths[0]} + {COMPLETION_TOKENS} tokens."
    )
    speed, gap = _compare(engine, lengths[0], steps)
    checkpoint_blocks(engine.layers())
    print("With gradient checkpointing, an update adds this much to the memory:")
    each = []
    for tokens in lengths:
        size = _added_bytes(partial(engine.update, _batch(engine, tokens), 0)) / 2**20
        each.append(size / tokens)
        print(f"{tokens:>6} tokens: {size:6.0f} MiB, or {each[-1]:.3f} for each", flush=True)
    found = f"{speed:.2f} times as fast as transformers' own, whose norm differs by {gap:.1e}"
    return found, gap < (1e-4 if dtype == torch.float32 else 0.1) and each[-1] < 1.1 * each[0]


def _batch(engine: FsdpEngine, tokens: int) -> TensorDict:
    prompt = random_prompt(engine.spec, tokens, 0, engine.setup.dtype)
    return random_batch(engine.spec, [(prompt, [COMPLETION_TOKENS] * N)])


def _compare(engine: FsdpEngine, tokens: int, steps: int) -> tuple[float, float]:
    """The ratio of the speeds, and how far the gradients' norms differ. The weights stay put."""
    stock = RandomWeights(engine.spec).stock_model(torch.float32).to(engine.device)
    for weight in frozen_parameters(stock, engine.setup.model):
        weight.requires_grad_(False)
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0, fused=True)
    batch, taken, norms = _batch(engine, tokens), dict[str, list[float]](), {}
    updates = {
        "rlvlm": lambda: engine.update(batch, 0)["grad_norm"],
        "transformers": lambda: _stock_update(stock, optimizer, batch, engine),
    }
    for step in range(steps + 1):
        for name, update in updates.items():
            start, norm = time.perf_counter(), update()
            taken.setdefault(name, []).append(seconds := time.perf_counter() - start)
            norms[name] = norm
            note = "" if step else ", to warm up"
            print(f"{name:<14}{seconds:8.2f} s, gradient norm {norm:.5f}{note}", flush=True)
    ours, theirs = (median(times[1:]) for times in taken.values())
    return theirs / ours, abs(norms["rlvlm"] / norms["transformers"] - 1)


def _stock_update(model: Any, optimizer: Any, batch: TensorDict, engine: FsdpEngine) -> float:
    """A sequence at a time, with logits only for its completion."""
    (row,), dtype = rows_of(batch), engine.setup.dtype
    prompt = row["input_ids"][: row["tree"].nodes[0].length]
    names = "completion_ids", "advantages", "loss_weights"
    for completion, advantages, weights in zip(
        *(by_episode(batch, n)[0] for n in names), strict=True
    ):
        sequence = torch.cat([prompt, completion]).long().to(engine.device)
        with torch.autocast(engine.device.type, dtype, enabled=dtype != torch.float32):
            logits = model(
                sequence[None, :-1], use_cache=False, logits_to_keep=len(completion)
            ).logits
        log_probs = logits[0].float().log_softmax(-1).gather(1, sequence[len(prompt) :, None])
        (-(advantages * weights).to(engine.device) @ log_probs[:, 0]).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)


def _added_bytes(work: Callable[[], Any]) -> int:
    held = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
    return peak_bytes(work) - held
