"""The files that a command writes under `trainer.output_dir`."""

import fcntl
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import yaml

from rlvlm.errors import UserError, naming
from rlvlm.redaction import redact_settings
from rlvlm.settings import Settings
from rlvlm.trainer.storage.paths import local_path

SETTINGS_HEADER = "# The resolved settings of an rlvlm run.\n"
BEST, BEST_RECORD = "best", "best.json"
_SCALARS = str | int | float | None
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


@contextmanager
def claimed_folder(settings: Settings, command: str) -> Iterator[Path]:
    """The output folder, which no other process can claim until this one leaves or dies."""
    try:
        folder = _make_folder(settings.trainer.output_dir, command)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"trainer.output_dir can't be written to: {error}") from error
    settings.trainer.output_dir = str(folder)
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to trainer.output_dir={folder}.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        try:
            with naming(folder):
                yield folder
        finally:
            if list(folder.iterdir()) == [folder / ".lock"]:
                with suppress(OSError):
                    (folder / ".lock").unlink()
                    folder.rmdir()


def write_settings(settings: Settings, folder: Path) -> None:
    text = yaml.safe_dump(redact_settings(asdict(settings)), sort_keys=False, allow_unicode=True)
    replace_text(folder / "config.yaml", [SETTINGS_HEADER, text])


def read_settings(folder: Path) -> dict[str, Any] | None:
    """Gives None unless rlvlm wrote the folder's `config.yaml`."""
    path = folder / "config.yaml"
    if not (path.is_file() and path.read_bytes().startswith(SETTINGS_HEADER.encode())):
        return None
    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_best(run: Path) -> dict[str, Any] | None:
    """The `step`, `metric` and `value` of the model in `best/`."""
    record = run / BEST / BEST_RECORD
    return json.loads(record.read_bytes()) if record.is_file() else None


def step_file(folder: Path, kind: str, step: int) -> Path:
    return folder / kind / f"step_{step:06d}.jsonl"


def write_lines(path: Path, lines: Iterable[Mapping[str, Any]], mode: str = "w") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), path.open(f"{mode}b", 2**20) as file:
        file.writelines(map(encoded, lines))


def replace_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    replace_bytes(path, map(encoded, lines))


def replace_text(path: Path, pieces: Iterable[str]) -> None:
    replace_bytes(path, (piece.encode(errors="backslashreplace") for piece in pieces))


def replace_bytes(path: Path, pieces: Iterable[bytes]) -> None:
    """A reader, or a run that is killed meanwhile, finds the old file or the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with naming(path), partial.open("wb") as file:
            file.writelines(pieces)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(*paths: Path) -> None:
    """Puts files, or folders' listings, on the disk itself."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with naming(path):
                os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # Some file systems can't flush a folder.
                raise
        finally:
            os.close(descriptor)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A missing file has no lines, and a last line that was cut short is left out."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield from [json.loads(line)] if line.endswith(b"\n") else []
                except ValueError as error:
                    raise UserError(f"Line {number} of {path} is damaged: {error}") from error


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes its real name only when it is complete."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with naming(folder):
            yield partial
        flush(*partial.rglob("*"), partial)
        shutil.rmtree(old := _replaced(folder), ignore_errors=True)
        with suppress(FileNotFoundError):  # Deleting it first would leave a while with neither.
            folder.rename(old)
        partial.rename(folder)
        flush(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def recover(folder: Path) -> None:
    """Puts a folder back, if its run was killed between the two renames of `whole_or_absent`."""
    if _replaced(folder).exists() and not folder.exists():
        _replaced(folder).rename(folder)


def _replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old.partial")


def _make_folder(setting: str | None, command: str) -> Path:
    given = local_path(setting or "runs", "trainer.output_dir")
    if "working_dir_files" in given.resolve().parts:
        raise UserError(
            "trainer.output_dir is in the job's copy of its working folder, which Ray deletes. "
            "Give an absolute path that every node shares."
        )
    if setting:
        folder = given.absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count():
        folder = Path("runs", f"{name}-{attempt}" if attempt else name).absolute()
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        if not folder.parent.is_dir():
            raise NotADirectoryError(folder.parent)
    return folder


def encoded(line: Mapping[str, Any]) -> bytes:
    return b"{%b}\n" % b", ".join([_key(key) + _json(item) for key, item in line.items()])


@lru_cache(maxsize=1024, typed=True)
def _key(key: str) -> bytes:
    return _json(key) + b": "


def _json(value: Any) -> bytes:
    """orjson is ten times as fast on a step's ids and text, but refuses some of users' values."""
    try:
        if isinstance(value, _SCALARS) or _is_integer_array(value):
            return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
        if isinstance(value, list) and value and isinstance(value[0], dict):  # Such as messages.
            options = orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_SERIALIZE_NUMPY
            return orjson.dumps(value, option=options)
    except TypeError:
        pass
    return _ENCODER.encode(_finite(value)).encode(errors="backslashreplace")


def _is_integer_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "i"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
