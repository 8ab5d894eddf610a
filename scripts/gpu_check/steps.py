"""Whole steps of `rlvlm train` on a random model, with Ray."""

import json
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers as tf
from tokenizers import pre_tokenizers

from scripts.benchmarks import rewards
from scripts.gpu_check.checks import Finding
from scripts.gpu_check.models import Sizes, config_for

MARKS = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
MARKS |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}"
    "<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STEPS, LIMIT_S, LOG_LINES = 3, 900, 60


def can_run() -> bool:
    return all(map(find_spec, ("ray", "hydra", "tensordict")))


def train(sizes: Sizes, family: str, folder: Path, overrides: Sequence[str]) -> Finding:
    """Right if it ends. The run itself stops if the rollout and the actor disagree after a sync."""
    _write_model(sizes, family, folder / "model")
    settings = {
        "model.path": folder / "model",
        "model.dtype": str(sizes.dtype).removeprefix("torch."),
        "data.train": "drawn:circles@train",
        "check.scan_s": 0,
        "reward.functions": f"[{rewards.__file__}:checksum]",
        "rollout.workers": 1,
        "rollout.max_tokens": 16,
        "actor.workers": 1,
        "actor.lr": 1e-3,
        "trainer.steps": STEPS,
        "trainer.prompts_per_step": 2,
        "trainer.save_every": 2,
        "trainer.output_dir": (run := folder / "run"),
    }
    given = [*(f"{key}={value}" for key, value in settings.items()), *overrides]
    command = [sys.executable, "-u", "-m", "rlvlm", "train", *given]
    with (said := folder / "said").open("wb") as file:
        try:
            done = subprocess.run(command, stdout=file, stderr=file, timeout=LIMIT_S)
            failure = done.returncode and f"it exited with {done.returncode}"
        except subprocess.TimeoutExpired:
            failure = f"it had not ended after {LIMIT_S} s"
    print(f"\n{said.read_text(errors='replace')}")
    if failure:
        for log in sorted(run.glob("logs/*")):
            print(log.name, *log.read_text(errors="replace").splitlines()[-LOG_LINES:], sep="\n  ")
        return failure, False
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    phases = ", ".join(f"{n} {last[f'time/{n}']:.2f} s" for n in ("rollout", "update", "sync"))
    return f"mismatch {last['mismatch/mean_abs']:.1e}; {phases}", last["step"] == STEPS


def _write_model(sizes: Sizes, family: str, folder: Path) -> None:
    """Its tokens are bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tf.Qwen2Tokenizer(vocab={piece: i for i, piece in enumerate(alphabet)}, merges=[])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *MARKS.values()], special_tokens=True)
    config = config_for(sizes, family)
    config.update({f"{n}_token_id": tokenizer.convert_tokens_to_ids(t) for n, t in MARKS.items()})
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    model.save_pretrained(folder)
    pixels = {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 256**2}}
    images, video = tf.Qwen2VLImageProcessor(**pixels), tf.Qwen3VLVideoProcessor(**pixels)
    tf.Qwen3VLProcessor(images, tokenizer, video, TEMPLATE).save_pretrained(folder)
