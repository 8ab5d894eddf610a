"""`report.html`: one page that holds its own data, script and pictures."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from rlvlm.redaction import redact_settings
from rlvlm.settings import Settings, flat
from rlvlm.trainer.storage import failures
from rlvlm.trainer.storage.folder import read_lines, read_settings, replace_text

#: The most bytes of sample groups in a page, shared among its runs.
SAMPLE_BYTES = 14 * 10**6
#: The most points in a chart, shared among its runs. Longer curves are averaged down.
POINTS = 2000
#: The most kinds of failure that are shown for a run.
FAILURE_KINDS = 50
MARK = "<!-- An rlvlm report. -->"


def write_report(runs: Sequence[Path], page: Path) -> None:
    runs = [run.resolve() for run in runs]
    parent = os.path.commonpath([run.parent for run in runs])
    data = [_run(run, str(run.relative_to(parent)), len(runs)) for run in runs]
    for run, settings in zip(data, _differences(runs), strict=True):
        run["settings"] = settings
    files = resources.files(__name__)
    parts = {name: (files / f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    template = jinja2.Template(parts.pop("html"), autoescape=True)
    title = ", ".join(run["name"] for run in data)
    replace_text(page, [template.render(mark=MARK, title=title, data=_json(data), **parts)])


def _run(folder: Path, name: str, runs: int) -> dict[str, Any]:
    settings, budget = read_settings(folder) or {}, SAMPLE_BYTES // runs
    curves = defaultdict(list)
    for line in read_lines(folder / "metrics.jsonl"):
        for metric, value in line.items():
            if isinstance(value, int | float):
                curves[metric].append((line["step"], value))
    steps = curves.pop("step", [(0, 0)])
    kinds = failures.totals(folder)
    validation = _within(folder / "samples/validation", budget // 4)
    return {
        "name": name,
        "model": settings.get("model", {}).get("path"),
        "steps": steps[-1][0],
        "seconds": sum(value for _, value in curves.get("time/step", ())),
        "curves": {metric: _thinned(curve, POINTS // runs) for metric, curve in curves.items()},
        "warnings": list(read_lines(folder / "warnings.jsonl")),
        "failures": kinds[:FAILURE_KINDS],
        "other_failures": sum(kind["count"] for kind in kinds[FAILURE_KINDS:]),
        "validation": validation,
        "train": _within(folder / "samples/train", budget - _size(validation)),
    }


def _differences(runs: Sequence[Path]) -> list[dict[str, str]]:
    """Each run's values of the settings that differ. One that is new to rlvlm had its default."""
    defaults = dict(flat(asdict(Settings())))
    every = [defaults | dict(flat(redact_settings(read_settings(run) or {}))) for run in runs]
    keys = dict.fromkeys(key for settings in every for key in settings)
    del keys["trainer.output_dir"]
    differing = [key for key in keys if any(s.get(key) != every[0].get(key) for s in every)]
    return [
        {key: json.dumps(settings.get(key), ensure_ascii=False, default=str) for key in differing}
        for settings in every
    ]


def _thinned(curve: list[tuple[int, float]], points: int) -> list[tuple[int, float]]:
    size = math.ceil(len(curve) / points)
    runs = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(run[-1][0], float(f"{fmean(value for _, value in run):.5g}")) for run in runs]


def _within(folder: Path, budget: int) -> dict[int, list[Any]]:
    """Groups by step: the first, the last, and as many evenly between them as fit."""
    files = sorted(folder.glob("step_*.jsonl"))
    stride = math.ceil(sum(file.stat().st_size for file in files) / budget) or 1
    while True:
        chosen = {int(f.stem[5:]): list(read_lines(f)) for f in files[::stride] + files[-1:]}
        if _size(chosen) <= budget:
            return chosen
        if stride > len(files):
            return {}
        stride *= 2


def _json(value: Any) -> str:
    """With no `<`, nothing in it can end the script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _size(value: Any) -> int:
    return len(_json(value).encode(errors="backslashreplace"))
