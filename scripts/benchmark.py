"""Times a step with and without prefix sharing, one run after the other."""

import json
import sys
import tempfile
from statistics import median

import rlvlm

WORK = [
    "model.path=HuggingFaceTB/SmolVLM-256M-Instruct",
    "model.processor={do_image_splitting:false,size:{longest_edge:512}}",
    "data.train=drawn:circles@val",
    "trainer.prompts_per_step=2",
    "trainer.steps=4",
    "rollout.n=8",
    "rollout.max_tokens=32",
    "rollout.ignore_eos=true",
]
PHASES = ("rollout", "reference", "update", "sync", "step")


def seconds(share: bool) -> dict[str, float]:
    """Medians over the steps after the first, which warms up."""
    with tempfile.TemporaryDirectory() as scratch:
        own = [f"actor.share_prefix={share}", f"trainer.output_dir={scratch}"]
        text = (rlvlm.train([*WORK, *sys.argv[1:], *own]) / "metrics.jsonl").read_text()
    steps = [line for line in map(json.loads, text.splitlines()) if line["step"] > 1]
    return {phase: median(line[f"time/{phase}"] for line in steps) for phase in PHASES}


shared, plain = seconds(True), seconds(False)
print(f"\n{'seconds':<10}{'shared':>10}{'plain':>10}")
for phase in PHASES:
    print(f"{phase:<10}{shared[phase]:>10.1f}{plain[phase]:>10.1f}")
print(f"A step is {plain['step'] / shared['step']:.1f} times faster with sharing.")
