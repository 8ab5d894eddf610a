"""Reads the files that describe the starting model, and edits the JSON ones in memory."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from rlvlm.models.loading.folder import ModelFolder

#: Each file's bytes, by its path in the folder.
Files = dict[str, bytes]

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def read_files(folder: ModelFolder, names: Iterable[str]) -> Files:
    """Those of the files that the folder has, and the Python code that they name."""
    files = {name: path.read_bytes() for name in names if (path := folder.file(name))}
    configs = [folder.read_json(name) for name in files if name.endswith("config.json")]
    modules = [module for config in configs for module in _modules(config)]
    while modules:
        name = f"{modules.pop()}.py"
        if name not in files and (path := folder.file(name)):
            files[name] = path.read_bytes()
            for imported in get_relative_imports(path):
                modules.append(str(Path(name).parent / imported.replace(".", "/").lstrip("/")))
    return files


def read_json(files: Files, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    return dict(json.loads(files.get(name, b"{}")))


@contextmanager
def editing(files: Files, name: str) -> Iterator[dict[str, Any]]:
    """A file that the block leaves as it was keeps its bytes, or stays absent."""
    content = read_json(files, name)
    yield content
    if content != read_json(files, name):
        files[name] = (json.dumps(content, indent=2) + "\n").encode()


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _modules(config: dict[str, Any]) -> Iterator[str]:
    """The folder's own modules in each `auto_map`. `repository--module.Class` is another's."""
    classes = config.get("auto_map") or []
    for entry in classes.values() if isinstance(classes, dict) else classes:
        for name in entry if isinstance(entry, list) else [entry]:
            if name and "--" not in name:
                yield name.rpartition(".")[0].replace(".", "/").lstrip("/")
    for part in config.values():
        if isinstance(part, dict):
            yield from _modules(part)
