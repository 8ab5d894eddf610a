"""Puts what a run changed into `config.json` and `generation_config.json`."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from rlvlm.models.ends import STOP_IDS, as_ids, stop_ids
from rlvlm.models.loading.starting_files import Files, editing
from rlvlm.models.loading.stored import QUANTISATION_KEYS, TABLE_DTYPE_KEY
from rlvlm.models.spec import ModelSpec


def update_config(files: Files, spec: ModelSpec, dtype: torch.dtype) -> None:
    exported = copy.deepcopy(spec.config)
    spec.adapter.export_config(exported)
    with editing(files, "config.json") as stored:
        _copy_changes(spec.config.to_dict(), exported.to_dict(), stored)
        stored.pop("transformers_weights", None)  # The name of the start's weight file.
        dtype_name = str(dtype).removeprefix("torch.")
        _replace_dtypes(stored, dtype_name)
        if not (stored.get("dtype") or stored.get("torch_dtype")):
            stored["torch_dtype"] = dtype_name  # The key that every version reads.

        text = spec.config.get_text_config()
        parts = [(stored, spec.config)]
        for name in spec.config.sub_configs:
            if getattr(spec.config, name, None) is text and name in stored:
                parts.append((stored[name], text))
        for part, config in parts:
            for key in (*QUANTISATION_KEYS, TABLE_DTYPE_KEY):
                part.pop(key, None)
            if text is not spec.config:  # transformers 4 reads the text part's, and 5 the outer.
                part["tie_word_embeddings"] = _is_tied(spec.skeleton)
            _add_the_end_of_turn(part, config, spec)


def update_generation_config(files: Files, spec: ModelSpec, stop: Sequence[str]) -> None:
    """Lists every id that the run stopped at. `stop` is `rollout.stop`."""
    stops = [token for token in stop_ids(spec.tokenizer, stop) if token not in spec.end_ids]
    with editing(files, "generation_config.json") as stored:
        if not stored:
            stored |= json.loads(spec.generation_config.to_json_string())
        stored.pop(STOP_IDS, None)
        if stops:
            stored[STOP_IDS] = stops
        stated, ends = as_ids(stored.get("eos_token_id")), spec.end_ids + stops
        if set(stated) != set(ends):
            # `generate` pads with the first, so the start's order stays.
            kept = [token for token in stated if token in ends]
            stored["eos_token_id"] = kept + [token for token in ends if token not in kept]
            # With this mark, transformers 4 may take config.json's ids instead.
            stored.pop("_from_model_config", None)


def _is_tied(model: Any) -> bool:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return head is model.get_input_embeddings().weight


def _copy_changes(before: dict[str, Any], after: dict[str, Any], stored: dict[str, Any]) -> None:
    for key, value in after.items():
        if value == before.get(key):
            continue
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            _copy_changes(before[key], value, stored.setdefault(key, {}))
        else:
            stored[key] = value


def _replace_dtypes(stored: dict[str, Any], dtype: str) -> None:
    for key, value in stored.items():
        if key in ("dtype", "torch_dtype") and value:
            stored[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            _replace_dtypes(value, dtype)


def _add_the_end_of_turn(stored: dict[str, Any], config: Any, spec: ModelSpec) -> None:
    """For programs that read only `config.json`. Some take no list, so one right id stays one."""
    stated = as_ids(stored.get("eos_token_id"))
    if stated and getattr(config, "ple_layer_ids", None):
        stored["eos_token_id"] = stated[0]  # Qwen4's n-grams end at it, and vLLM takes no list.
        return
    if not stated or spec.turn_end is None or spec.turn_end in stated:
        return
    ends = stated + [token for token in spec.end_ids if token not in stated]
    try:
        copy.copy(config).eos_token_id = ends
    except StrictDataclassError:  # This family's config takes only one.
        stored["eos_token_id"] = spec.turn_end
    else:
        stored["eos_token_id"] = ends
