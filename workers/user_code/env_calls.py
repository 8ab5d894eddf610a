"""What the driver calls in a process that runs tools and environments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlvlm.env.interface import ToolLost
from rlvlm.env.loading import Code
from rlvlm.env.runner import EnvRunner
from rlvlm.env.stored_images import store
from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.calling import Stop
from rlvlm.plugins.sources import Sources
from rlvlm.rewards.results import Failure
from rlvlm.settings.data import DataSettings
from rlvlm.workers.user_code.child import before_exit
from rlvlm.workers.user_code.surroundings import explain

_runner: EnvRunner


def load(code: Code, settings: DataSettings) -> Sources:
    """Imports the user's code, and gives its source files."""
    global _runner
    try:
        _runner = EnvRunner(code, settings)
    except BaseException as error:
        raise loading_error(_failure(error)) from None
    return files.kept_sources(code.modules)


def run(method: Callable[..., Any], args: tuple, image_folder: Path) -> Any:
    """Gives the result of one of `EnvRunner`'s methods, or a Failure. Images go to files."""
    if method in (EnvRunner.describe, EnvRunner.reset):
        before_exit(_runner.close)
    if method is EnvRunner.context:
        args += (image_folder,)
    try:
        result = method(_runner, *args)
    except Stop:
        raise
    except BaseException as error:
        return _failure(error)
    if method is EnvRunner.reset:
        return store(result, image_folder)
    if method is EnvRunner.call_tool:
        observation, raised = result
        return store(observation, image_folder), None if raised is None else explain(raised)
    if method is EnvRunner.step:
        observation, *rest = result
        return store(observation, image_folder), *rest
    return result


def loading_error(failure: Failure) -> UserError:
    names_its_setting = failure.cause.startswith(("env.", "The tool "))
    start = "" if names_its_setting else "Loading env.tools and env.factory failed: "
    return UserError(start + failure.cause)


def _failure(error: BaseException) -> Failure:
    return Failure(str(error)) if isinstance(error, UserError | ToolLost) else explain(error)
