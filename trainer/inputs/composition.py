"""From Hydra's overrides to checked settings."""

import copy
import json
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast
from unittest import mock

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlvlm.compat.hydra import uninitialised, within_job
from rlvlm.data.entries import check_entries
from rlvlm.errors import UserError, require
from rlvlm.settings import ModelSettings, Settings, flat
from rlvlm.trainer.inputs.suggestions import meant_key
from rlvlm.trainer.storage.origin import settings_to_evaluate
from rlvlm.trainer.storage.paths import local_path

CONFIGS, PRIMARY, CONFIG_DIR = "rlvlm.configs", "rlvlm", "--config-dir"
# Keys under these are the user's to choose, so they need no `+`.
FREE_KEYS: tuple[str, ...] = (
    "model.processor",
    "reward.kwargs",
    "algorithm.kwargs",
    "rollout.engine_kwargs",
)
FREE_KEYS += ("data.template_kwargs", "env.factory", "env.resources", "teacher.processor")
FREE_KEYS += ("env.kwargs", "env.actions")

ConfigStore.instance().store(name="schema", node=Settings)


def _where_possible(staleness: int, *, _root_: DictConfig) -> int:
    """For a recipe's `trainer.max_staleness`, so that it contradicts no override."""
    corrected = _root_.algorithm.rollout_correction != "none"
    return staleness if corrected and _root_.cluster.placement == "split" else 0


OmegaConf.register_new_resolver("where_possible", _where_possible, replace=True)


def compose(
    overrides: Sequence[str] | Mapping[str, Any], given: Collection[str] | None = None
) -> Settings:
    """With `given`, the keys that come from Python, an override may be an evaluation's `run=`."""
    if isinstance(overrides, str):
        raise UserError(f"Give the overrides as a list, as in {overrides.split()}.")
    if isinstance(overrides, Mapping):
        folder = overrides.get(CONFIG_DIR)
        overrides = as_overrides({k: v for k, v in overrides.items() if k != CONFIG_DIR})
        overrides += [CONFIG_DIR, folder] if folder else []
    overrides = _without_flags(overrides)
    with _user_errors(), uninitialised():
        # As a context manager, it would end by replacing a caller's Hydra with an empty one.
        hydra.initialize_config_module(CONFIGS, version_base="1.3")
        runs = [text for text in overrides if given is not None and text.startswith("run=")]
        others = [text for text in overrides if text not in runs]
        primary = _store_run(runs[-1], [*others, *(given or ())]) if runs else PRIMARY
        return _checked(hydra.compose(primary, _open_free_keys(others)))


def compose_jobs(arguments: Sequence[str], takes_run: bool) -> tuple[list[Settings], bool]:
    """The settings of each job on a command line, and whether it is a `--multirun`."""
    jobs: list[tuple[Any, DictConfig]] = []
    runs = [text for text in arguments if takes_run and text.startswith("run=")]
    arguments = [text for text in arguments if text not in runs]

    @hydra.main(f"pkg://{CONFIGS}", _store_run(runs[-1], arguments) if runs else PRIMARY, "1.3")
    def collect(config: DictConfig) -> None:
        # Hydra only composes, so that a mistake in any job shows before the first one runs.
        jobs.append((HydraConfig.get(), copy.deepcopy(config)))

    with (
        _user_errors(),
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(sys, "argv", _hydra_argv(arguments, scratch)),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # Or Hydra prints errors and exits 1.
    ):
        collect()
        sweeping = any(about.mode == RunMode.MULTIRUN for about, _ in jobs)
        return [_job_settings(*job) for job in jobs], sweeping


def as_overrides(changes: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_as_override(value)}" for key, value in changes.items()]


