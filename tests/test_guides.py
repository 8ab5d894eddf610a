"""The manual's worked examples, run as they are written, on a tiny model."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.rows import image_row, write_jsonl
from tests.runs import command, metrics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
BLOCK = re.compile(r"(?:`(?P<file>[\w./]+)`:\n\n)?```(?P<kind>\w+)\n(?P<text>.*?)```", re.DOTALL)
SMALL = [
    *(f"model.processor.{key}.longest_edge=16" for key in ("size", "max_image_size")),
    *("model.processor.image_seq_len=1", "model.dtype=float32", "rollout=transformers"),
    *("trainer.steps=1", "trainer.prompts_per_step=2", "rollout.n=2", "rollout.max_tokens=8"),
    *("trainer.save_every=0", "check.scan_s=0"),
]


def follow_guide(name, model, few_rows):
    for block in BLOCK.finditer((ROOT / f"docs/guide-{name}.md").read_text()):
        if block["kind"] != "bash":
            Path(block["file"]).parent.mkdir(parents=True, exist_ok=True)
            Path(block["file"]).write_text(block["text"])
            continue
        for line in block["text"].replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line)
            small = SMALL + [f"model.path={model}"] * ("model.path" not in line)
            if program == "python":
                sys.argv[:] = [*words, *small]
                runpy.run_path(words[0], run_name="__main__")
            elif words[0] in ("eval", "report"):
                assert command(*words, *[f"data.val={few_rows}"] * (words[0] == "eval")) == 0, line
            elif "Qwen/" not in line:  # That is for GPUs, and test_project.py composes it.
                assert command(*words, *small) == 0, line


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("images", "val/reward/one_word"),
        ("screen-agent", "env/turns"),
        ("own-agent", "reward/env"),
        ("algorithm", "grad_norm"),
    ],
)
def test_each_guide_works_as_it_is_written(tiny, tmp_path, monkeypatch, name, metric):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    few = write_jsonl(tmp_path / "few.jsonl", [image_row() | {"seed": 1}])
    follow_guide(name, tiny("idefics3"), few)
    assert metric in metrics(tmp_path / "runs/mine")[-1]
    results = "comparison.html" if name == "algorithm" else "runs/mine/eval/results.json"
    assert (tmp_path / results).exists()
