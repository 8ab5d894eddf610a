"""Names a run's tools and environments in a form that another process can load."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlvlm.env.catalogue import DEFAULT_ENV
from rlvlm.errors import UserError
from rlvlm.plugins import load_function
from rlvlm.plugins.sending import home_of, name_of, pickled
from rlvlm.plugins.sources import file_path
from rlvlm.settings.env import EnvSettings

ZOOM = "zoom"
Given = Callable[..., Any] | str


@dataclass
class FromPython:
    """What `rlvlm.train` got in place of `env.tools` and `env.factory`."""

    tools: Sequence[Given] | None = None
    factory: Given | Mapping[str, Given] | None = None

    def name_in(self, settings: EnvSettings) -> None:
        """The settings then say that there are episodes, and a resumed run can compare them."""
        if self.tools is not None:
            if isinstance(self.tools, str) or not isinstance(self.tools, Sequence):
                raise UserError(f"tools is {self.tools!r:.60}, but must be a list.")
            settings.tools = [_label(tool) for tool in self.tools]
        if isinstance(self.factory, Mapping):
            settings.factory = {
                str(name): _label(factory) for name, factory in self.factory.items()
            }
        elif self.factory is not None:
            settings.factory = _label(self.factory)


@dataclass
class Plugin:
    key: str
    #: Its spec or its pickle.
    source: str | bytes
    #: The file or module whose source it depends on, if it is the user's.
    module: str

    def load(self) -> Callable[..., Any]:
        if isinstance(self.source, bytes):
            return pickle.loads(self.source)
        return load_function(self.source, self.key)


@dataclass
class Code:
    tools: list[Plugin]
    factories: dict[str, Plugin]

    @property
    def modules(self) -> list[str]:
        return sorted({plugin.module for plugin in (*self.tools, *self.factories.values())} - {""})

    def with_absolute_paths(self) -> "Code":
        """For a node that may lack the driver's working folder."""
        factories = {name: _with_absolute_path(plugin) for name, plugin in self.factories.items()}
        return Code([*map(_with_absolute_path, self.tools)], factories)


def list_code(settings: EnvSettings, given: FromPython) -> Code:
    tools = settings.tools if given.tools is None else given.tools
    for tool in tools:
        if isinstance(tool, str) and ":" not in tool and tool != ZOOM:
            raise UserError(f"env.tools: '{tool}' should be file.py:name, module:name, or {ZOOM}.")
    factory = settings.factory if given.factory is None else given.factory
    named = factory if isinstance(factory, Mapping) else {DEFAULT_ENV: factory} if factory else {}
    factories = {str(name): _plugin(entry, "env.factory") for name, entry in named.items()}
    return Code([_plugin(tool, "env.tools") for tool in tools], factories)


def _plugin(entry: Given, key: str) -> Plugin:
    if isinstance(entry, str):
        return Plugin(key, entry, entry.rpartition(":")[0])
    if not callable(entry):
        raise UserError(f"{key}: {entry!r:.60} is neither a function, a class nor a name.")
    return Plugin(key, pickled(entry, key, name_of(entry)), home_of(entry))


def _with_absolute_path(plugin: Plugin) -> Plugin:
    if isinstance(plugin.source, bytes) or not (path := file_path(plugin.module)):
        return plugin
    return Plugin(plugin.key, f"{path}:{plugin.source.rpartition(':')[2]}", str(path))


def _label(entry: Given) -> str:
    return entry if isinstance(entry, str) else f"<python>:{name_of(entry)}"
