"""GRPO for vision-language models. What this exports, and `rlvlm.rewards`, is public."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlvlm.errors import Restarted, TrainingError, UserError

if TYPE_CHECKING:
    from rlvlm.trainer.session.session import Session

__all__ = ["Restarted", "Session", "TrainingError", "UserError", "check", "evaluate", "train"]

_Overrides = Sequence[str] | Mapping[str, Any]
_Functions = Sequence[Callable[..., Any] | str] | None
_Factory = Callable[[], Any] | Mapping[str, Callable[[], Any]] | None
_Agent = Callable[..., Any] | str | None


def __getattr__(name: str) -> Any:
    if name != "Session":
        raise AttributeError(f"module 'rlvlm' has no attribute '{name}'")
    from rlvlm.trainer.session.session import Session  # Here, since it imports torch and Ray.

    return Session


def train(
    overrides: _Overrides = (),
    *,
    train_data: Any = None,
    val_data: Any = None,
    rewards: _Functions = None,
    tools: _Functions = None,
    environment_factory: _Factory = None,
    agent: _Agent = None,
    callbacks: _Functions = None,
) -> Path:
    """Trains, and gives the run's folder.

    `overrides` are as on the command line, or a dict of the same keys. The data, a
    `datasets.Dataset` or a list of dicts, replaces `data.train` and `data.val`, and the others
    replace `reward.functions`, `env.tools`, `env.factory`, `env.agent` and `trainer.callbacks`.
    Raises UserError for a mistake.
    """
    # Here, so that importing the core doesn't import the driver.
    from rlvlm.env.loading import FromPython
    from rlvlm.trainer.commands.train import run
    from rlvlm.trainer.inputs.composition import compose
    from rlvlm.trainer.run.run import Given

    env = FromPython(tools, environment_factory, agent)
    return run(compose(overrides), Given(train_data, val_data, rewards, env, callbacks))


def evaluate(
    overrides: _Overrides = (),
    *,
    train_data: Any = None,
    val_data: Any = None,
    rewards: _Functions = None,
    tools: _Functions = None,
    environment_factory: _Factory = None,
    agent: _Agent = None,
    callbacks: _Functions = None,
) -> dict[str, Any]:
    """`rlvlm eval`, with `train`'s arguments and `run=`. Gives what `results.json` holds.

    Like their settings on the command line, `train_data` and `callbacks` play no part.
    """
    from rlvlm.env.loading import FromPython
    from rlvlm.trainer.commands.evaluate import run
    from rlvlm.trainer.inputs.composition import compose

    env = FromPython(tools, environment_factory, agent)
    given = {"data.val": val_data, "reward.functions": rewards} | env.by_key
    settings = compose(overrides, [key for key, value in given.items() if value is not None])
    return run(settings, val_data, rewards, env)


def check(
    overrides: _Overrides = (),
    *,
    train_data: Any = None,
    val_data: Any = None,
    rewards: _Functions = None,
    tools: _Functions = None,
    environment_factory: _Factory = None,
    agent: _Agent = None,
    callbacks: _Functions = None,
) -> dict[str, Any]:
    """`rlvlm check`, with `train`'s arguments. Gives what it measured, or raises as that does."""
    from rlvlm.env.loading import FromPython
    from rlvlm.trainer.commands.check import run
    from rlvlm.trainer.inputs.composition import compose

    env = FromPython(tools, environment_factory, agent)
    return run(compose(overrides), train_data, val_data, rewards, env, callbacks)
