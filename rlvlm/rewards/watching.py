"""Tells a function that wants strings from one that wants message lists, by how it reads them.

It gets plain strings. If it fails or pays nothing, it is tried with strings that note how they are
used, and then with message lists. Only a function that reads a message there keeps getting them.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rlvlm.plugins.sources import is_library
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.results import Result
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
    #: It did what may mean that it wants messages, as `isinstance(c, list)` may.
    hinted: bool = False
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
            file = sys._getframe(1).f_code.co_filename
            _signs.hinted |= not is_library(file) and not file.startswith(_OURS)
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
        self._mark()
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        if key in _MESSAGE_KEYS:
            self._mark()
        return super().__contains__(key)

    def _mark(self) -> None:
        with suppress(OSError):
            self._marker.touch()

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

    #: Its signature means strings, so message lists must do better, not just as well.
    declared: bool
    _symptoms: Counter[str] = field(default_factory=Counter)

    def settle(
        self, reply: Reply, attempt: Callable[[Form], tuple[Reply, Signs]]
    ) -> tuple[Reply, bool]:
        """After a call with strings: the reply that counts, and whether it wants message lists."""
        if not (symptom := _symptom(reply)):
            return reply, False
        self._symptoms[symptom] += 1
        if self._symptoms[symptom].bit_count() > 1:  # The 1st, 2nd, 4th, 8th... are looked into.
            return reply, False
        _, signs = attempt("strings")
        if signs.used_as_text and not (signs.keyed or signs.hinted):
            return reply, False
        trial, seen = attempt("messages")
        convincing = _merit(trial) >= _merit(reply) + self.declared
        if seen.read_a_message and (signs.keyed or convincing):
            return trial, True
        if signs.keyed and isinstance(trial, Failure) and not trial.may_be_form:
            return trial, False  # A hang or a crash, which leaves no signs.
        if signs.keyed:
            del self._symptoms[symptom]  # No later zero of this function can be trusted either.
        if signs.keyed and not isinstance(reply, Failure):
            reply = Failure(
                "it reads a string as a message, but doesn't read message lists either. "
                "State its convention in reward.conventions"
            )
        return reply, False


def _symptom(reply: Reply) -> str | None:
    """What the wrong form would cause: an error, or no reward."""
    if isinstance(reply, Failure):
        return reply.place if reply.may_be_form else None
    return "no reward" if _merit(reply) < 2 else None


def _merit(reply: Reply) -> int:
    """0 for a failure, 1 for scores that are all 0 or less, and 2 for a reward."""
    if isinstance(reply, Failure):
        return 0
    return 1 + any(isinstance(own, Result) and (own.score or 0) > 0 for own in reply)
