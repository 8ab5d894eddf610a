"""Hashes of what the settings only name, so that a resume can tell what was edited."""

import os
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from rlvlm.models.loading.folder import ModelSource
from rlvlm.plugins.sending import definition_digest
from rlvlm.plugins.sources import digest, read_sources
from rlvlm.rewards.loading import JUDGE, Functions, Reward
from rlvlm.settings import ModelSettings, Settings

#: The files beside a model's weights that change what it computes or is shown.
_CONFIG_FILES = ("*config.json", "tokenizer.json")


def grader_fingerprints(
    settings: Settings, rewards: Iterable[Reward], functions: Functions
) -> dict[str, str]:
    """What decides a score, beside the settings and the files of users' rewards."""
    found = {}
    if functions is not None:
        digests = [definition_digest(function) for function in functions]
        found["the rewards given from Python"] = sha256(ascii(digests).encode()).hexdigest()
    for name in (reward.name for reward in rewards if reward.source == JUDGE):
        key, options = f"reward.kwargs.{name}", settings.reward.kwargs[name]
        prompt = os.path.expanduser(options.get("prompt", ""))  # noqa: PTH111  # It may be text.
        if os.path.isfile(prompt):  # noqa: PTH113  # It never raises.
            about = f"the judge's prompt, {key}.prompt={options['prompt']}"
            found[about] = sha256(Path(prompt).read_bytes()).hexdigest()
        if path := options.get("path"):
            found[f"the judge's weights, {key}.path={path}"] = _weights(ModelSettings(path))
    return found


def training_fingerprints(settings: Settings, model: ModelSource) -> dict[str, str]:
    """What decides an update, beside the settings, the starting weights, the rows and scores."""
    found, algorithm = {}, settings.algorithm
    for part, spec in (("advantage", algorithm.advantage), ("loss", algorithm.loss)):
        if source := spec.rpartition(":")[0]:
            found[f"the code of algorithm.{part}={spec}"] = digest(read_sources(source))
    for spec in settings.trainer.callbacks:
        if sources := read_sources(spec.rpartition(":")[0]) if ":" in spec else None:
            found[f"the code of the callback {spec}"] = digest(sources)
    if path := settings.teacher.path:
        teacher = settings.teacher.model(settings.model)
        found[f"the teacher's weights, teacher.path={path}"] = _weights(teacher)
        found |= _config_fingerprints("the teacher's", ModelSource(teacher))
    return found | _config_fingerprints("the starting model's", model)


def _weights(settings: ModelSettings) -> str:
    """A Hub model's fingerprint is only its name, so its commit is added."""
    source = ModelSource(settings)
    return f"{source.fingerprint()}@{source.given.revision}"


def _config_fingerprints(owner: str, source: ModelSource) -> dict[str, str]:
    """Nothing for a Hub model, whose commit fixes its files."""
    if not source.base.is_local:
        return {}
    files = (file for pattern in _CONFIG_FILES for file in Path(source.base.path).glob(pattern))
    return {f"{owner} {file.name}": sha256(file.read_bytes()).hexdigest() for file in files}
