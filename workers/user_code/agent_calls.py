"""What a host calls in an agent's process."""

from collections.abc import Iterator

from rlvlm.agents.calls import Outcome
from rlvlm.agents.running import Access, CommandAgent, FunctionAgent, Task
from rlvlm.env.loading import Code
from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.calling import Stop
from rlvlm.plugins.sources import Sources
from rlvlm.settings.data import DataSettings
from rlvlm.workers.user_code.child import before_exit
from rlvlm.workers.user_code.surroundings import explain

_agent: FunctionAgent | CommandAgent


def load(code: Code, settings: DataSettings, access: Access) -> Sources:
    """Imports the user's code, and gives its source files."""
    global _agent
    access.export()
    try:
        if code.agent:
            _agent = FunctionAgent(code.agent, settings, access)
        else:
            _agent = CommandAgent(code.command, settings)
    except UserError:
        raise
    except BaseException as error:
        raise UserError(f"Loading env.agent failed: {explain(error).cause}") from None
    return files.kept_sources(code.modules)


def run(task: Task) -> Outcome:
    before_exit(lambda: None)  # So that a stop unwinds the agent, which can then clean up.
    try:
        return _agent.run(task)
    except Stop:
        raise
    except BaseException as error:
        return Outcome(failure=explain(error).cause, causes="\n".join(_causes(error)))


def _causes(error: BaseException, depth: int = 10) -> Iterator[str]:
    """An error that it was only handling is no cause: the handler has a fault of its own."""
    yield f"{error!s:.1000}"
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for cause in filter(None, (error.__cause__, *members)) if depth else ():
        yield from _causes(cause, depth - 1)
