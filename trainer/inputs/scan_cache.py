"""Keeps the scan's findings: in the user's cache for any later start, and in each checkpoint."""

import json
import os
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from platformdirs import user_cache_path
from xxhash import xxh3_128_hexdigest

import rlvlm
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.models.spec import ModelSpec
from rlvlm.trainer.inputs.findings import Finding
from rlvlm.trainer.storage.checkpoint_format import saved

FILE = "scan.zip"
MOST_BYTES = 1 << 30
_LIBRARIES = "av jinja2 numpy pillow pyarrow tokenizers torch torchvision transformers"
#: Settings that can't change what is found in a row.
_ASIDE = {"train", "val", "on_bad_row", "shuffle", "workers", "weights", "drop_solved_after"}
_ASIDE |= {"lora", "freeze_vision", "freeze_ngrams", "dtype"}
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


class ScanCache:
    """A record has a chunk's findings, and the most `check.scan_s` that a scan of it has had.

    What is missing, damaged or can't be written only costs time.
    """

    def __init__(self, encoder: PromptEncoder, run: Path) -> None:
        root = os.environ.get("RLVLM_CACHE_DIR") or user_cache_path("rlvlm")
        self._folder = Path(root).expanduser() / "scans"
        self._context = xxh3_128_hexdigest(ascii((_code(), _about(encoder))).encode()).encode()
        # Some templates write the date into the prompt, which `check` shows.
        is_dated = "strftime_now" in encoder.template.variables
        self._day = str(date.today()).encode() * is_dated
        self._checkpointed: dict[str, bytes] = {}
        for checkpoint in saved(run)[:1]:
            with suppress(Exception), ZipFile(checkpoint / FILE) as file:  # Damage raises anything.
                self._checkpointed = {name: file.read(name) for name in file.namelist()}
        self._used: dict[str, bytes] = {}
        self._has_grown = False

    def recall(self, content: bytes, measured: bool) -> tuple[float, list[Finding]]:
        name = self._name(content, measured)
        for record in self._records(name):
            with suppress(zlib.error, ValueError, TypeError):
                seconds, rows = json.loads(zlib.decompress(record))
                recalled = float(seconds), [Finding(*row) for row in rows]
                if not measured:
                    self._used[name] = record
                return recalled
        return 0, []

    def keep(self, content: bytes, measured: bool, seconds: float, found: list[Finding]) -> None:
        name = self._name(content, measured)
        record = zlib.compress(json.dumps([seconds, found], separators=(",", ":")).encode(), 1)
        if measured:  # Training needs all but the lines.
            self.keep(content, False, 0, [row._replace(line="") for row in found])
        else:
            self._used[name] = record
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # Lines hold the user's prompts.
            self._has_grown = True
            (partial := self._folder / uuid.uuid4().hex).write_bytes(record)
            partial.replace(self._folder / name)

    def prune(self) -> None:
        """Forgets what was used longest ago."""
        with suppress(OSError):  # Another start may be pruning too.
            files = [(f.stat(), f) for f in self._folder.iterdir()] if self._has_grown else []
            room = MOST_BYTES
            for seen, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
                if (room := room - max(seen.st_size, 4096)) < 0:
                    file.unlink()

    def write(self, checkpoint: Path) -> None:
        with ZipFile(checkpoint / FILE, "w") as file:
            for name, record in self._used.items():
                file.writestr(name, record)

    def _name(self, content: bytes, measured: bool) -> str:
        return xxh3_128_hexdigest(self._context + content + (b"lines" + self._day) * measured)

    def _records(self, name: str) -> Iterator[bytes]:
        with suppress(OSError):
            os.utime(self._folder / name)
        with suppress(OSError):
            yield (self._folder / name).read_bytes()
        if name in self._checkpointed:
            yield self._checkpointed[name]


@cache
def _code() -> list[str]:
    files = [*Path(rlvlm.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")]
    ours = sorted(xxh3_128_hexdigest(file.read_bytes()) for file in files)
    return [*ours, *map(version, _LIBRARIES.split()), str(sys.version_info[:2])]


def _about(encoder: PromptEncoder) -> list[Any]:
    """All that decides what the encoder makes of a row."""
    groups = (vars(encoder.settings), asdict(encoder.spec.settings))
    settings = [(key, group[key]) for group in groups for key in group if key not in _ASIDE]
    limits = encoder.max_tokens, getattr(encoder, "longest", None)
    teacher = encoder.teacher and _about(encoder.teacher)
    return [settings, limits, encoder.catalogue, teacher, *_model_files(encoder.spec)]


def _model_files(spec: ModelSpec) -> Iterator[Any]:
    yield spec.processor.chat_template
    for folder in filter(None, (spec.source.base, spec.source.peft)):
        yield folder.revision
        for file in sorted(Path(folder.path).glob("*")):  # A Hub model has only its commit.
            with suppress(OSError):
                if file.is_file() and file.suffix not in _WEIGHTS and file.stat().st_size < 1e8:
                    yield file.name, xxh3_128_hexdigest(file.read_bytes())