def overridden(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A checked copy, with new values for these dotted keys."""
    config = OmegaConf.create(_escaped(asdict(settings)))
    for key, value in changes.items():
        OmegaConf.update(config, key, value)
    return _checked(config)


def stored_model_settings(values: Mapping[str, Any]) -> ModelSettings:
    """From a checkpoint. Keys that it lacks take their defaults."""
    merged = OmegaConf.merge(OmegaConf.structured(ModelSettings), _escaped(dict(values)))
    return cast(ModelSettings, OmegaConf.to_object(merged))


def _without_flags(arguments: Sequence[str]) -> list[str]:
    """Hydra reads flags only on a command line, so `--config-dir` becomes its search path."""
    overrides, rest = [], map(str, arguments)
    for text in rest:
        flag, _, value = text.partition("=")
        if flag in (CONFIG_DIR, "-cd"):
            folder = Path(value := value or next(rest, "")).expanduser().absolute()
            require(CONFIG_DIR, value, bool(value) and folder.is_dir(), "a folder that exists")
            overrides += as_overrides({"hydra.searchpath": [f"file://{folder}"]})
        elif text.startswith("-"):
            raise UserError(
                f"{flag} is for the command line. From Python, only {CONFIG_DIR} works."
            )
        else:
            overrides.append(text)
    return overrides


def _store_run(argument: str, others: Sequence[str]) -> str:
    """Makes a run's settings the config that overrides start from, and gives that config's name."""
    folder = local_path(argument.removeprefix("run=").strip("'\""), "run").absolute()
    overridden = {text.partition("=")[0].lstrip("+") for text in others}
    groups = [{name: None} for name in ("algorithm", "rollout", "actor", "recipe")]
    values = _escaped(settings_to_evaluate(folder, overridden))
    ConfigStore.instance().store("run", {"defaults": ["schema", "_self_", *groups], **values})
    return "run"


def _escaped(value: Any) -> Any:
    """Stored text is already resolved, so a `${` in it is no interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _hydra_argv(arguments: Sequence[str], scratch: str) -> list[str]:
    """Hydra wants its overrides side by side, and by default writes folders and logs of its own."""
    quiet = [f"hydra.{mode}.dir={_as_override(scratch)}" for mode in ("run", "sweep")]
    quiet += [f"hydra/{kind}_logging=none" for kind in ("job", "hydra")]
    overrides = [text for text in arguments if re.match(r"~|[+\w][\w+./@-]*=", text)]
    flags = [text for text in arguments if text not in overrides]
    return ["rlvlm", *quiet, *_open_free_keys(overrides), *flags]


def _job_settings(about: Any, config: DictConfig) -> Settings:
    """Each job of a sweep gets a numbered folder, unless the folder's name varies by itself."""
    with within_job(about):
        settings = _checked(config)
    folder, sweeping = settings.trainer.output_dir, about.mode == RunMode.MULTIRUN
    if folder and sweeping and not OmegaConf.is_interpolation(config.trainer, "output_dir"):
        settings.trainer.output_dir = str(Path(folder, str(about.job.num)))
    storage = settings.trainer.storage
    if storage and sweeping and not OmegaConf.is_interpolation(config.trainer, "storage"):
        settings.trainer.storage = f"{storage.rstrip('/')}/{about.job.num}"
    return settings


def _checked(config: DictConfig) -> Settings:
    # Through plain values, or a key added with `+` would pass unchecked and unread.
    values = OmegaConf.to_container(config, resolve=False)
    merged = OmegaConf.merge(OmegaConf.structured(Settings), values)
    settings = cast(Settings, OmegaConf.to_object(merged))
    settings.validate()
    check_entries(settings.data)
    settings.model.read_chat_template()
    return settings


def _open_free_keys(arguments: Sequence[str]) -> list[str]:
    starts = tuple(key + end for key in FREE_KEYS for end in ".=")
    return [f"++{text}" if text.startswith(starts) else text for text in arguments]


def _as_override(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_as_override, value)) + "]"
    if isinstance(value, str | os.PathLike):
        escaped = re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + (m[2] and "\\'"), str(value))
        return f"'{escaped}'"
    return json.dumps(value)


@contextmanager
def _user_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    text = "\n".join(str(part) for part in (error, error.__cause__) if part)
    unknown = re.search(r"Could not override '([\w.]+)'", text)
    if unknown is None and re.search(r"Key '\w+' (is )?not in", text):
        unknown = re.search(r"full_key: ([\w.]+)", text)
    if unknown:
        keys = ["recipe", *FREE_KEYS, *dict(flat(asdict(Settings())))]
        meant = meant_key(unknown[1], {*keys, *(key.rpartition(".")[0] or key for key in keys)})
        return f"There is no setting {unknown[1]}." + (f" Did you mean {meant}?" if meant else "")
    text = text.partition("Config search path")[0]
    lines = [line for line in text.splitlines() if line.strip() and "_type=" not in line]
    if "Parse" in type(error).__name__:
        lines.append("""Quote a value that holds punctuation: 'key="a, b"'.""")
    return "\n".join(dict.fromkeys(lines))
