"""The errors that reach a user as a message rather than a traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from rlvlm.redaction import redact

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Message(Exception):
    """Its text may quote a setting, a row or another error, so secrets are taken out of it."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(part) if isinstance(part, str) else part for part in args))


class UserError(_Message):
    """A mistake in settings, data or rewards. The message names the key, file or row."""


class BadRow(UserError):
    """One row can't be used. The message gives the cause; the caller adds the row's number."""


class TrainingError(_Message):
    """The run can't go on without being wrong. The message says why, and what to try."""


class Restarted(TrainingError):
    """A session lost a worker, and has gone back to its last checkpoint. It can be used again."""


class Stopped(UserError):
    """`session.stop()` was called, and the loop went on. It ends the session's block quietly."""


def require(key: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not allowed: it must be {expected}.")


@contextmanager
def naming(path: object) -> Iterator[None]:
    """A write to a full disk fails without its file's name, so this adds one."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            error.filename = error.filename or str(path)
        raise
