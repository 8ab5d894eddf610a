"""Finds the data files at an address, and copies each to this machine for as long as it is read."""

import glob
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlvlm.addresses import download, explained, locate
from rlvlm.errors import UserError

#: Of a saved dataset's files, one of these is in its own folder.
_SAVED = ("state.json", "dataset_dict.json")


class LocalCopy(NamedTuple):
    path: Path
    split: str | None
    address: str
    #: Where its relative media paths start.
    folder: str


def local_copies(address: str) -> Iterator[LocalCopy]:
    """For a file, a glob or a saved dataset's `folder@split`. Each copy lasts until the next."""
    try:
        system, path = locate(address)
        root = address.rstrip("/").removesuffix(path)
        root = root if root != address.rstrip("/") else address[: address.index("://") + 3]
        for found, split in _matches(system, path):
            name = root + found.path
            with tempfile.TemporaryDirectory(prefix="rlvlm-") as scratch:
                copy = Path(scratch, found.path.partition("?")[0].rpartition("/")[2])
                for file in [found] if found.is_file else _saved_files(system, found.path, name):
                    download(system, file.path, copy / file.path[len(found.path) :].lstrip("/"))
                folder = name.partition("?")[0].rpartition("/")[0] if found.is_file else name
                yield LocalCopy(copy, split, name, folder)
    except UserError as error:
        raise UserError(f"{address}: {error}") from None
    except OSError as error:
        raise UserError(f"{address}: {explained(error)}") from None


def _matches(system: Any, path: str) -> list[tuple[Any, str | None]]:
    """Each one's `FileInfo`, and its split. What exists is meant literally."""
    from fsspec.utils import glob_translate
    from pyarrow.fs import FileType

    stem, _, split = path.rpartition("@")
    if (found := system.get_file_info(path)).type != FileType.NotFound:
        return [(found, None)]
    if stem and (found := system.get_file_info(stem)).type == FileType.Directory:
        return [(found, split)]
    if not glob.has_magic(path):
        raise UserError("no such file or folder.")
    start = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    is_deep = "**" in path or "/" in path[len(start) + 1 :]
    pattern = re.compile(glob_translate(path))
    files = [file for file in _files(system, start, is_deep) if pattern.match(file.path)]
    if not files:
        raise UserError("no file matches.")
    return [(file, None) for file in files]


def _saved_files(system: Any, folder: str, address: str) -> list[Any]:
    if not any(file.base_name in _SAVED for file in _files(system, folder, recursive=False)):
        fix = f"Name its files with a glob, as in '{address}/*.parquet'"
        raise UserError(f"this folder isn't a saved dataset. {fix}.")
    return [file for file in _files(system, folder, True) if file.extension in ("json", "arrow")]


def _files(system: Any, folder: str, recursive: bool) -> list[Any]:
    from pyarrow.fs import FileSelector

    found = system.get_file_info(FileSelector(folder, allow_not_found=True, recursive=recursive))
    return sorted((file for file in found if file.is_file), key=lambda file: file.path)
