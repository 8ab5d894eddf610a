"""Small synthetic data sets for the CPU recipes, with names such as `drawn:circles@train`."""

import io
import math
import random
from collections.abc import Callable
from typing import Any

import av
from PIL import Image, ImageDraw, ImageFont

from rlvlm.data.media.zoom import SCALE, zoom_on
from rlvlm.errors import UserError

PREFIX = "drawn:"
SIDE, RADIUS = 256, 26
COLOURS = ("red", "blue", "green", "orange", "purple")
#: The sides of a picture with labels and of a label, and each label's centre by its frame's colour.
LARGE, LABEL = 1024, 20
LABELS = {"red": (128, 128), "blue": (896, 128), "green": (128, 896), "orange": (896, 896)}
#: The same in a row, where their boxes differ only in their first digits.
ROW = {"red": (128, 128), "blue": (333, 128), "green": (538, 128), "orange": (742, 128)}
READ = "Read the label that has the circle's color."


def is_synthetic(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


def drawn_rows(name: str, key: str) -> list[dict[str, Any]]:
    if name not in SETS:
        raise UserError(f"{key}: there is no {name}. The drawn sets are {', '.join(SETS)}.")
    draw, rows = SETS[name]
    return [draw(index, random.Random(f"{name} {index}")) for index in range(rows)]


def _circles(index: int, rng: random.Random) -> dict[str, Any]:
    count = index % 5 + 1
    centres: list[tuple[int, int]] = []
    while len(centres) < count:
        x, y = (rng.randint(RADIUS + 4, SIDE - RADIUS - 4) for _ in "xy")
        if all(math.dist((x, y), other) > 2 * RADIUS + 8 for other in centres):
            centres.append((x, y))
    file = io.BytesIO()
    _picture([(centre, rng.choice(COLOURS)) for centre in centres]).save(file, "PNG")
    prompt = "How many circles are there? Answer with a number."
    return {"prompt": prompt, "images": [file.getvalue()], "answer": count}


def _clip(index: int, rng: random.Random) -> dict[str, Any]:
    """A circle changes colour half-way through, so no single frame shows the order."""
    first, last = rng.sample(COLOURS, 2)
    y = rng.randint(RADIUS, SIDE - RADIUS)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=4)
        stream.cctx.width = stream.cctx.height = SIDE
        for frame in range(8):
            picture = _picture([((40 + 25 * frame, y), first if frame < 4 else last)])
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    when, answer = ("start", first) if index % 2 else ("end", last)
    prompt = f"What color is the circle at the {when} of the video? Answer with one word."
    return {"prompt": prompt, "videos": [file.getvalue()], "answer": answer}


def _labels(index: int, rng: random.Random) -> dict[str, Any]:
    picture, digits = _labelled(index, rng, LABELS)
    prompt = "Read the label that has the circle's color. Which color do you want to zoom in on?"
    return {"prompt": prompt, "images": [_png(picture)], "answer": digits[index % 4]}


def _digits(index: int, rng: random.Random) -> dict[str, Any]:
    picture, digits = _labelled(index, rng, ROW)
    return {"prompt": READ, "images": [_png(picture)], "answer": digits[index % 4]}


def _trace(index: int, rng: random.Random) -> dict[str, Any]:
    """A careless use of `zoom`: half of the time it reads the label after the right one."""
    picture, digits = _labelled(index, rng, ROW)
    chosen = (index + index // 4 % 2) % 4
    colour, centre = list(ROW.items())[chosen]
    box = [round(edge * SCALE / LARGE) for edge in label_box(*centre)]
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"box": box}}}
    messages = [
        {"role": "user", "content": f"<image>{READ}"},
        {"role": "assistant", "content": f"{colour.title()} {box[0]}", "tool_calls": [call]},
        {"role": "tool", "name": "zoom", "content": "<image>"},
        {"role": "assistant", "content": rf"\boxed{{{digits[chosen]}}}"},
    ]
    return {"messages": messages, "images": [_png(picture), _png(zoom_on(lambda: [picture])(box))]}


def _seed(index: int, rng: random.Random) -> dict[str, Any]:
    """For an environment whose `reset` draws the problem. Training's own seeds are far higher."""
    return {"prompt": "", "seed": index}


def _labelled(
    index: int, rng: random.Random, labels: dict[str, tuple[int, int]]
) -> tuple[Image.Image, list[int]]:
    """Four labels have digits too small to read at 256 px. The circle's colour picks one."""
    picture, digits = Image.new("RGB", (LARGE, LARGE), "white"), rng.sample(range(1, 10), 4)
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(LABEL * 3 // 4)
    centre = rng.randint(450, 574), rng.randint(450, 574)
    draw.circle(centre, rng.randint(220, 300), fill=list(labels)[index % 4])
    for digit, (colour, (x, y)) in zip(digits, labels.items(), strict=True):
        draw.rectangle((x - LABEL, y - LABEL, x + LABEL, y + LABEL), fill=colour)
        draw.rectangle(label_box(x, y), fill="white")
        draw.text((x, y), str(digit), "black", font, anchor="mm")
    return picture, digits


def _png(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def label_box(x: int, y: int) -> tuple[int, int, int, int]:
    return x - LABEL // 2, y - LABEL // 2, x + LABEL // 2, y + LABEL // 2


def _picture(circles: list[tuple[tuple[int, int], str]]) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    for centre, colour in circles:
        ImageDraw.Draw(picture).circle(centre, RADIUS, fill=colour)
    return picture


SETS: dict[str, tuple[Callable[[int, random.Random], dict[str, Any]], int]] = {
    "drawn:circles@train": (_circles, 500),
    "drawn:circles@val": (_circles, 130),
    "drawn:clips@train": (_clip, 128),
    "drawn:clips@val": (_clip, 32),
    "drawn:labels@train": (_labels, 400),
    "drawn:labels@val": (_labels, 100),
    "drawn:digits@traces": (_trace, 200),
    "drawn:digits@train": (_digits, 100),
    "drawn:digits@val": (_digits, 24),
    "drawn:digits@test": (_digits, 60),
    "drawn:seeds@val": (_seed, 64),
}
