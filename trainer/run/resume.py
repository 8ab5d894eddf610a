"""What to do about a run that is already in the output folder."""

import hashlib
import itertools
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlvlm.console import say
from rlvlm.errors import UserError
from rlvlm.redaction import REDACTED, redact, redact_settings
from rlvlm.settings import Settings, flat
from rlvlm.trainer.storage.checkpoint_format import saved
from rlvlm.trainer.storage.folder import read_lines, read_settings

# Settings that say where and how a run is carried out, but not what it computes.
OPERATIONAL = re.compile(
    r"(cluster|check|eval|plan|play)\.|\w+\.(workers|\w+_parallel|shard_size|bucket_mb|gpu_memory_share)$"
    r"|actor\.(micro_batch_tokens|gradient_checkpointing|share_prefix|compile)$"
    r"|trainer\.(output_dir|save_every|keep_checkpoints|trackers|profile_step|max_unscored)$"
    r"|trainer\.storage(_wait_s)?$"
    r"|(env|reward)\.concurrency$|env\.resources\.|env\.max_request_mb$"
)
OUTPUTS = ("model", "adapter", "checkpoints", "rollouts", "validation", "samples", "report.html")
RECORDS = ("config.yaml", "metrics.jsonl", "warnings.jsonl", "failures.jsonl", "origin.json")
#: It has the step at which `session.stop()` ended the run early. Such a run may go on.
STOPPED = "stopped_at"
REVISIONS = ("revision", "base_revision")


def changes(earlier: Mapping[str, Any], settings: Settings) -> dict[str, str]:
    """Each change that alters the training, by key. A key that is new to rlvlm had its default."""
    old = dict(flat(asdict(Settings()))) | dict(flat(redact_settings(earlier)))
    new = dict(flat(redact_settings(asdict(settings))))
    # A run records commits where its settings had null or a branch, so checkpoints compare those.
    recorded = [f"model.{key}" for key in REVISIONS] + ["teacher.revision"] if earlier else []
    return {
        key: f"{key} was {_short(old.get(key))} and is now {_short(new.get(key))}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not OPERATIONAL.match(key) and key not in recorded
    }


def default_folders(jobs: Sequence[Settings], script: Path | None = None) -> list[Path]:
    """The same for the same settings, so a command resumes until all its jobs have finished.

    Each `script` with a loop of its own gets other folders.
    """
    names, used = [_default_name(settings, script) for settings in jobs], Counter[str]()
    while True:
        folders = []
        for name in names:
            used[name] += 1
            folders.append(Path("runs", f"{name}-{used[name]}" if used[name] > 1 else name))
        # An address keeps one run, so its folder is always the same.
        if jobs[0].trainer.storage or not all((folder / "model").exists() for folder in folders):
            return folders


def is_finished(folder: Path, settings: Settings) -> bool:
    earlier = read_settings(folder)
    return bool(earlier and (folder / "model").exists() and not changes(earlier, settings))


def keep_revisions(folder: Path, settings: Settings) -> None:
    """A Hub model may have changed since the checkpoint, which needs the commit that it had."""
    stored = (read_settings(folder) or {}) if saved(folder) else {}
    model, teacher = settings.model, settings.teacher
    if (earlier := stored.get("teacher", {})).get("path") == teacher.path:
        teacher.revision = teacher.revision or earlier.get("revision")
    if (earlier := stored.get("model", {})).get("path") == model.path:
        model.revision = model.revision or earlier.get("revision")
        model.base_revision = model.base_revision or earlier.get("base_revision")


def require_secrets(settings: Settings) -> None:
    """Settings that were taken from a run's `config.yaml` have a mark in place of each secret."""
    for key, value in flat(asdict(settings)):
        if REDACTED in str(value):
            raise UserError(f"{key} had a secret, which a run doesn't store. Add {key}=...")


def require_resumable(
    folder: Path, settings: Settings, own_loop: bool = False, is_named: bool = True
) -> None:
    """Refuses a folder in which this run would replace anything but its own unfinished work.

    A run that a callback has stopped goes on only if its folder `is_named` by the user.
    """
    earlier, key = read_settings(folder), f"trainer.output_dir={folder}"
    another = "another folder" + (
        " and another trainer.storage" if settings.trainer.storage else ""
    )
    if earlier is None:
        for name in (*OUTPUTS, *RECORDS):
            if (folder / name).exists():
                raise UserError(
                    f"{key} already holds a run, or its {name} would be overwritten. "
                    "Choose another folder, or delete it."
                )
        return
    changed = changes(earlier, settings)
    if (folder / "model").exists() and _was_stopped(folder):
        if not is_named:
            raise UserError(f"session.stop() has ended this run. To train on, add {key}.")
    elif (folder / "model").exists():
        # Only a user's own loop knows how long it is.
        if not (saved(folder) and (own_loop or _only_longer(earlier, settings, changed))):
            longer = ", or raise only trainer.steps or trainer.epochs" if saved(folder) else ""
            raise UserError(f"{key} already holds a finished run. Choose {another}{longer}.")
    elif changed and not saved(folder) and _last_step(folder):
        raise UserError(
            f"{key} already holds a run with other settings ({'; '.join(changed.values())}) "
            f"and no checkpoint. Choose {another}, or delete it."
        )


def ends_at(folder: Path, step: int) -> bool:
    """Whether the folder holds a finished run whose last step is this one."""
    return (folder / "model").exists() and _last_step(folder) == step


def keep_finished_model(folder: Path) -> None:
    """Before a finished run goes on. `model/` moves last, since it marks the run as finished."""
    if (folder / "model").exists():
        name = f"finished/step_{_last_step(folder):06d}"
        places = (folder / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        kept = next(place for place in places if not (place / "model").exists())
        kept.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "config.yaml", kept)
        for name in ("adapter", "model"):
            if (folder / name).exists():
                (folder / name).rename(kept / name)
        say(f"This run had finished. Its model is kept in {kept}")


def _was_stopped(folder: Path) -> bool:
    path = folder / STOPPED
    return bool(saved(folder)) and path.exists() and path.read_text() == str(_last_step(folder))


def _default_name(settings: Settings, script: Path | None) -> str:
    changed = changes({}, settings)
    # Without secrets, so that the same command with a new key finds its run.
    chosen = [
        pair for pair in sorted(flat(redact_settings(asdict(settings)))) if pair[0] in changed
    ]
    name = Path(str(settings.model.path)).name
    if storage := settings.trainer.storage:
        chosen.append(("trainer.storage", redact(storage)))
    if script:
        name = f"{script.stem}-{name}"
        chosen.append(("script", str(script.resolve())))
    return f"{name}-{hashlib.sha256(repr(chosen).encode()).hexdigest()[:6]}"


def _short(value: Any) -> str:
    return (
        f"a text of {len(value)} characters" if isinstance(value, str) and "\n" in value else value
    )


def _only_longer(earlier: Mapping[str, Any], settings: Settings, changed: dict[str, str]) -> bool:
    old, new = earlier["trainer"], settings.trainer
    if changed.keys() == {"trainer.steps"} and old["steps"]:
        return (new.steps or 0) > old["steps"]
    return changed.keys() == {"trainer.epochs"} and (new.epochs or 1) > (old["epochs"] or 1)


def _last_step(folder: Path) -> int:
    return max((line["step"] for line in read_lines(folder / "metrics.jsonl")), default=0)
