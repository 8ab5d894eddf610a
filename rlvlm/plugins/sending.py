"""Prepares a function that was given from Python for another process."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rlvlm.compat.cloudpickle import dumps
from rlvlm.errors import UserError
from rlvlm.plugins.sources import is_library


def name_of(entry: Callable | str) -> str:
    if isinstance(entry, str):
        return entry.rpartition(":")[2].rpartition(".")[2]
    if isinstance(entry, partial):
        return name_of(entry.func)
    return getattr(entry, "__name__", type(entry).__name__).strip("<>")


def _module(function: Callable[..., Any]) -> ModuleType | None:
    inner = function.func if isinstance(function, partial) else function
    return sys.modules.get(getattr(inner, "__module__", ""))


def home_of(entry: Callable | str) -> str:
    module = None if isinstance(entry, str) else _module(entry)
    file = getattr(module, "__file__", None)
    if not module or not file or is_library(file) or module.__name__.startswith("rlvlm."):
        return ""
    return file if module.__name__ == "__main__" else module.__name__


def definition_digest(entry: Callable | str) -> str:
    """Changes when a function is defined otherwise, also in a notebook, where it has no file.

    It covers the function's own code, its defaults and a partial's values, but not what it calls.
    """
    return hashlib.sha256(ascii(_definition(entry)).encode()).hexdigest()


def _definition(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple):
        return [_definition(item) for item in value]
    if isinstance(value, partial):
        return _definition((value.func, value.args, tuple(sorted(value.keywords.items()))))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _definition(value.co_consts)
    if inspect.isfunction(value) and not str(value.__module__).startswith("rlvlm."):
        return _definition((value.__code__, value.__defaults__))
    # The repr of anything else may hold an address, which differs in each process.
    return name_of(value)


def pickled(function: Callable[..., Any], key: str, name: str) -> bytes:
    module = _module(function)
    # A module that was loaded from a path can't be imported by name in another process.
    if module and module.__name__ != "__main__":
        package = module.__name__.partition(".")[0]
        if not any(finder.find_spec(package, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
    try:
        return dumps(function)
    except Exception as error:
        raise UserError(
            f"{key}: {name} can't be sent to another process ({error}). "
            "Put it in a file and give it as file.py:name."
        ) from error
