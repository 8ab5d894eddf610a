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
) -> Path:
    """Trains, and gives the run's folder.

    `overrides` are as on the command line, or a dict of the same keys. The data, a
    `datasets.Dataset` or a list of dicts, replaces `data.train` and `data.val`, and `rewards`
    replaces `reward.functions`. Raises UserError for a mistake in any of them.
    """
    # Here, so that importing the core doesn't import the driver.
    from rlvlm.trainer.commands.train import run
    from rlvlm.trainer.composition import compose

    return run(compose(overrides), train_data, val_data, rewards)
