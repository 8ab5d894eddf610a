"""Overlays runs' curves: python scripts/plot_runs.py PICTURE LABEL=RUN_FOLDER..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

METRICS = ("reward/mean", "kl", "grad_norm")

picture, *runs = sys.argv[1:]
figure, panels = plt.subplots(1, len(METRICS), figsize=(11, 3), layout="constrained")
for index, run in enumerate(runs):
    label, _, folder = run.partition("=")
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if line["step"]]
    for panel, metric in zip(panels, METRICS, strict=True):
        values = [line[metric] for line in steps]
        # Dashes keep a curve visible when it lies on the first.
        panel.plot([line["step"] for line in steps], values, "--" if index else "-", label=label)
        panel.set(title=metric, xlabel="step")
        panel.locator_params("x", integer=True)
panels[0].legend()
figure.savefig(picture, dpi=90)
