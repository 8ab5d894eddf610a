"""The files that a command writes under `trainer.output_dir`."""

import fcntl
import itertools
import json
import math
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from rlvlm.errors import UserError
from rlvlm.settings import Settings

SETTINGS_HEADER = "# The resolved settings of an rlvlm run.\n"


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
            yield folder
        finally:
            if list(folder.iterdir()) == [folder / ".lock"]:
                with suppress(OSError):
                    (folder / ".lock").unlink()
                    folder.rmdir()


def refuse_earlier_run(folder: Path) -> None:
    """Only what rlvlm left of a run that never took a step may be replaced."""
    metrics, config = folder / "metrics.jsonl", folder / "config.yaml"
    ours = config.is_file() and config.read_bytes().startswith(SETTINGS_HEADER.encode())
    protected = ["config.yaml", "metrics.jsonl", "validation"]
    if ours and not any(line["step"] for line in read_lines(metrics)):
        protected = []
    for name in ["model", "adapter", "rollouts", *protected]:
        if (folder / name).exists():
            raise UserError(
                f"trainer.output_dir={folder} already holds a run, or its {name} would be "
                "overwritten. Choose another folder, or delete it."
            )
    metrics.unlink(missing_ok=True)


def write_settings(settings: Settings, folder: Path) -> None:
    text = yaml.safe_dump(asdict(settings), sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(SETTINGS_HEADER + text, encoding="utf-8")


def step_file(folder: Path, kind: str, step: int) -> Path:
    return folder / kind / f"step_{step:06d}.jsonl"


def write_lines(path: Path, lines: Iterable[Mapping[str, Any]], mode: str = "w") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        for line in lines:
            file.write(json.dumps(_finite(line), ensure_ascii=False, default=str) + "\n")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Nothing for a missing file, nor for a last line that was cut short."""
    if path.exists():
        with path.open(encoding="utf-8", newline="\n") as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes its real name only when it is complete."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _make_folder(setting: str | None, command: str) -> Path:
    if setting:
        folder = Path(setting).expanduser().absolute()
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


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
