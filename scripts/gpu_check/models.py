"""The random models and batches that are checked and timed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from rlvlm.models.forward.made_up import as_another, random_batch, random_prompt
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ActorSettings, ModelSettings
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.trainer.planning.dry_run import Load
from rlvlm.workers.training.engine import TrainingSetup

ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
ROPE["mrope_interleaved"] = True  # Only vLLM reads this.
#: The real depths, for a GPU of 48 GB or more. A smaller one gets fewer layers.
LAYERS, TOWER_LAYERS = 28, 24


@dataclass(frozen=True)
class Sizes:
    """Of the timed model and batch."""

    text: dict[str, Any]
    tower: dict[str, Any]
    dtype: torch.dtype
    budget: int
    #: Its completions' lengths vary around `completion`.
    load: Load
    image_tokens: int


def qwen3_vl_2b(gpu_gib: float) -> Sizes:
    """A diagram at the recipes' fewest pixels, a short question, and a reasoned answer."""
    depth = min(max((gpu_gib - 15) / 32, 0.125), 1)
    text = {"num_hidden_layers": round(LAYERS * depth), "hidden_size": 2048}
    text |= {"intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    tower = {"depth": (blocks := round(TOWER_LAYERS * depth)), "hidden_size": 1024}
    tower |= {"intermediate_size": 4096, "num_heads": 16}
    tower["deepstack_visual_indexes"] = [max(blocks * k // 4 - 1, k - 1) for k in (1, 2, 3)]
    text["vocab_size"] = 151936
    return Sizes(text, tower, torch.bfloat16, 16384, Load(16, 350, 8, 300), 257)


def small(dtype: torch.dtype, tower_head: int = 72) -> Sizes:
    """Its heads have their real sizes, by which kernels are chosen."""
    text = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 1024}
    tower = {"depth": 2, "hidden_size": 2 * tower_head, "intermediate_size": 256, "num_heads": 2}
    tower |= {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1]}
    return Sizes(text, tower, dtype, 512, Load(3, 60, 4, 40), 37)


def tiny(dtype: torch.dtype, tower_head: int = 72) -> Sizes:
    """With so few tokens that even a CPU which is very slow in bf16 takes seconds."""
    return replace(small(dtype, tower_head), budget=64, load=Load(2, 20, 3, 6), image_tokens=10)


def config_for(sizes: Sizes, family: str) -> Any:
    text = sizes.text | {"head_dim": 128, "tie_word_embeddings": True, "pad_token_id": None}
    text |= {"bos_token_id": None, "eos_token_id": None}
    text["rope_parameters"] = dict(ROPE)
    if family in ("qwen3_vl_moe", "qwen4_exp"):
        text = {"num_experts": 8} | text | {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
        text["norm_topk_prob"] = True  # As in the published configs. vLLM has no default for it.
    tower = sizes.tower | {"out_hidden_size": text["hidden_size"]}
    options = {"image_token_id": 1000, "video_token_id": 1001, "tie_word_embeddings": True}
    if family in ("qwen3_5", "qwen4_exp"):
        tower["deepstack_visual_indexes"] = []
        text |= {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        text["rope_parameters"] |= {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    if family == "qwen4_exp":  # Its indexer's budget is shorter than a prompt.
        text |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
        text |= {"indexer_budget": sizes.load.prompt // 8 * 4, "indexer_compress_ratio": 4}
        text |= {"ple_layer_ids": [1], "ngram_vocab_size_base": 1000, "split_ngram_parts": 4}
        text |= {"eos_token_id": 256, "shared_expert_intermediate_size": 128}
        text["output_gate_type"] = "sigmoid"
    if family == "gemma3":  # Its window is shorter than a prompt, and longer than an image.
        text |= {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": None}
        text |= {"sliding_window": 12, "query_pre_attn_scalar": 128}
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "vision_use_head": False}
        tower |= {"image_size": 48, "patch_size": 8}
        options = {"image_token_index": 1000, "mm_tokens_per_image": 9}
    return AutoConfig.for_model(family, text_config=text, vision_config=tower, **options)


def setup_for(sizes: Sizes, folder: Path, family: str = "qwen3_vl", **actor: Any) -> TrainingSetup:
    config_for(sizes, family).save_pretrained(folder)
    model, settings = (
        ModelSettings(str(folder)),
        ActorSettings(micro_batch_tokens=sizes.budget, **actor),
    )
    algorithm = AlgorithmSettings(kl_coef=0)
    return TrainingSetup(model, settings, algorithm, sizes.dtype, 1.0, 4096, made_up=True)


def batch_for(spec: ModelSpec, sizes: Sizes, shares: bool = True) -> Any:
    """The same on every call. Unless it `shares`, each completion has a prompt of its own."""
    torch.manual_seed(0)
    load, rng = sizes.load, np.random.default_rng(0)
    lengths = rng.gamma(4, load.completion / 4, (load.groups, load.n)).astype(int) + 1
    prompts = [random_prompt(spec, load.prompt, sizes.image_tokens, sizes.dtype) for _ in lengths]
    groups = list(zip(prompts, lengths.tolist(), strict=True))
    if not shares:
        groups = [(as_another(prompt), [length]) for prompt, group in groups for length in group]
    return random_batch(spec, groups)
