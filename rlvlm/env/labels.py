"""The environment of `recipe=zoom`, and an example of one with `step`."""

import re
from typing import Any

from PIL import Image

from rlvlm.data.readers.drawn import LABELS, label_box

QUESTION = "What number is written here? Answer with a number."


class Labels:
    """The first turn names a label's colour, to see it large. The second reads it."""

    def reset(self, image: Image.Image, answer: int) -> None:
        self.image, self.answer, self.looked = image, answer, False

    def step(self, text: str) -> tuple[Any, float, bool]:
        if self.looked:
            return None, float(re.findall(r"\d+", text) == [str(self.answer)]), True
        named = [centre for name, centre in LABELS.items() if name in text.lower()]
        if len(named) != 1:
            return None, 0.0, True
        self.looked = True
        return [self.view(*named[0]), QUESTION], 0.0, False

    def view(self, x: int, y: int) -> Image.Image:
        return self.image.crop(label_box(x, y)).resize((256, 256), Image.Resampling.BICUBIC)


class BlankLabels(Labels):
    """The control: a run with it shows how much can be learnt without the closer look."""

    def view(self, x: int, y: int) -> Image.Image:
        return Image.new("RGB", (256, 256), "white")
