"""Puts a run's processor options and chat template into the processor's and tokenizer's files."""

import json
from typing import Any

from rlvlm.models.loading.starting_files import Files, editing, read_json
from rlvlm.models.spec import LOADER_OPTIONS, ModelSpec

_IMAGES, _VIDEO = "preprocessor_config.json", "video_preprocessor_config.json"
_WHOLE, _TOKENIZER = "processor_config.json", "tokenizer_config.json"
#: Qwen's older names for the edges of `size`. Where a file has both, these win.
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def update_processor(files: Files, spec: ModelSpec) -> None:
    options = {k: v for k, v in spec.settings.processor.items() if k not in LOADER_OPTIONS}
    _update_tokenizer(files, spec.tokenizer, options)
    if spec.processor is not spec.tokenizer:
        _update_image_and_video(files, spec.processor)
        with editing(files, _WHOLE) as stored:
            stored |= {key: options[key] for key in spec.processor.to_dict() if key in options}
    _update_chat_template(files, spec.tokenizer.chat_template)


def state_tokenizer_class(files: Files, tokenizer: Any) -> None:
    """For a folder that lacks what made transformers overrule the class in the start's files."""
    name = type(tokenizer).__name__
    if name == "TokenizersBackend":
        name = "PreTrainedTokenizerFast"  # The name that every version knows.
    with editing(files, _TOKENIZER) as stored:
        stated = stored.get("tokenizer_class") or ""
        if stated.removesuffix("Fast") != name.removesuffix("Fast"):
            stored["tokenizer_class"] = name
            stored.setdefault("model_input_names", tokenizer.model_input_names)


def state_processor_class(files: Files, processor: Any) -> None:
    """For a folder without the `config.json` from which transformers would tell it."""
    with editing(files, _WHOLE) as stored:
        stored.setdefault("processor_class", type(processor).__name__)


def _update_tokenizer(files: Files, tokenizer: Any, options: dict[str, Any]) -> None:
    """It keeps the options for images too: a processor passes them on in each call."""
    with editing(files, _TOKENIZER) as stored:
        stored |= options
        for key in ("size", *_EDGES):
            if key not in tokenizer.init_kwargs:  # The adapter moved it to the image processor.
                stored.pop(key, None)
    with editing(files, "special_tokens_map.json") as stored:
        stored |= {key: value for key, value in options.items() if key in stored}


def _update_image_and_video(files: Files, processor: Any) -> None:
    """transformers 5 prefers a part inside `processor_config.json`, and 4 its own file."""
    whole, images = read_json(files, _WHOLE), read_json(files, _IMAGES)
    video = read_json(files, _VIDEO) or images  # With no file of its own, it reads the images'.
    parts = {"image_processor": (_IMAGES, images), "video_processor": (_VIDEO, video)}
    changes = {
        name: _changes(part, whole.get(name, stored))
        for name, (_, stored) in parts.items()
        if (part := getattr(processor, name, None))
    }
    shares_a_file = "video_processor" in changes and _VIDEO not in files and _IMAGES in files
    if shares_a_file and any(changes.values()):  # From here on the two may differ.
        with editing(files, _VIDEO) as stored:
            stored |= {key: value for key, value in video.items() if key != "image_processor_type"}
            stored["video_processor_type"] = type(processor.video_processor).__name__
    for name, changed in changes.items():
        if name in whole:
            with editing(files, _WHOLE) as stored:
                _apply(changed, stored[name])
        if (file := parts[name][0]) in files:
            with editing(files, file) as stored:
                _apply(changed, stored)


def _changes(part: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The options in which the run's image or video processor differs from the stored one."""
    as_stored = type(part).from_dict(json.loads(json.dumps(stored)))  # It may edit its argument.
    before, after = (json.loads(one.to_json_string()) for one in (as_stored, part))
    keys = sorted(before.keys() | after.keys())
    return {key: after.get(key) for key in keys if after.get(key) != before.get(key)}


def _apply(changes: dict[str, Any], stored: dict[str, Any]) -> None:
    stored |= changes
    for key, edge in _EDGES.items():
        if stored.get(key) and edge in changes.get("size", ()):
            stored[key] = changes["size"][edge]


def _update_chat_template(files: Files, template: str | dict[str, str] | None) -> None:
    """Each version of transformers looks in another place first, so all of them get it."""
    if isinstance(template, dict):  # The start's own: an option or an adapter gives only one.
        if "chat_template" not in read_json(files, _TOKENIZER):
            for name, text in template.items():
                file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
                files[f"{file}.jinja"] = text.encode()
    elif template:
        files["chat_template.jinja"] = template.encode()
        for name in ("chat_template.json", _TOKENIZER, _WHOLE):
            with editing(files, name) as stored:
                if "chat_template" in stored:
                    stored["chat_template"] = template
