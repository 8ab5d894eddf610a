"""Environments whose screenshots all have one size, and so the same ids. They import little."""

import random
import zlib

from tests.rows import picture

TURNS, SIZE = 5, (32, 32)


def screenshot(reply, turn):
    return picture(zlib.crc32(f"{turn} {reply}".encode()), SIZE)


class Screens:
    """The first turn's reward tells which picture `reset` gave."""

    def __init__(self, has_images=True):
        self.has_images, self.turn = has_images, 0

    def reset(self, differs=False):
        self.first = random.randrange(1, 1000) if differs else 0
        return self._shown(picture(self.first, SIZE))

    def step(self, text):
        self.turn += 1
        reward = self.first / 1000 if self.turn == 1 else len(text.encode()) % 3
        return self._shown(screenshot(text, self.turn)), reward, self.turn == TURNS

    def _shown(self, image):
        return ["Screen:", image] if self.has_images else "Screen"


class Stripping(Screens):
    def context(self, messages):
        for message in messages:
            if message["role"] == "assistant":
                message["content"] = message["content"].rpartition("</think>")[2][-2:]
        return messages


class Summarising(Screens):
    def context(self, messages):
        if len(messages) < 5:
            return messages
        summary = {"role": "user", "content": f"You took {len(messages) // 2} turns."}
        return [summary, *messages[-2:]]
