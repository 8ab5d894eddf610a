"""Lets ms-swift's plugin files load where ms-swift isn't installed.

They import much of it, but a reward needs only a base class, a registry and a logger. Any other
name can be imported and subclassed, and fails when it is called.
"""

import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from rlvlm.rewards.peers import NotGiven

_REGISTRIES = ("orms", "prms", "rm_plugins", "multi_turns", "envs", "context_managers")


class ORM:
    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    pass


def _refuse(kind: type, *_: Any, **__: Any) -> NoReturn:
    raise NotGiven(f"it needs ms-swift's {kind.__name__}, and ms-swift isn't installed")


class _StandIn:
    def __init__(self) -> None:
        self._names: dict[str, Any] = {name: {} for name in _REGISTRIES}
        self._names |= {"ORM": ORM, "AsyncORM": AsyncORM}
        self._names["get_logger"] = lambda *_, **__: logging.getLogger("swift")

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        inside = name.startswith("swift.") and sys.modules["swift"].__loader__ is self
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name == "swift" or inside else None

    def create_module(self, _: ModuleSpec) -> None:
        """The usual kind."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._names, __getattr__=self._find)

    def _find(self, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return type(name, (), {"__new__": _refuse})


def stand_in_for_swift() -> None:
    sys.meta_path.append(_StandIn())  # Last, so that the real one wins.
