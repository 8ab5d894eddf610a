"""Seeds what the user's code draws from. Forks would otherwise all draw the same numbers."""

import gc
import random
import sys

import numpy as np

from rlvlm.seeds import derive_seed

_KINDS = (random.Random, np.random.Generator, np.random.RandomState)


class Generators:
    def __init__(self) -> None:
        """Finds those that exist once the code has been imported, such as a module's own."""
        self._found = [item for item in gc.get_objects() if issubclass(type(item), _KINDS)]

    def seed(self, seed: int) -> None:
        for index, generator in enumerate(self._found):
            its_seed = derive_seed(seed, index) % 2**32
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(its_seed).state
            else:
                generator.seed(its_seed)
        # These last, so that what they give doesn't depend on how many others there are.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
