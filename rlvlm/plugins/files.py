"""Imports users' files by path, from the source that the run started with.

A file is a submodule of this module, and its name spells its path. Any process can therefore
import it by name, as a pool's workers must, and relative imports reach its neighbours. It keeps
its real path, so its tracebacks and the data files beside it are the user's own.
"""

import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from urllib.parse import unquote

from rlvlm.plugins.sources import Sources, import_roots, is_library, read_sources

__path__: list[str] = []
_kept: Sources = {}


def keep(sources: Sources) -> None:
    """Until `forget`, this process imports these files from this source, whatever is on disk."""
    if any(_kept.get(path, content) != content for path, content in sources.items()):
        drop_modules()  # An earlier run in this process had another version.
    _kept.update(sources)
    _install_finder()


def forget() -> None:
    """Leaves this process's imports as they were before the run, as in a notebook."""
    _kept.clear()
    drop_modules()
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)


def kept_sources(modules: Iterable[str]) -> Sources:
    """The kept version of each file that the modules import. Any that is new is kept from now on.

    Call it after they are imported, since one may have added a folder to `sys.path`.
    """
    return {
        path: _kept.setdefault(path, content)
        for module in modules
        for path, content in read_sources(module).items()
    }


def exists(path: Path) -> bool:
    return str(path) in _kept or os.path.isfile(path)  # noqa: PTH113  # It never raises.


def import_file(path: Path) -> ModuleType:
    _install_finder()
    # The folders go last in sys.path, so the file's neighbours import but shadow no library.
    sys.path += [str(root) for root in import_roots(path) if str(root) not in sys.path]
    module = path.parent if path.name == "__init__.py" else path.with_suffix("")
    # The short name is what its neighbours call it. The long one tells it from a package.
    last = path.name if module != path.parent and module.is_dir() else module.name
    parts = [f"{folder}/" for folder in module.parts[1:-1]] + [last]
    escaped = (part.replace("%", "%25").replace(".", "%2E") for part in parts)
    return importlib.import_module(".".join([__name__, *escaped]))


def _install_finder() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)


def drop_modules() -> None:
    """The next import of a user's file runs it again."""
    for name, module in list(sys.modules.items()):
        if isinstance(getattr(getattr(module, "__spec__", None), "loader", None), _Loader):
            del sys.modules[name]


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never from cached bytecode, which may be another version's."""
        source = _kept[self.path] if self.path in _kept else self.get_data(self.path)
        return self.source_to_code(source, self.path)


class _FolderLoader(_Loader):
    """A folder above a user's file. Its `__init__.py`, which may import a whole trainer, runs only
    when a name is asked of it."""

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            if name.startswith("__") or _locate(name, module.__path__):
                raise AttributeError(name)
            del module.__getattr__
            SourceFileLoader.exec_module(self, module)
            return getattr(module, name)

        if exists(Path(self.path)):
            vars(module)["__getattr__"] = find


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, reloaded: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(f"{__name__}."):
            return _file_spec(name, path or ["/"])
        if reloaded or not _kept:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        origin = spec and spec.origin
        # A kept file may have been deleted since.
        folders = sys.path if path is None else path
        file = Path(origin) if origin else _locate(name.rpartition(".")[2], folders)
        if file and str(file.absolute()) in _kept and not is_library(str(file)):
            return _spec(name, file.absolute())
        return spec


def _file_spec(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    last = unquote(name.rpartition(".")[2])
    if last.endswith("/"):
        file = Path(folders[0], last, "__init__.py")
        return spec_from_file_location(
            name,
            file,
            loader=_FolderLoader(name, str(file)),
            submodule_search_locations=[str(file.parent)],
        )
    found = Path(folders[0], last) if last.endswith(".py") else _locate(last, folders)
    return _spec(name, found) if found else None


def _locate(name: str, folders: Sequence[str]) -> Path | None:
    endings = (f"{name}/__init__.py", f"{name}.py")
    files = (Path(folder, ending) for folder in folders for ending in endings)
    return next(filter(exists, files), None)


def _spec(name: str, file: Path) -> ModuleSpec | None:
    inside = [str(file.parent)] if file.name == "__init__.py" else None
    loader = _Loader(name, str(file))
    return spec_from_file_location(name, file, loader=loader, submodule_search_locations=inside)


_FINDER = _Finder()
