"""What the driver knows of a run's tools and environments, which it never imports."""

from dataclasses import dataclass, field
from typing import Any

from rlvlm.data.columns import folded
from rlvlm.errors import BadRow

#: The name of the only environment, where rows don't choose one.
DEFAULT_ENV = ""


@dataclass
class EnvSpec:
    """What an episode of one environment is offered."""

    #: The JSON schemas of its tools.
    tools: list[dict[str, Any]] = field(default_factory=list)
    #: Whether it has an instance or an MCP session, which lasts through the episode.
    stateful: bool = False
    has_step: bool = False
    #: Whether it has `step` or `get_reward`.
    gives_reward: bool = False
    #: Whether its `context` chooses what each turn sees.
    has_context: bool = False
    #: Whether its `reset` names `seed`.
    takes_seed: bool = False
    #: Whether it is the user's own agent, which brings its own messages and tools.
    is_agent: bool = False

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]


Catalogue = dict[str, EnvSpec]


def env_name(catalogue: Catalogue, columns: dict[str, Any]) -> str:
    if DEFAULT_ENV in catalogue:
        return DEFAULT_ENV
    given = next((v for name, v in columns.items() if folded(name) == "environment"), None)
    text = str(given).strip()
    alike = [name for name in catalogue if name.casefold() == text.casefold()]
    if text not in catalogue and len(alike) != 1:
        known = ", ".join(catalogue)
        raise BadRow(f"its column environment is {given!r:.60}, but env.factory has {known}")
    return text if text in catalogue else alike[0]
