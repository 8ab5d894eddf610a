"""What the transformers engine has computed of episodes that may go on."""

from typing import Any

#: Beyond this, the oldest caches are dropped, and computed again if they are needed.
KEPT_BYTES = 2**31


class Prefixes:
    """Holds a model's outputs, for their caches. No message says that an episode has ended."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], tuple[Any, int]] = {}

    def keep(self, key: tuple[int, ...], output: Any) -> None:
        size = sum(own.keys.nbytes + own.values.nbytes for own in output.past_key_values.layers)
        self._kept[key] = output, size
        # Two always stay: a prompt, and the episode that has just taken a turn.
        while len(self._kept) > 2 and sum(size for _, size in self._kept.values()) > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]

    def take(self, key: tuple[int, ...]) -> Any:
        """None if it is not kept. It is removed, since going on changes it."""
        return self._kept.pop(key, (None, 0))[0]

    def clear(self) -> None:
        self._kept.clear()
