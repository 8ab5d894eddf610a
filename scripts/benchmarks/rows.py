"""Times what a start and a resume spend on rows, each of which names an image file of its own."""

import contextlib
import io
import json
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import pytest

from rlvlm.trainer.inputs import examiners
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.inputs.preflight import Inputs, open_inputs
from rlvlm.trainer.inputs.scanner import Scanner
from rlvlm.trainer.run.drift import drift, record_inputs
from rlvlm.trainer.storage.checkpoint_format import State
from rlvlm.workers.runtime.hardware import usable_cores
from tests import tiny
from tests.rows import picture

ROWS, SCAN_S = 200_000, 5
PARTS = ("open", "scan", "drift")


def time_rows() -> None:
    cores = usable_cores()
    print(f"\nrows: {ROWS:,}, each with its own WebP file; check.scan_s={SCAN_S}; {cores} cores")
    print(f"{'':<44}{''.join(f'{part:>8} s' for part in (*PARTS, 'all'))}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with contextlib.redirect_stderr(io.StringIO()):
            tiny.build("qwen3_vl", folder / "model")
        _write_rows(folder)
        # Each format gets one first scan, to keep this short.
        _start("JSONL, first scan, one process", folder, "jsonl", processes=0)
        _start("JSONL, resume", folder, "jsonl", resumes=True)
        _start("Parquet, first scan, in parallel", folder, "parquet")
        _start("Parquet, resume", folder, "parquet", resumes=True)


def _write_rows(folder: Path) -> None:
    picture(0, (256, 256)).save(image := io.BytesIO(), "WEBP")
    rows = []
    for index in range(ROWS):
        name = f"images/{index // 1000}/{index}.webp"
        if not index % 1000:
            (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(image.getvalue())
        prompt = f"Figure {index} shows some shapes. " + "Count those that are red and round. " * 5
        rows.append({"prompt": prompt, "images": [name], "answer": str(index % 10)})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")


def _start(name: str, folder: Path, kind: str, processes: int = -1, resumes: bool = False) -> None:
    """As `train` does. The user's cache is always empty, as in a fresh container."""
    overrides = [f"model.path={folder}/model", f"data.train={folder}/rows.{kind}"]
    settings, seconds = compose(overrides), Counter[str]()
    run, checkpoint = folder / "run", folder / "run/checkpoints/step_000001"
    shutil.rmtree(folder / "cache", ignore_errors=True)
    if not resumes:
        shutil.rmtree(run, ignore_errors=True)

    def timed(part: str, function: Any) -> Any:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            seconds[part] += time.perf_counter() - began
            return result

        return call

    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.ExitStack() as cleanup,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        patch.setenv("RLVLM_CACHE_DIR", str(folder / "cache"))
        if processes >= 0:
            patch.setattr(examiners, "MOST_PROCESSES", processes)
        patch.setattr(Dataset, "__init__", timed("open", Dataset.__init__))
        patch.setattr(Scanner, "__init__", timed("scan", Scanner.__init__))
        inputs = open_inputs(settings, {"data.train": settings.data.train}, run, cleanup)
        timed("scan", Inputs.scan)(inputs, SCAN_S)
        if resumes:
            state = State(1, 0, rows=ROWS, bad_rows=[], model="", dtype="", settings={}, files={})
            assert not timed("drift", list)(drift(checkpoint, state, inputs))
        else:
            checkpoint.mkdir(parents=True)
            record_inputs(checkpoint, inputs)
        assert inputs.data["data.train"].modalities == {"image": ROWS}
    figures = [*(seconds[part] for part in PARTS), seconds.total()]
    print(f"{name:<44}{''.join(f'{figure:>10.2f}' for figure in figures)}", flush=True)
