"""Checks a path that rlvlm is about to write to."""

import os
import re
from pathlib import Path

from rlvlm.errors import UserError

# One slash is enough, since `Path` has often dropped the second of `s3://` already.
_ADDRESS = re.compile(r"[\w+.@:-]+:/")


def local_path(given: str | os.PathLike[str], key: str) -> Path:
    """Expands `~`, and refuses what would become a local folder such as `s3:` or `$SCRATCH`.

    `key` is the setting or argument that holds it, for error messages.
    """
    text = os.fspath(given)
    if _ADDRESS.match(text):
        hint = " To keep a copy there, add trainer.storage." if key == "trainer.output_dir" else ""
        raise UserError(
            f"{key}={text} is an address, but must be on a file system. "
            f"Give a local path, or that of a mounted volume or bucket.{hint}"
        )
    if text.startswith("$"):
        raise UserError(f"{key}={text} starts with a variable that no shell has expanded.")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise UserError(f"{key}={text} starts with the home folder of an unknown user.") from None
