"""Trains on rows and a reward defined in this file. Command-line arguments are extra overrides."""

import sys

from PIL import Image

import rlvlm

COLOURS = ["red", "green", "blue", "yellow"]


def brevity(completions: list[str], **columns: list[object]) -> list[float]:
    return [1 / max(len(text.split()), 1) for text in completions]


rows = [
    {"prompt": "What color is this?", "images": [Image.new("RGB", (64, 64), name)], "answer": name}
    for name in COLOURS
]
overrides = ["recipe=quickstart", "trainer.steps=3", "reward.weights=[1,0.2]", *sys.argv[1:]]
folder = rlvlm.train(overrides, train_data=rows, val_data=rows, rewards=["accuracy", brevity])
print(folder / "model")
