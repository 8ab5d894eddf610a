"""What tests run on the fake GPU, through the `apart` fixture."""

import io
import json
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import torch

from rlvlm.models.made_up import random_batch, random_prompt
from rlvlm.trainer.cli import main
from rlvlm.workers.planning.dry_run import fake_rank
from rlvlm.workers.training.group import ENGINES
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
