"""Copies a finished environment for the reward functions, which run in other processes."""

import pickle
from contextlib import suppress
from typing import Any


def snapshot(instance: Any) -> bytes:
    """Attributes that can't be copied, such as a connection, are left out."""
    import cloudpickle  # Here, since the settings import this file, and `gpu-check` may lack it.

    with suppress(Exception):
        return cloudpickle.dumps((instance, {}))
    kept = {}
    for name, value in vars(instance).items():
        with suppress(Exception):
            kept[name] = cloudpickle.dumps(value)
    return cloudpickle.dumps((object.__new__(type(instance)), kept))


def restored(copy: bytes) -> Any:
    instance, attributes = pickle.loads(copy)
    for name, value in attributes.items():
        vars(instance)[name] = pickle.loads(value)
    return instance
