"""The environment of `recipe=zoom`."""

import io
import random

from PIL import Image

from rlvlm.data.readers.drawn import SETS
from rlvlm.env.labels import BlankLabels, Labels

DRAW, _ = SETS["drawn:labels@val"]
ROW = DRAW(1, random.Random(0))  # Its circle is blue.


def play(*turns, kind=Labels):
    environment = kind()
    environment.reset(Image.open(io.BytesIO(ROW["images"][0])), ROW["answer"])
    return [environment.step(turn) for turn in turns]


def test_only_one_colour_and_then_the_right_digit_earn_a_reward():
    assert play(" Blue.", f" {ROW['answer']}.")[1] == (None, 1, True)
    assert play("Blue", "1 2 3 4 5 6 7 8 9")[1] == (None, 0, True)
    assert play("red or blue") == play(str(ROW["answer"])) == [(None, 0, True)]


def test_each_colour_shows_another_label_and_the_control_shows_none():
    def views(kind):
        return {play(colour, kind=kind)[0][0][0].tobytes() for colour in ("red", "blue", "green")}

    assert len(views(Labels)) == 3 and views(BlankLabels) == {b"\xff" * 256 * 256 * 3}
