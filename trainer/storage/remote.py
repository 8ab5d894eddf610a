"""The folder that `trainer.storage` names. Its files are known by their relative paths."""

import io
import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rlvlm.addresses import download, locate

#: An upload holds this much of a file in memory, and sends its parts side by side.
BLOCK_BYTES = 100 * 2**20


class RemoteFolder:
    def __init__(self, address: str) -> None:
        self._system, self._root = locate(address)
        #: Such a store has no folders, and shows a file only once all of it has come.
        self._is_object_store = self._system.type_name in ("s3", "gcs")
        #: Ends the transfers that are under way.
        self.cancelled = threading.Event()

    def sizes(self) -> dict[str, int]:
        """Of every file."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(self._root, allow_not_found=True, recursive=True)
        files = (file for file in self._system.get_file_info(selector) if file.is_file)
        return {file.path[len(self._root) :].lstrip("/"): file.size for file in files}

    def read(self, name: str) -> bytes | None:
        try:
            with self._system.open_input_stream(self._path(name), compression=None) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def download(self, name: str, to: Path) -> None:
        download(self._system, self._path(name), to, self.cancelled)

    def write(self, name: str, content: bytes) -> None:
        self._put(name, io.BytesIO(content))

    def upload(self, source: Path, name: str) -> None:
        with source.open("rb") as file:
            self._put(name, file)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.delete_file(self._path(name))

    def delete_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.delete_dir(self._path(name))

    def _put(self, name: str, source: BinaryIO) -> None:
        """A reader finds the old file or the new."""
        if self.cancelled.is_set():
            raise CancelledError
        path = target = self._path(name)
        if not self._is_object_store:
            folder, _, last = path.rpartition("/")
            self._system.create_dir(folder)
            target = f"{folder}/.{last}.partial"
        with self._system.open_output_stream(target, compression=None) as stream:
            while block := source.read(BLOCK_BYTES):
                stream.write(block)
                stream.flush()  # Or all of a large file would queue up in memory.
                if self.cancelled.is_set() and len(block) == BLOCK_BYTES:
                    raise CancelledError
        if target != path:
            self._system.move(target, path)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
