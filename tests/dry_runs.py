"""What tests run on the fake GPU, through the `apart` fixture."""

import io
import json
import sys
import tempfile
import uuid
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import torch

from rlvlm.models.forward.made_up import as_another, random_batch, random_prompt
from rlvlm.models.forward.pictures import find_pictures
from rlvlm.trainer.cli import main
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.planning.dry_run import Load, compute, fake_rank
from rlvlm.workers.training.client import ENGINES
from tests.engines import training_setup


def plan(*overrides):
    """The exit status, `plan.json` and the output."""
    with tempfile.TemporaryDirectory() as folder:
        words, said = ["rlvlm", "plan", *overrides, f"trainer.output_dir={folder}"], io.StringIO()
        try:
            with (
                mock.patch.object(sys, "argv", words),
                redirect_stdout(said),
                redirect_stderr(said),
            ):
                main()
        except SystemExit as stop:
            return stop.code, None, said.getvalue()
        return 0, json.loads(Path(folder, "plan.json").read_text()), said.getvalue()


def update(path, overrides, groups, ranks=1, dtype=torch.bfloat16):
    """Each group is a prompt's tokens, its images' tokens and its completions' lengths."""
    setup = training_setup(path, *overrides, dtype=dtype)
    with fake_rank(ENGINES[setup.actor.engine], setup, 0, ranks) as (engine, gpu):
        made = [(random_prompt(engine.spec, *sizes, dtype), lengths) for *sizes, lengths in groups]
        gpu.reset()
        engine.update(random_batch(engine.spec, made), 1e-6)
        calls = {operator.__name__: count for operator, count in gpu.calls.items()}
        return {"flop": gpu.flop, "calls": calls, "peak": gpu.peak, "after": gpu.allocated}


def compiled_layers(path):
    """The classes of the layers that `actor.compile` takes on a GPU, and the engine's notes."""
    setup = training_setup(path, "actor.compile=true", dtype=torch.bfloat16)
    with (
        mock.patch("rlvlm.workers.training.fsdp.compile_blocks") as compiling,
        fake_rank(ENGINES["fsdp"], setup, 0, 1) as (engine, _),
    ):
        return {type(layer).__name__ for layer in compiling.call_args.args[0]}, engine.notes


def video_update(path, split, tokens=64000):
    """Two micro-batches of one group, on one of 8 ranks. The peak, and that less the state."""
    setup = training_setup(path, f"actor.context_parallel={split}", dtype=torch.bfloat16)
    with fake_rank(ENGINES["fsdp"], setup, 0, 8) as (engine, gpu):
        spec = engine.spec
        video = random_prompt(spec, tokens, tokens, setup.dtype)
        video.ids[video.ids == spec.config.image_token_id] = spec.config.video_token_id
        pixels, grid = video.media["pixel_values"], video.media["image_grid_thw"]
        grid[0, 0] = len(grid)
        video.media = {"pixel_values_videos": pixels, "video_grid_thw": grid[:1]}
        ids = torch.from_numpy(video.ids)
        video.pictures = find_pictures(ids, video.media, spec, 1, lambda _: uuid.uuid4().bytes)
        groups = [(as_another(video), [1024] * 8) for _ in range(2)]
        gpu.reset()
        engine.update(random_batch(spec, groups), 1e-6, [[1] * 8, [2] * 8])
        return gpu.peak, gpu.peak - gpu.allocated - engine.gradient_bytes()


def sync_and_offload(path):
    """The dtypes that a sync gathers, and the GPU's and the host's bytes after each offload."""
    setup, gathered, held = training_setup(path, dtype=torch.bfloat16), set(), []
    with fake_rank(ENGINES["fsdp"], setup, 0, 4) as (engine, gpu):
        whole = torch.distributed.tensor.DTensor.full_tensor

        def noting(tensor):
            gathered.add(tensor.dtype)
            return whole(tensor)

        with mock.patch.object(torch.distributed.tensor.DTensor, "full_tensor", noting):
            list(engine.weights())
        for parts in ({"weights"}, (), {"weights"}, ()):
            engine.hold(parts)
            held.append((gpu.allocated, [id(block) for block in engine.offload.blocks["weights"]]))
    return gathered, held


def recipe_waits(path, *overrides):
    """Those of one more micro-batch in an update, on the first rank of a recipe's actor."""
    s = compose([*overrides, f"model.path={path}"])
    setup = training_setup(path, *overrides, dtype=torch.bfloat16)
    ranks = max(s.actor.fewest_workers, min(s.plan.gpus, 2))
    # Long enough for several chunks of logits, and for Qwen4's indexer to drop keys.
    micro, counts = Load(2, 2100, 2, 300), []
    with fake_rank(ENGINES[setup.actor.engine], setup, 0, ranks) as (engine, gpu):
        gpu.waits.watch(engine.layers())
        for turns in (1, 1, 2):  # The first time, Adam makes its state.
            gpu.reset()
            compute(engine, micro, turns, gpu)
            counts.append(gpu.waits.counts.copy())
    return counts[-1] - counts[-2]
