"""Loads a user's function from `file.py:name` or `module:name`."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.sources import file_path


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """`key` is the setting that holds `spec`, for error messages. The name may be dotted."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"{key}: '{spec}' should be file.py:name or module:name.")
    module = import_source(source, key)
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    # ms-swift's plugins register their classes under the names that its users know.
    if function is None and isinstance(registry := vars(module).get("orms"), dict):
        function = registry.get(name)
    if not callable(function):
        defined = [
            found
            for found, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise UserError(
            f"{key}: {source} has no function '{name}'. It defines: {', '.join(defined) or 'none'}."
        )
    return function


def import_source(source: str, key: str) -> ModuleType:
    """`source` is `file.py` or `module`."""
    path = file_path(source)
    if path and not files.exists(path):
        raise UserError(f"{key}: the file {source} does not exist.")
    try:
        return files.import_file(path) if path else importlib.import_module(source)
    except UserError:  # It already says what to change, such as which extra to install.
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{key}: importing {source} failed with {cause}") from error
