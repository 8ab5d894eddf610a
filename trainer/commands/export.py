"""`rlvlm export`: turns a checkpoint into a transformers folder, in this process, on the CPU."""

import argparse
import os
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from rlvlm.console import say
from rlvlm.errors import UserError
from rlvlm.models.loading.folder import ModelSource
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ActorSettings, Sampling
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.trainer.inputs.composition import stored_model_settings
from rlvlm.trainer.storage.checkpoint_format import State, read_state, saved, verify
from rlvlm.trainer.storage.folder import whole_or_absent
from rlvlm.trainer.storage.paths import local_path
from rlvlm.workers.runtime.cluster import LOOPBACK_ONLY
from rlvlm.workers.training.client import ENGINES
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.megatron.families import check_supported


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("rlvlm export")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run for its newest")
    parser.add_argument("destination", help="the folder to make")
    parser.add_argument("--model", help="the run's model.path, if that folder has moved")
    given = parser.parse_args(arguments)
    folder = [*saved(given.checkpoint), given.checkpoint][0]
    destination = local_path(given.destination, "DESTINATION")
    if not (folder / "actor").is_dir():
        raise UserError(f"{folder} is neither a checkpoint nor a run that has one.")
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{destination} would be overwritten. Choose a new folder.")
    verify(folder, state := read_state(folder))
    setup = _setup(state, given.model)
    on_the_cpu = mock.patch.dict(os.environ, LOOPBACK_ONLY, CUDA_VISIBLE_DEVICES="")
    with on_the_cpu, whole_or_absent(destination.absolute()) as partial:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        engine = pkgutil.resolve_name(ENGINES[setup.actor.engine])(setup)
        engine.load_checkpoint(folder / "actor", optimizer=False)
        engine.save_model(partial)
    say(f"The model after step {state.step} is in {destination}")


def _setup(state: State, moved_to: str | None) -> TrainingSetup:
    model = stored_model_settings(state.settings["model"])
    model = replace(model, path=moved_to or model.path)
    try:
        if not ModelSource(model).matches(state.model):
            raise UserError(f"The one at {model.path} is another.")
    except UserError as error:
        raise UserError(
            f"The checkpoint needs the model that the run started from. {error}\n"
            "Say where it is with --model."
        ) from None
    actor = ActorSettings(engine=state.settings["actor"]["engine"], share_prefix=False)
    if actor.engine == "megatron":
        check_supported(ModelSpec(model), actor, 1)
    dtype, adapts = getattr(torch, state.dtype), model.lora.rank > 0
    stop = Sampling(stop=state.settings["rollout"].get("stop")).stop_strings
    return TrainingSetup(model, actor, AlgorithmSettings(), dtype, 1.0, 1, trains=adapts, stop=stop)
