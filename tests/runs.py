"""Small runs of the real driver."""

import itertools
import sys
from unittest import mock

from rlvlm.trainer import staffing
from rlvlm.trainer.cli import main
from rlvlm.workers.runtime.placement import Placement
from tests.rows import mixed_rows, read_jsonl, write_jsonl

REWARD = """
def checksum(completions: list[str], completion_ids, **columns):
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


def small_run(model, folder, modalities="image"):
    """Overrides for two steps on a few mixed rows, with the files that they name."""
    folder.mkdir(exist_ok=True)
    write_jsonl(folder / "rows.jsonl", mixed_rows(modalities))
    (folder / "reward.py").write_text(REWARD)
    return [
        f"model.path={model}",
        f"data.train={folder}/rows.jsonl",
        f"reward.functions=[{folder}/reward.py:checksum]",
        f"trainer.output_dir={folder}/run",
        "trainer.steps=2",
        "trainer.prompts_per_step=3",
        "rollout.n=3",
        "rollout.max_tokens=6",
        "actor.lr=1e-3",
        "model.dtype=float32",
        "rollout=transformers",
    ]


def use_hosts(hosts, patch):
    """Makes runs take their processes from `hosts(role, count)`."""

    def start(placement, *groups):
        return {group: hosts(group, len(placement.plan[group])) for group in groups}

    patch.setattr(Placement, "start", start)
    patch.setattr(staffing, "start_local_workers", lambda count, cleanup: hosts("data", 1))


def before_call(patch, owner, method, number, action):
    """Runs `action` before that call of the method, counting from 1."""
    original, calls = getattr(owner, method), itertools.count(1)

    def wrapped(*args, **kwargs):
        if next(calls) == number:
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, method, wrapped)


def metrics(folder):
    return read_jsonl(folder / "metrics.jsonl")


def rollouts(folder, step):
    return read_jsonl(folder / f"rollouts/step_{step:06d}.jsonl")


def command(*arguments):
    """Runs the command line in this process, and gives its exit status."""
    with mock.patch.object(sys, "argv", ["rlvlm", *map(str, arguments)]):
        try:
            main()
        except SystemExit as stop:
            return stop.code
    return 0


def comparable(lines):
    """Metrics without times and memory."""
    varying = ("time/", "memory/")
    return [{k: v for k, v in line.items() if not k.startswith(varying)} for line in lines]
