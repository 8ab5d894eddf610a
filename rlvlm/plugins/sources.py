"""Reads the source of a user's module, and of the user's other modules that it imports."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from itertools import islice, takewhile
from os.path import abspath
from pathlib import Path

#: The content of each file, by its absolute path.
Sources = dict[str, bytes]

# A library that is installed from a checkout looks like a user's code, and may have thousands.
_MAX_FILES = 200
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def file_path(source: str) -> Path | None:
    """The file that the first half of `file.py:name` names. None for `module:name`."""
    return Path(source).expanduser().resolve() if source.endswith(".py") else None


def import_roots(path: Path) -> list[Path]:
    """Where a file's absolute imports start: its folder, and the folder of its outer package."""
    packages = takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents)
    return [path.parent, *(package.parent for package in list(packages)[-1:])]


def is_library(path: str) -> bool:
    installed = "/site-packages" in path or "/dist-packages" in path
    if installed or path.startswith((_STANDARD_LIBRARY, "<frozen")):
        return True
    folders = map(abspath, sys.path)
    return any(path.startswith(folder) and path in _installed_in(folder) for folder in folders)


@cache
def _installed_in(folder: str) -> set[str]:
    """The files that `pip install --target` has put there, perhaps beside the user's own."""
    # A checkout's egg-info has no RECORD.
    packages = (found for found in distributions(path=[folder]) if found.read_text("RECORD"))
    return {str(file.locate()) for package in packages for file in package.files or ()}


def read_sources(source: str) -> Sources:
    """Follows import statements, so that it also finds those inside functions. Runs nothing.

    `source` is `file.py` or `module`. Its own file comes first.
    """
    roots = [Path(entry).absolute() for entry in sys.path if not is_library(str(entry))]
    if path := file_path(source):
        waiting, roots = [path], roots + import_roots(path)
    else:
        homes = _homes(source.partition(".")[0])
        waiting = [file for home in homes for file in reversed(_files(home, source))]
        roots += [home for home in homes if not is_library(str(home))]
    sources: Sources = {}
    for file in waiting:
        if str(file) not in sources and len(sources) < _MAX_FILES:
            # Importing it will say what is wrong with it.
            with (
                suppress(OSError, SyntaxError, ValueError),
                warnings.catch_warnings(action="ignore"),
            ):
                sources[str(file)] = file.read_bytes()
                if path or not is_library(str(file)):
                    found = _imported(file, ast.parse(sources[str(file)], file), roots)
                    waiting += (f for f in found if is_library(str(file)) or not is_library(str(f)))
    return sources


def with_neighbours(sources: Sources) -> Sources:
    """Adds the files beside the first, which it may import by a name that it computes."""
    neighbours: Sources = {}
    for first in islice(sources, 1):
        for file in islice(Path(first).parent.glob("*.py"), 0 if is_library(first) else _MAX_FILES):
            with suppress(OSError):
                neighbours[str(file)] = file.read_bytes()
    return neighbours | sources


def digest(sources: Sources) -> str:
    """Of the contents alone, so that a folder can move."""
    hashes = sorted({hashlib.sha256(content).digest() for content in sources.values()})
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def _homes(package: str) -> list[Path]:
    """The folders from which a top-level module is imported."""
    with suppress(ImportError, ValueError):
        if found := importlib.util.find_spec(package):
            places = found.submodule_search_locations or [str(found.origin)]
            return [Path(place).absolute().parent for place in places]
    return []


def _imported(file: Path, tree: ast.AST, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                name = f"{module}.{alias.name}" if module else alias.name
                if level:
                    for folder in file.parents[level - 1 : level]:
                        yield from _files(folder, name) or [folder / "__init__.py"]
                elif name.partition(".")[0] != "rlvlm":
                    yield from (found for root in roots for found in _files(root, name))


def _files(folder: Path, name: str) -> list[Path]:
    """What importing the dotted name from that folder would run."""
    files = []
    for part in name.split("."):
        files += [folder / part / "__init__.py", folder / f"{part}.py"]
        folder /= part
    return [file for file in files if file.is_file()]
