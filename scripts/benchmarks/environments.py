"""What answers the policy in the benchmarks. None ends an episode, so each takes every turn."""

import random
import time

from PIL import Image


class Hints:
    def step(self, text: str) -> tuple[object, float, bool]:
        return "Count again.", 0.0, False


class Sleeps(Hints):
    def step(self, text: str) -> tuple[object, float, bool]:
        time.sleep(1)
        return super().step(text)


class Screens:
    """A desktop with a few windows, which move in each turn."""

    def reset(self) -> Image.Image:
        screen = Image.new("RGB", (1920, 1080), "white")
        for _ in range(12):
            left, top = random.randrange(1500), random.randrange(800)
            screen.paste(tuple(random.randbytes(3)), (left, top, left + 400, top + 250))
        return screen

    def step(self, text: str) -> tuple[object, float, bool]:
        return self.reset(), random.random(), False
