"""What an environment gives reaches the model as it was meant."""

import base64
import io
import os
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

import rlvlm
from rlvlm.env.observations import as_observation
from rlvlm.errors import UserError
from rlvlm.settings.data import DataSettings
from tests.episodes import call, follow
from tests.rows import image_row, picture, text_row
from tests.runs import rollouts, small_run, text_run
from tests.tiny import template

PICTURE = picture(0, (48, 32))
PIXELS = np.asarray(PICTURE)
PICTURE.save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
BASE_64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE_64}"
ONE_STEP = ["trainer.steps=1", "trainer.prompts_per_step=1", "algorithm.kl_coef=0"]


@dataclass
class Screen:
    pixels: np.ndarray


class Frame(NamedTuple):
    pixels: np.ndarray


class Shot:
    def __init__(self, data):
        self.data, self._format = data, "png"


FORMS = {
    "array": PIXELS,
    "floats to 1": PIXELS / 255,
    "floats to 255": PIXELS.astype(np.float32),
    "int64": PIXELS.astype(np.int64),
    "channels first": torch.tensor(PIXELS).permute(2, 0, 1) / 255,
    "a batch of one": PIXELS[None],
    "RGBA": np.asarray(PICTURE.convert("RGBA")),
    "bytes": PNG,
    "file": io.BytesIO(PNG),
    "data URL": URL,
    "base 64": BASE_64,
    "image_url": {"type": "image_url", "image_url": {"url": URL}},
    "input_image": [{"type": "input_image", "image_url": URL}],
    "array in a part": {"type": "image", "image": PIXELS},
    "source": {"type": "image", "source": {"type": "base64", "data": BASE_64}},
    "MCP": {"type": "image", "data": BASE_64, "mimeType": "image/png"},
    "dict": {"screenshot": PICTURE},
    "nested": {"camera": [{"rgb": PIXELS}]},
    "dataclass": Screen(PIXELS),
    "named tuple": Frame(PIXELS),
    "object": Shot(PNG),
    "deque": deque([PIXELS]),
    "values": {"front": PIXELS}.values(),
    "array of objects": np.fromiter([PIXELS], object),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_an_image_gives_its_pixels(form):
    (image,) = as_observation(FORMS[form], DataSettings())
    assert np.array_equal(image, PIXELS)


def test_text_beside_an_image_is_kept_with_its_keys():
    given = {"goal": "Click it.", "screen": PIXELS, "lives": 3, "seen": [1, 2]}
    before, image, after = as_observation(given, DataSettings())
    assert (before, after) == ("goal: Click it.\nscreen: ", "lives: 3\nseen: [1, 2]")
    assert image.size == (48, 32)


def test_grey_frames_are_images_and_boards_are_text():
    grey = np.asarray(PICTURE.convert("L"))
    for given, count in ((grey, 1), (grey[:16, :16], 1), (np.stack([grey] * 4), 4)):
        images = as_observation(given, DataSettings())
        assert [type(image) for image in images] == [Image.Image] * count
    for given in (np.eye(8, dtype=np.uint8), np.array([0.5, 1]), {"type": "image", "count": 2}, 7):
        assert as_observation(given, DataSettings()) == [str(given)]
    assert "..." not in as_observation(np.eye(40, dtype=int), DataSettings())[0]
    assert as_observation("é\n".encode(), DataSettings()) == ["é\n"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (PNG[:60], "truncated or damaged|isn't a readable image"),
        (PIXELS - 128.0, "must have values from 0 to 255"),
        ({"type": "image", "image": None}, "holds no image"),
        ({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}, "data.allow_urls"),
        ({"type": "video", "video": "a.mp4"}, "only text and images"),
    ],
    ids=["damaged", "negative", "empty", "URL", "video"],
)
def test_an_image_that_cannot_be_read_is_never_shown_as_text(given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        as_observation(given, DataSettings())


@pytest.mark.slow
def test_a_run_sees_those_images_and_no_gymnasium_info(tiny, tmp_path, local, monkeypatch):
    shown = {name: FORMS[name] for name in ("array", "bytes", "image_url", "dict")}

    class Camera:
        def reset(self, seed=None, options=None):
            return " Look.", {"solution": "left"}

        def step(self, text):
            if text == "dict":
                return shown[text], 1.0, False, False, {"solution": "left"}
            return shown.get(text), 1.0, text == "Done."

    follow(monkeypatch, lambda row, sample, turn: "Done." if turn else [*shown][sample])
    run = [*small_run(tiny("qwen3_vl"), tmp_path), *ONE_STEP, "rollout.n=4"]
    given = {"train_data": [text_row()], "environment_factory": Camera}
    lines = rollouts(rlvlm.train([*run, "rollout.max_tokens=20"], **given), 1)
    for line in lines:
        assert line["messages"][0]["content"] == "Name a number. Look."
        assert line["messages"][2]["content"] == [{"type": "image", "size": [48, 32]}]
        assert line["completion_ids"][-30:] == lines[0]["completion_ids"][-30:]


def sandbox_in(folder):
    def log(event):
        with (folder / "events").open("a") as file:
            file.write(f"{os.getpid()} {event}\n")

    class Sandbox:
        def __init__(self):
            log("made")

        def reset(self):
            log("reset")
            self.box = io.StringIO()
            return "Go."

        def get_reward(self):
            return 1

        def close(self):
            log("closed")
            self.box.close()

    return Sandbox


@pytest.mark.slow
def test_an_environment_is_closed_only_after_its_reset(tiny, tmp_path, local):
    run = [*text_run(tiny, tmp_path), *ONE_STEP, "env.concurrency=1"]
    rlvlm.train(run, environment_factory=sandbox_in(tmp_path))
    assert (tmp_path / "events").read_text().split()[1::2] == ["made", "reset", "closed"] * 3


@pytest.mark.slow
def test_what_a_function_makes_need_not_be_able_to_close_at_the_start(tiny, tmp_path):
    kind, run = sandbox_in(tmp_path), [*text_run(tiny, tmp_path), "check.engines=false"]
    assert rlvlm.check(run, environment_factory=lambda: kind())["data"]["data.train"]["rows"] == 3


@pytest.mark.slow
def test_a_factory_from_python_may_supply_the_whole_prompt(tiny, tmp_path, local):
    run = [*text_run(tiny, tmp_path), *ONE_STEP, "data.columns.prompt=''"]
    with pytest.raises(UserError, match="data.columns.prompt=''.*without env.factory"):
        rlvlm.train(run)
    lines = rollouts(rlvlm.train(run, environment_factory=sandbox_in(tmp_path)), 1)
    assert lines[0]["messages"][0] == {"role": "user", "content": "Go."}


def graded(patch, run, scripts, **given):
    follow(patch, lambda row, sample, turn: scripts[sample][turn])
    run = [*run, *ONE_STEP, f"rollout.n={len(scripts)}", "rollout.max_tokens=90"]
    lines = rollouts(rlvlm.train([*run, "data.max_prompt_tokens=2000"], **given), 1)
    return [line["reward_parts"] for line in lines]


@pytest.mark.slow
def test_a_calls_arguments_are_not_an_answer(tiny, tmp_path, local, monkeypatch):
    box = [0, 0, 24, 16]
    look, elsewhere = call("zoom", box=box), call("zoom", box=[0, 0, 900, 900])
    scripts = [[look, "I see nothing."], [look, look], [elsewhere, f"{box}"]]
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "env.tools=[zoom]", "env.max_turns=2"]
    rows = [image_row() | {"answer": box, "last_turn": f"{box}"}]
    parts = graded(monkeypatch, run, scripts, train_data=rows, rewards=["iou"])
    assert parts == [{"iou": 0}, {"iou": 0}, {"iou": 1}]


@pytest.mark.slow
def test_the_last_turn_is_graded_with_its_own_start(tiny, tmp_path, local, monkeypatch):
    class Tutor:
        def step(self, text):
            return "Try again.", None, False

    chat = template().replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
    (tmp_path / "chat.jinja").write_text(chat)
    run = [*text_run(tiny, tmp_path), f"model.chat_template={tmp_path}/chat.jinja"]
    five, seven = (rf"Hm.</think>\boxed{{{number}}}" for number in (5, 7))
    scripts = [[five, seven], [seven, five], ["Hm.</think>", r"It may be \boxed{7}"]]
    given = {"environment_factory": Tutor, "rewards": ["accuracy", "format"]}
    parts = graded(monkeypatch, [*run, "env.max_turns=2"], scripts, **given)
    assert [(own["accuracy"], own["format"]) for own in parts] == [(1, 1), (0, 1), (0, 0)]
