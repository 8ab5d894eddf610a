"""Hydra 1.3.8 keeps its state in singletons, and has no public way to set them for a while."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig


def uninitialised() -> AbstractContextManager[Any]:
    """Lets rlvlm compose its settings inside a caller that is itself a Hydra application."""
    return mock.patch.object(GlobalHydra.instance(), "hydra", None)


def within_job(job: Any) -> AbstractContextManager[Any]:
    """Makes `${hydra:...}` resolve as it did in that job, which has ended."""
    return mock.patch.object(HydraConfig, "get", lambda: job)
