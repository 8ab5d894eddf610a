"""Decides what `model.path` means: which folder or Hub commit, which adapter, and which files."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from rlvlm.errors import UserError
from rlvlm.settings import ModelSettings

ADAPTER_CONFIG = "adapter_config.json"
_UNREACHED = "can't be loaded: it is neither a folder nor a Hub model that can be reached"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelFolder:
    """A local folder, or a Hub repository whose files are fetched when they are asked for."""

    path: str
    #: How errors name it.
    label: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.path).is_dir()

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.label} {cause}")

    def file(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.path, name)).is_file() else None
        try:
            options = {"revision": self.revision, "_raise_exceptions_for_missing_entries": False}
            found = cached_file(self.path, name, **options)
        except (OSError, ValueError) as error:
            cause = str(error).strip().split("\n")[0]
            raise self.error(f"{_UNREACHED} ({cause})") from error
        return Path(found) if found else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            return dict(json.loads(file.read_bytes())) if (file := self.file(name)) else {}
        except (ValueError, TypeError) as error:
            raise self.error(f"has a damaged {name}: {error}") from error

    def weight_files(self, stated: str | None = None) -> tuple[list[Path], dict[str, Path]]:
        """The files, and where the index puts each tensor. Any other file is left over.

        `stated` is the file that the model's config names, if it names one.
        """
        for single in [stated.removesuffix(".index.json")] if stated else _WEIGHTS:
            index = f"{single}.index.json"
            places = {} if stated == single else self.read_json(index).get("weight_map") or {}
            found = {name: self.file(name) for name in sorted(set(places.values()))}
            shards = {name: path for name, path in found.items() if path}
            if shards and len(shards) < len(found):
                raise self.error(f"lacks {min(found.keys() - shards)}, which {index} names.")
            if shards:
                return [*shards.values()], {key: shards[name] for key, name in places.items()}
            # Saving one file over a sharded model deletes the shards, but leaves their index.
            if file := self.file(single):
                return [file], {}
        return [], {}

    def chat_template(self) -> str | None:
        if file := self.file("chat_template.jinja"):
            return file.read_text("utf-8")
        found = (self.read_json(f"{name}.json") for name in ("chat_template", "tokenizer_config"))
        return next(
            (c["chat_template"] for c in found if isinstance(c.get("chat_template"), str)), None
        )

    def fingerprint(self, leftovers: bool) -> str:
        """A Hub id or, since a folder may move, a hash of samples of its weights."""
        if not self.is_local:
            return self.path
        patterns = ("*.safetensors", "pytorch_model*.bin", "adapter_*.bin")
        every = [file for pattern in patterns for file in Path(self.path).glob(pattern)]
        digest = hashlib.sha256()
        for file in sorted(every if leftovers else self.weight_files()[0] or every):
            with file.open("rb") as opened:
                for sample in range(64):
                    opened.seek(file.stat().st_size * sample // 64)
                    digest.update(opened.read(2**16))
        return digest.hexdigest()


class ModelSource:
    """The whole model that `model.path` means, and the peft adapter that goes on it, if any."""

    def __init__(self, settings: ModelSettings) -> None:
        self.given = _pinned(str(settings.path), f"model.path={settings.path}", settings.revision)
        self.base, self.peft = self.given, None
        if config := self.given.read_json(ADAPTER_CONFIG):
            self.peft, name = self.given, config.get("base_model_name_or_path")
            if any(self.peft.file(one + end) for one in _WEIGHTS for end in (".index.json", "")):
                raise self.peft.error(
                    f"holds both a whole model and an adapter ({ADAPTER_CONFIG}), so the adapter "
                    "may or may not be merged already. Move one of them to another folder."
                )
            if not name:
                raise self.peft.error(f"names no base_model_name_or_path in {ADAPTER_CONFIG}.")
            label = f"The base model {name}, which {ADAPTER_CONFIG} of {self.peft.label} names,"
            self.base = _pinned(name, label, settings.base_revision or config.get("revision"))
            if self.base.file(ADAPTER_CONFIG):
                raise self.base.error("is itself an adapter. Merge that one first.")

    def pin(self, settings: ModelSettings) -> None:
        """Records the Hub commits, so that every worker, and a resumed run, loads the same."""
        settings.revision = self.given.revision
        settings.base_revision = self.base.revision if self.peft else None

    def fingerprint(self, leftovers: bool = False) -> str:
        return "+".join(part.fingerprint(leftovers) for part in (self.base, self.peft) if part)

    def matches(self, fingerprint: str) -> bool:
        """The first release also sampled the weight files that the model doesn't read."""
        return any(fingerprint == self.fingerprint(leftovers) for leftovers in (False, True))


def _pinned(path: str, label: str, revision: str | None) -> ModelFolder:
    folder = ModelFolder(str(Path(path).expanduser()), label, revision)
    config = folder.file("config.json") or folder.file(ADAPTER_CONFIG)
    if config is None:
        lacking = f"can't be loaded: it has neither config.json nor {ADAPTER_CONFIG}"
        at = f" at revision {revision}" if revision else ""
        raise folder.error(f"{lacking}." if folder.is_local else f"{_UNREACHED}{at}.")
    # The Hub's cache keeps a commit's files in a folder that is named after it.
    return replace(folder, revision=None if folder.is_local else config.parent.name)
