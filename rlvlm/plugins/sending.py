"""Prepares a function that was given from Python for another process."""

import dis
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rlvlm.compat.cloudpickle import dumps
from rlvlm.errors import UserError
from rlvlm.plugins.sources import is_library, read_sources

_PLAIN = str | bytes | int | float | None


def name_of(entry: Callable | str) -> str:
    if isinstance(entry, str):
        return entry.rpartition(":")[2].rpartition(".")[2]
    if isinstance(entry, partial):
        return name_of(entry.func)
    return getattr(entry, "__name__", type(entry).__name__).strip("<>")


def label_of(entry: Callable | str) -> str:
    """What stands for it in the settings."""
    return entry if isinstance(entry, str) else f"<python>:{name_of(entry)}"


def _module(function: Callable[..., Any]) -> ModuleType | None:
    inner = function.func if isinstance(function, partial) else function
    return sys.modules.get(getattr(inner, "__module__", ""))


def home_of(entry: Callable | str) -> str:
    module = None if isinstance(entry, str) else _module(entry)
    file = getattr(module, "__file__", None)
    if not module or not file or is_library(file) or module.__name__.startswith("rlvlm."):
        return ""
    return file if module.__name__ == "__main__" else module.__name__


def definition_digest(entry: Any) -> str:
    """Changes when a function, class or object is defined otherwise, also where it has no file.

    It covers the user's code and plain values that `entry` uses. Of anything else it has only the
    name, since a repr may hold an address, which differs in each process.
    """
    return hashlib.sha256(ascii(_definition(entry, {})).encode()).hexdigest()


def _definition(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return [_definition(item, seen) for item in value]
    if id(value) in seen:
        return None
    seen[id(value)] = value
    return _definition(_parts(value), seen)


def _parts(value: Any) -> tuple:
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, dict):
        return tuple(value.items())
    if isinstance(value, set | frozenset):
        return tuple(sorted(ascii(item) for item in value if isinstance(item, _PLAIN)))
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if inspect.isfunction(value) and _is_users(value):
        return value.__code__, value.__defaults__, value.__kwdefaults__, *_used_by(value)
    if inspect.isclass(value) and _is_users(value):
        # Python keeps its own data under such names, and adds to it as the class is used.
        members = (item for name, item in vars(value).items() if callable(item) or name[:2] != "__")
        return value.__bases__, *members
    if _is_users(type(value)):
        return type(value), getattr(value, "__dict__", None)
    name = name_of(value) if callable(value) else type(value).__name__
    return name, inspect.getattr_static(value, "__wrapped__", None)


def _used_by(function: Callable[..., Any]) -> Iterator[Any]:
    """A file's globals are left out, since its source is compared and they may hold the time."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    if "__file__" not in function.__globals__:
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
            yield from (function.__globals__.get(load.argval) for load in loads)


def _is_users(definition: Any) -> bool:
    name = str(definition.__module__)
    file = getattr(sys.modules.get(name), "__file__", None)
    if name.partition(".")[0] in ("rlvlm", *sys.builtin_module_names):
        return False
    return not (file and is_library(file))


def pickled_by_value(function: Callable[..., Any], key: str) -> bytes:
    """With the user's modules as they are in memory, so a worker needs none of their files."""
    registered = cloudpickle.list_registry_pickle_by_value()
    names = _modules_behind(home_of(function)) - registered
    modules = [sys.modules[name] for name in names if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _dumps(function, key, name_of(function))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


@cache
def _modules_behind(home: str) -> set[str]:
    """The names of the user's modules that this script or module imports, and its own."""
    if not home:
        return set()
    files = {path for path in read_sources(home) if not is_library(path)}
    names = {name for name, module in [*sys.modules.items()] if _file_of(module) in files}
    return (names | {home}) - {"__main__", "__mp_main__"}


def _file_of(module: Any) -> str | None:
    return inspect.getattr_static(module, "__file__", None)


def pickled(function: Callable[..., Any], key: str, name: str) -> bytes:
    module = _module(function)
    # A module that was loaded from a path can't be imported by name in another process.
    if module and module.__name__ != "__main__":
        package = module.__name__.partition(".")[0]
        if not any(finder.find_spec(package, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
    return _dumps(function, key, name)


def _dumps(function: Callable[..., Any], key: str, name: str) -> bytes:
    try:
        return dumps(function)
    except Exception as error:
        raise UserError(
            f"{key}: {name} can't be sent to another process ({error}). "
            "Put it in a file and give it as file.py:name."
        ) from error
