"""What answers the policy in the benchmarks. None ends an episode, so each takes every turn."""

import random
import time

from PIL import Image


class Hints:
    def step(self, text: str) -> tuple[object, float, bool]:
        return "Count again.", 0.0, False


class Crops:
    """Each episode gets a picture of its own, which costs as much as the prompt's."""

    def reset(self, image: Image.Image) -> None:
        self.image = image

    def step(self, text: str) -> tuple[object, float, bool]:
        left, top = random.randrange(128), random.randrange(128)
        return self.image.crop((left, top, left + 128, top + 128)), 0.0, False


class Sleeps(Hints):
    def step(self, text: str) -> tuple[object, float, bool]:
        time.sleep(1)
        return super().step(text)
