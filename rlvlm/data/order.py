"""The order in which a run takes its rows."""

import random
from collections.abc import Iterator
from itertools import count

from rlvlm.seeds import derive_seed


def row_order(rows: int, epochs: int | None, seed: int | None) -> Iterator[tuple[int, int]]:
    """Yields (epoch, row) pairs: for ever if `epochs` is None, unshuffled if `seed` is None."""
    for epoch in count() if epochs is None else range(epochs):
        order = list(range(rows))
        if seed is not None:
            random.Random(derive_seed(seed, "order", epoch)).shuffle(order)
        yield from ((epoch, row) for row in order)
