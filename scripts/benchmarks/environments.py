"""What answers the policy in the benchmarks. None ends an episode, so each takes every turn."""

import time


class Hints:
    def step(self, text: str) -> tuple[object, float, bool]:
        return "Count again.", 0.0, False


class Sleeps(Hints):
    def step(self, text: str) -> tuple[object, float, bool]:
        time.sleep(1)
        return super().step(text)
