"""Tells a function that wants strings from one that wants message lists, by how it reads them.

It gets strings that note how they are used. If that raises a doubt, it is tried with message
lists, and only a function that reads a message there is given them from then on.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rlvlm.plugins.sources import is_library
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.scores import Failure, Reply

#: How a call's completions are given: as they are, as watched strings, or as watched messages.
Form = Literal["plain", "strings", "messages"]
_MESSAGE_KEYS = ("content", "role", "tool_calls")
_MESSAGE_ATTRIBUTES = ("get", "keys", "items", "values", "pop")
_OURS = str(Path(__file__).parent)


@dataclass
class Signs:
    """What a function did with its completions in one call."""

    #: It asked a string for a message's key, as in `c[0]["content"]`.
    keyed: bool = False
    #: The line where it did what may mean that it wants messages, as `isinstance(c, list)` may.
    hint: str | None = None
    used_as_text: bool = False
    read_a_message: bool = False


#: What came of a call, and the seconds that it took.
Answer = tuple[Reply, Signs, float]

# Of the call that is running in this process.
_signs = Signs()


class _Text(str):
    __slots__ = ()

    def __getitem__(self, key: Any) -> str:
        _signs.keyed |= key in _MESSAGE_KEYS
        return _Text(str.__getitem__(self, key))

    def __iter__(self) -> Iterator[str]:
        """Only the ends are watched, so that a loop over a long text stays fast."""
        letters = list(str.__iter__(self))
        if letters:
            letters[0], letters[-1] = _Text(letters[0]), _Text(letters[-1])
        return iter(letters)

    def __getattribute__(self, name: str) -> Any:
        # isinstance asks for __class__ when the answer would be no.
        if name == "__class__" or name in _MESSAGE_ATTRIBUTES:
            frame = sys._getframe(1)
            file = frame.f_code.co_filename
            if not is_library(file) and not file.startswith(_OURS):
                _signs.hint = _signs.hint or f"{file}:{frame.f_lineno}"
        elif not name.startswith("_") and hasattr(str, name):
            _signs.used_as_text = True
        return str.__getattribute__(self, name)

    def __contains__(self, part: Any) -> bool:
        _signs.used_as_text |= part not in _MESSAGE_KEYS
        return str.__contains__(self, part)

    def __eq__(self, other: object) -> bool:
        _signs.used_as_text |= isinstance(other, str) and other != ""
        return str.__eq__(self, other)

    __hash__ = str.__hash__

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return str, (str(self),)


class _Prompt(str):
    """Only a key is a sign here: TRL's functions often ask what a prompt is."""

    def __getitem__(self, key: Any) -> str:
        _signs.keyed |= key in _MESSAGE_KEYS
        return _Prompt(str.__getitem__(self, key))

    __reduce_ex__ = _Text.__reduce_ex__


class _Message(dict):
    """Marks a file when it is read, since that may happen in a pool of the function's own."""

    def __init__(self, marker: Path, **content: str) -> None:
        super().__init__(content)
        self._marker = marker

    def __getitem__(self, key: str) -> Any:
        with suppress(OSError):
            self._marker.touch()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@contextmanager
def watched(
    form: Form, convention: str, group: RewardRequest
) -> Iterator[tuple[RewardRequest, Callable[..., dict], Signs]]:
    """The group to call with, what makes its messages, and the signs, whole once the block ends."""
    global _signs
    _signs = signs = Signs()
    if form == "messages":
        with tempfile.TemporaryDirectory() as folder:
            marker = Path(folder, "read")
            yield group, partial(_Message, marker), signs
            signs.read_a_message = marker.exists()
        return
    if form == "strings":
        group = replace(group, completions=[_Text(text) for text in group.completions])
        if convention == "trl" and isinstance(group.prompt, str):
            group.prompt = _Prompt(group.prompt)
    yield group, dict, signs


@dataclass
class Watcher:
    """Decides for one function, in the driver."""

    #: The signature says strings, so message lists must do better, not just as well.
    declared: bool
    #: `plain` for a function that turns out to refuse a subclass of str.
    form: Form = "strings"
    _dismissed: set[str] = field(default_factory=set)

    def settle(
        self, reply: Reply, signs: Signs, attempt: Callable[[Form], tuple[Reply, Signs]]
    ) -> tuple[Reply, bool]:
        """After a call with strings: the reply that counts, and whether it wants message lists."""
        hint, symptom = None if self.declared else signs.hint, _symptom(reply, signs)
        doubts = {doubt for doubt in (hint, symptom) if doubt} - self._dismissed
        if not signs.keyed and not doubts:
            return reply, False
        if not signs.keyed and symptom in doubts and self.form == "strings":
            plain, _ = attempt("plain")
            if _merit(plain) > _merit(reply):
                self.form = "plain"
                return plain, False
        trial, seen = attempt("messages")
        if self.declared:
            convincing = _merit(trial) > _merit(reply)
        else:
            convincing = isinstance(reply, Failure) or not isinstance(trial, Failure)
        if seen.read_a_message and (signs.keyed or convincing):
            return trial, True
        if signs.keyed and isinstance(trial, Failure) and not trial.may_be_form:
            return trial, False  # A hang or a crash, which leaves no signs.
        # A call that never began, for want of an argument, says nothing about the next.
        self._dismissed |= doubts - {"TypeError"}
        if signs.keyed and not isinstance(reply, Failure):
            reply = Failure(
                "it reads a string as a message, but doesn't read message lists either. "
                "State its convention in reward.conventions"
            )
        return reply, False


def _symptom(reply: Reply, signs: Signs) -> str | None:
    """What the wrong form would cause without a sign: an error, or no reward from unread texts."""
    if isinstance(reply, Failure):
        return reply.place if reply.may_be_form else None
    scored = any(score is not None for score, _ in reply)
    return "no reward" if scored and _merit(reply) < 2 and not signs.used_as_text else None


def _merit(reply: Reply) -> int:
    """0 for a failure, 1 for scores that are all 0 or less, and 2 for a reward."""
    if isinstance(reply, Failure):
        return 0
    return 1 + any(score is not None and score > 0 for score, _ in reply)
