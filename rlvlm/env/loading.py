"""Names a run's tools, environments or agent in a form that another process can load."""

import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rlvlm.env.catalogue import DEFAULT_ENV
from rlvlm.errors import UserError, require
from rlvlm.plugins import import_source, load_function
from rlvlm.plugins.sending import home_of, label_of, name_of, pickled
from rlvlm.plugins.signatures import parameters_of
from rlvlm.plugins.sources import file_path
from rlvlm.redaction import remember_secrets
from rlvlm.settings.env import EnvSettings

ZOOM = "zoom"
GYM, MCP = "gym:", "mcp:"
Given = Callable[..., Any] | str


@dataclass
class FromPython:
    """What `rlvlm.train` got in place of `env.tools`, `env.factory` and `env.agent`."""

    tools: Sequence[Given] | None = None
    factory: Given | Mapping[str, Given] | None = None
    agent: Given | None = None

    @property
    def by_key(self) -> dict[str, Any]:
        return {"env.tools": self.tools, "env.factory": self.factory, "env.agent": self.agent}

    def name_in(self, settings: EnvSettings) -> None:
        """The settings then say that there are episodes, and a resumed run can compare them."""
        if self.tools is not None:
            if isinstance(self.tools, str) or not isinstance(self.tools, Sequence):
                raise UserError(f"tools is {self.tools!r:.60}, but must be a list.")
            settings.tools = [label_of(tool) for tool in self.tools]
        if isinstance(self.factory, Mapping):
            settings.factory = {
                str(name): label_of(factory) for name, factory in self.factory.items()
            }
        elif self.factory is not None:
            settings.factory = label_of(self.factory)
        if self.agent is not None:
            settings.agent = label_of(self.agent)
        settings.refuse_unfit_for_agent()


@dataclass
class Plugin:
    key: str
    #: Its spec or its pickle.
    source: str | bytes
    #: The file or module whose source it depends on, if it is the user's.
    module: str
    kwargs: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Callable[..., Any]:
        remember_secrets(self.kwargs)
        if isinstance(self.source, bytes):
            function = pickle.loads(self.source)
        else:
            function = load_function(self.source, self.key)
        if not self.kwargs:
            return function
        if parameters := parameters_of(function):
            try:
                inspect.signature(function).bind_partial(**self.kwargs)
            except TypeError as error:
                raise UserError(
                    f"env.kwargs: {name_of(function)} {error}. It takes {', '.join(parameters)}."
                ) from None
        return partial(function, **self.kwargs)


@dataclass
class GymPlugin(Plugin):
    """Its source is `ID`, or `module:ID` or `file.py:ID` where importing that registers the id."""

    actions: list[Any] | dict[Any, Any] | None = None

    def load(self) -> Callable[..., Any]:
        assert isinstance(self.source, str)
        remember_secrets(self.kwargs)
        gym_factory = load_function("rlvlm.screens.gym:gym_factory", self.key)
        if self.module:
            import_source(self.module, self.key)
        return gym_factory(self.source.rpartition(":")[2], self.kwargs, self.actions)


@dataclass
class Code:
    tools: list[Plugin]
    factories: dict[str, Plugin]
    #: The URL or the command of each MCP server.
    servers: list[str] = field(default_factory=list)
    agent: Plugin | None = None
    command: list[str] = field(default_factory=list)

    @property
    def modules(self) -> list[str]:
        plugins = (*self.tools, *self.factories.values(), self.agent)
        return sorted({plugin.module for plugin in plugins if plugin} - {""})

    def with_absolute_paths(self) -> "Code":
        """For a node that may lack the driver's working folder."""
        factories = {name: _with_absolute_path(plugin) for name, plugin in self.factories.items()}
        tools, agent = [*map(_with_absolute_path, self.tools)], self.agent
        agent = agent and _with_absolute_path(agent)
        return replace(self, tools=tools, factories=factories, agent=agent)


def list_code(settings: EnvSettings, given: FromPython) -> Code:
    if settings.has_agent:
        require("env.actions", settings.actions, not settings.actions, "null, with an agent")
        named_agent = given.agent or settings.agent
        agent = _plugin(named_agent, "env.agent") if named_agent else None
        agent = agent and replace(agent, kwargs=settings.kwargs)
        return Code([], {}, agent=agent, command=settings.command)
    tools = settings.tools if given.tools is None else given.tools
    for tool in tools:
        if isinstance(tool, str) and ":" not in tool and tool != ZOOM:
            raise UserError(
                f"env.tools: '{tool}' should be file.py:name, module:name, or {ZOOM}. "
                f"An MCP server is {MCP}URL or {MCP}COMMAND."
            )
    factory = settings.factory if given.factory is None else given.factory
    named = factory if isinstance(factory, Mapping) else {DEFAULT_ENV: factory} if factory else {}
    named = {str(name): entry for name, entry in named.items()}
    kwargs, actions = _for_each(settings.kwargs, named), _for_each(settings.actions, named)
    factories = {
        name: _factory(entry, kwargs.get(name) or {}, actions.get(name))
        for name, entry in named.items()
    }
    if settings.kwargs and not factories:
        raise UserError("env.kwargs is set, but there is no env.factory to take them.")
    if settings.actions and not any(isinstance(one, GymPlugin) for one in factories.values()):
        raise UserError(
            "env.actions is only for env.factory=gym:ID. A class of your own reads the model's "
            "text itself, and takes its options from env.kwargs."
        )
    servers = [tool for tool in tools if isinstance(tool, str) and tool.startswith(MCP)]
    functions = [_plugin(tool, "env.tools") for tool in tools if tool not in servers]
    return Code(functions, factories, [server.removeprefix(MCP).strip() for server in servers])


def _for_each(value: Any, factories: Mapping[str, Given]) -> dict[str, Any]:
    """A setting's value for each factory. It is the same for all, unless it is keyed by name."""
    if isinstance(value, dict) and all(
        name in factories and isinstance(item, dict | list) for name, item in value.items()
    ):
        return value
    return dict.fromkeys(factories, value)


def _factory(entry: Given, kwargs: dict[str, Any], actions: Any) -> Plugin:
    if isinstance(entry, str) and entry.startswith(GYM):
        source = entry.removeprefix(GYM)
        return GymPlugin("env.factory", source, source.rpartition(":")[0], kwargs, actions)
    return replace(_plugin(entry, "env.factory"), kwargs=kwargs)


def _plugin(entry: Given, key: str) -> Plugin:
    if isinstance(entry, str):
        return Plugin(key, entry, entry.rpartition(":")[0])
    if not callable(entry):
        raise UserError(f"{key}: {entry!r:.60} is neither a function, a class nor a name.")
    return Plugin(key, pickled(entry, key, name_of(entry)), home_of(entry))


def _with_absolute_path(plugin: Plugin) -> Plugin:
    if isinstance(plugin.source, bytes) or not (path := file_path(plugin.module)):
        return plugin
    return replace(plugin, source=f"{path}:{plugin.source.rpartition(':')[2]}", module=str(path))
