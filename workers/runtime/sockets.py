"""Keeps the paths of Unix sockets within their limit of 107 bytes, however long TMPDIR is.

A long folder gets a short symbolic link, so its files still lie on the disk that the user chose.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

#: vLLM adds 37 bytes to a temporary folder, torch 34 and multiprocessing 32.
LONGEST_TMPDIR = 60
#: Ray adds up to 43 bytes for its session, which is then a worker's temporary folder.
LONGEST_RAY_ROOT = 23
#: Where a link may go.
_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")


def short_path(folder: str | Path, longest: int) -> Path:
    """`folder` itself if its path has at most `longest` bytes, and otherwise a link to it.

    The link is left in place, so that paths in logs stay valid, and later runs use it again.
    """
    folder = Path(folder).absolute()
    if len(bytes(folder)) <= longest:
        return folder
    name = "rlvlm-" + hashlib.sha256(b"%d:%b" % (os.getuid(), bytes(folder))).hexdigest()[:8]
    for parent in _PARENTS:
        link = Path(parent, name)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(folder)
            # Another user's link could be pointed elsewhere at any time.
            if link.lstat().st_uid == os.getuid() and link.readlink() == folder:
                return link
    return folder


def shorten_temporary_folders() -> None:
    """For this process, and for those that it starts."""
    folder = tempfile.gettempdir()
    if len(os.fsencode(folder)) > LONGEST_TMPDIR:
        os.environ["TMPDIR"] = tempfile.tempdir = str(short_path(folder, LONGEST_TMPDIR))
    if stated := os.environ.get("VLLM_RPC_BASE_PATH"):
        os.environ["VLLM_RPC_BASE_PATH"] = str(short_path(stated, LONGEST_TMPDIR))
