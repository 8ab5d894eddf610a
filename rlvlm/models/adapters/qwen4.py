"""Qwen4: Qwen3.5's layers and experts, with n-gram embeddings and an indexer for each attention."""

from functools import partial
from typing import Any

import torch

from rlvlm.models.adapters.base import Adapter, Counts
from rlvlm.models.adapters.qwen import Qwen35
from rlvlm.models.forward.sharing.indexed import patch_indexed_layers
from rlvlm.models.forward.sharing.ngrams import look_up, ngram_layers, patch_ngram_layers


class Qwen4Text(Adapter):
    fused_experts = True
    compiles_whole = False
    always_packs = True  # For padded sequences, transformers' indexer loops over the queries.
    reads_placeholders = True
    needs_newer_runner = True

    def correct(self, model: Any) -> None:
        super().correct(model)
        patch_indexed_layers(decoder := model.get_decoder())
        patch_ngram_layers(decoder)
        decoder.forward = partial(_decode, decoder, ngram_layers(decoder))

    def export_config(self, config: Any) -> None:
        super().export_config(config)
        text = config.get_text_config()  # vLLM lacks transformers' default for it.
        text.output_gate_type = text.output_gate_type or text.hidden_act

    def vllm_obstacle(self, media: Counts, device: str, dtype: torch.dtype) -> str | None:
        if device == "cpu" or dtype != torch.bfloat16:
            return "it runs Qwen4 only on a GPU, in bfloat16"
        return None


class Qwen4(Qwen4Text, Qwen35):
    pass


def _decode(decoder: Any, with_ngrams: list[Any], **named: Any) -> Any:
    trees, cache = named.get("packed_trees"), named.get("past_key_values")
    if trees and with_ngrams:
        ids = named["input_ids"] if named.get("ple_input_ids") is None else named["ple_input_ids"]
        named["ple_input_ids"] = look_up(with_ngrams, ids, trees)
    if trees or named.get("use_cache"):
        named["attention_mask"] = {"indexed_attention": None}  # Or it would be made, and square.
    if cache is not None:  # The indexer's cached keys have their positions with them.
        vars(cache).pop("position_ids", None)
    return type(decoder).forward(decoder, **named)
