"""The errors that reach a user as a message rather than a traceback."""


class UserError(Exception):
    """A mistake in settings, data or rewards. The message names the key, file or row."""


class BadRow(UserError):
    """One row can't be used. The message gives the cause; the caller adds the row's number."""


class TrainingError(Exception):
    """The run can't go on without being wrong. The message says why, and what to try."""


def require(key: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not allowed: it must be {expected}.")
