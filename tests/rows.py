"""Rows of every kind, with random pictures."""

import json

import numpy as np
from PIL import Image


def picture(seed, size=(48, 32)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def text_row():
    return {"prompt": "Name a number.", "answer": "7"}


def image_row(seed=0, size=(48, 32)):
    return {"prompt": "What is this?", "images": [picture(seed, size)], "answer": "7"}


def images_row():
    images = [picture(1, (32, 64)), picture(2, (32, 32))]
    return {"prompt": "Is <image> like <image>?", "images": images, "answer": "7"}


def video_row(frames=4):
    clip = [picture(10 + frame, (32, 32)) for frame in range(frames)]
    return {"prompt": "What happens?", "videos": [clip], "answer": "7"}


def mixed_rows(modalities):
    rows = [text_row()]
    if "image" in modalities:
        rows += [image_row(), images_row()]
    if "video" in modalities:
        rows.append(video_row())
    return rows


def write_jsonl(path, rows):
    """Saves the pictures beside the file, and names them by relative paths."""

    def saved(value, name):
        if isinstance(value, list):
            return [saved(item, f"{name}_{index}") for index, item in enumerate(value)]
        if isinstance(value, Image.Image):
            value.save(path.parent / f"{name}.png")
            return f"{name}.png"
        return value

    lines = [{k: saved(v, f"{k}{i}") for k, v in row.items()} for i, row in enumerate(rows)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]
