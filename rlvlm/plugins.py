"""Loads a user's function from `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlvlm.errors import UserError


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """`key` is the setting that holds `spec`, for error messages."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"{key}: '{spec}' should be file.py:name or module:name.")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UserError(f"{key}: the file {source} does not exist.")
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{key}: importing {source} failed with {cause}") from error
    function = getattr(module, name, None)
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


def _import_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    # The module is named after its whole path, so that two files called reward.py don't collide.
    name = f"rlvlm_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    # The folder goes last in sys.path, so the file's neighbours import but shadow no library.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
