"""GRPO for vision-language models. `train` and `rlvlm.rewards` are public; the rest is internal."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlvlm.errors import TrainingError, UserError

__all__ = ["TrainingError", "UserError", "train"]


def train(
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    train_data: Any = None,
    val_data: Any = None,
    rewards: Sequence[Callable[..., Any] | str] | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
) -> Path:
    """Trains, and gives the run's folder.

    `overrides` are as on the command line, or a dict of the same keys. The data, a
    `datasets.Dataset` or a list of dicts, replaces `data.train` and `data.val`, and the others
    replace `reward.functions`, `env.tools` and `env.factory`. Raises UserError for a mistake.
    """
    # Here, so that importing the core doesn't import the driver.
    from rlvlm.env.loading import FromPython
    from rlvlm.trainer.commands.train import run
    from rlvlm.trainer.composition import compose

    return run(
        compose(overrides), train_data, val_data, rewards, FromPython(tools, environment_factory)
    )
