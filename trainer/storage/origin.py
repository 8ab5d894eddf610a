"""What a run's settings don't say by themselves, so that `eval run=` can use them anywhere."""

import glob
import json
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlvlm.env.loading import GYM, MCP
from rlvlm.errors import UserError
from rlvlm.redaction import REDACTED
from rlvlm.rewards.loading import JUDGE
from rlvlm.settings import flat
from rlvlm.trainer.storage.folder import BEST, read_best, read_settings, replace_text

FILE = "origin.json"
_PATHS: tuple[str, ...] = ("data.val", "data.media_dir", "data.prompt_template", "reward.functions")
_PATHS += ("data.train", "algorithm.advantage", "algorithm.loss", "env.tools", "env.factory")


def write_origin(folder: Path, from_python: Iterable[str]) -> None:
    """`from_python` names the settings that `rlvlm.train`'s arguments replaced."""
    origin = {"working_folder": str(Path.cwd()), "from_python": sorted(from_python)}
    replace_text(folder / FILE, [json.dumps(origin, indent=1)])


def settings_to_evaluate(folder: Path, overridden: set[str]) -> dict[str, Any]:
    """The run's settings, with its trained model in place of the one that it started from."""
    model = folder / "model"
    if read_best(folder.parent) and folder.name == BEST:
        folder, model = folder.parent, folder
    if not folder.exists():
        raise UserError(f"run={folder} doesn't exist.")
    if (values := read_settings(folder)) is None:
        raise UserError(f"run={folder} is not a run's folder: it has no config.yaml of rlvlm's.")
    if not model.is_dir() and "model.path" not in overridden:
        raise UserError(
            f"run={folder} has no model/, since it hasn't finished. Make one from a checkpoint "
            "with `rlvlm export`, and add model.path=THAT_FOLDER."
        )
    origin = json.loads((folder / FILE).read_bytes()) if (folder / FILE).exists() else {}
    unused = {"data.train", "trainer.callbacks"}
    for key in sorted({*origin.get("from_python", ())} - unused - overridden):
        raise UserError(f"run={folder} got {key} from Python, so it isn't stored. Add {key}=...")
    for key, value in flat(values):
        is_given = any(f"{key}.".startswith(f"{given}.") for given in overridden)
        is_used = not key.startswith(("data.train", "algorithm.", "teacher.", "trainer."))
        if REDACTED in str(value) and is_used and not is_given:
            raise UserError(
                f"run={folder} had a secret in {key}, which isn't stored. Add {key}=..."
            )
    for group, _, name in (key.partition(".") for key in _PATHS):
        if (
            group_values := values.get(group)
        ) is not None:  # A run of the first release has no `env`.
            group_values[name] = _anchored(group_values[name], origin.get("working_folder"), group)
    if env := values.get("env"):
        start = origin.get("working_folder")
        env["agent"] = _anchored(env.get("agent"), start, "env")
        env["command"] = _anchored_command(env.get("command", []), start)
    reward = values["reward"]
    for options in reward["kwargs"].values() if JUDGE in reward["functions"] else ():
        for name in options.keys() & {"path", "prompt"} if isinstance(options, dict) else ():
            options[name] = _anchored(options[name], origin.get("working_folder"), "data")
    values["model"] |= {"path": str(model), "revision": None, "base_revision": None}
    del values["model"]["lora"]  # It is merged.
    values["trainer"]["output_dir"] = str(folder)
    return values


def _anchored(value: Any, start: str | None, group: str) -> Any:
    """Starts a relative path from the run's working folder, if that is where it is."""
    if isinstance(value, list):
        return [_anchored(item, start, group) for item in value]
    if isinstance(value, dict):  # Of an entry of the data, only these two are paths.
        names = value.keys() & {"path", "prompt_template"} if group == "data" else value
        return value | {name: _anchored(value[name], start, group) for name in names}
    if group == "env" and isinstance(value, str) and value.startswith(MCP):
        words = shlex.split(value.removeprefix(MCP))
        anchored = _anchored_command(words, start)
        return value if anchored == words else MCP + shlex.join(anchored)
    if not (start and value and isinstance(value, str)) or (
        group != "data" and ".py:" not in value
    ):
        return value
    if group == "env" and value.startswith(GYM):
        return GYM + _anchored(value.removeprefix(GYM), start, group)
    pattern = value.partition("@")[0] if group == "data" else value.rpartition(":")[0]
    found = glob.glob(pattern, root_dir=start, recursive=True)  # noqa: PTH207
    return str(Path(start, value)) if found else value


def _anchored_command(words: list[str], start: str | None) -> list[str]:
    """The same for each word that names a file. A program's bare name is looked up in PATH."""
    anchored = []
    for number, word in enumerate(words):
        path = Path(start or "", word)
        is_file = start and (number or "/" in word) and os.path.isfile(path)  # noqa: PTH113
        anchored.append(str(path) if is_file else word)
    return anchored
