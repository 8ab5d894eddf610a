"""Decides, before training, whether a reward function wants strings or message lists.

`f(completions, **kwargs)` may be written for either. So it is called on a few made-up completions
as strings and, unless that plainly works, as message lists.
"""

import dis
import inspect
import itertools
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from rlvlm.errors import UserError
from rlvlm.plugins.sources import is_library
from rlvlm.rewards.conventions import MakeMessage, RewardRequest
from rlvlm.rewards.loading import Reward
from rlvlm.rewards.results import Failure, Result
from rlvlm.rewards.scores import Reply

#: Every function is tried on this many rows. The rest are for one that has shown nothing on them.
USUAL_ROWS = 8
#: How a call can end, from the worst to the best. UNPAID means that no score is above 0.
HUNG, FAILED, UNPAID, PAID = range(4)


class Attempt(NamedTuple):
    """What a function did in one call."""

    outcome: int
    #: Whether it looked a key up in a string, as `text[0]["content"]` does, even inside a `try`.
    misread_a_string: bool = False
    read_a_message: bool = False


#: Calls the function in a convention.
Try = Callable[[str, RewardRequest], Awaitable[Attempt]]


async def wants_messages(reward: Reward, requests: Iterable[RewardRequest], attempt: Try) -> bool:
    """Raises UserError if the trial doesn't decide."""
    strings_work = takes_both = misreads = fails_in_both = strings_are_given = False
    for number, request in enumerate(requests):
        if number >= USUAL_ROWS and (strings_work or takes_both or not reward.indexes_a_message):
            break
        if reward.convention == "trl" and not isinstance(request.prompt, str):
            continue  # A chat gets message lists in either convention.
        strings_are_given = True
        strings = await attempt(reward.convention, request)
        if strings.outcome == PAID and not strings.misread_a_string:
            strings_work = True
            continue
        messages = await attempt("trl_chat", request)
        is_better = strings.misread_a_string or messages.outcome > strings.outcome
        if messages.read_a_message and is_better:
            return True
        if HUNG in (strings.outcome, messages.outcome):
            return strings.misread_a_string  # More rows would only hold up the start.
        if strings.misread_a_string and strings.outcome != PAID and messages.outcome == FAILED:
            fails_in_both = True
        else:
            strings_work |= strings.outcome == PAID or strings.outcome > messages.outcome
        takes_both |= messages.read_a_message
        misreads |= strings.misread_a_string
    if strings_work or not strings_are_given:
        return False
    if takes_both:  # If its signature means strings, message lists had to do better.
        return not (reward.declares_strings or reward.convention == "trl")
    if fails_in_both:  # With message lists it got further, and the run will report that error.
        return True
    if misreads or (reward.indexes_a_message and not reward.declares_strings):
        raise UserError(
            f"reward.conventions: can't tell whether {reward.name} wants strings or message lists. "
            "On made-up completions it paid nothing for strings, and read no message. State "
            f"{reward.convention} for strings, or trl_chat for message lists."
        )
    return False


def observe(call: Callable[[MakeMessage], Reply]) -> Attempt:
    """Makes the call, in the function's own process."""
    misreadings = []

    def trace(frame: FrameType, event: str, detail: Any) -> Any:
        if event == "exception" and _is_lookup_in_a_string(detail[1]):
            misreadings.append(detail[1])
        frame.f_trace_lines = False
        return None if is_library(frame.f_code.co_filename) else trace

    with tempfile.TemporaryDirectory() as folder:
        marker, usual_trace = Path(folder, "read"), sys.gettrace()
        sys.settrace(trace)
        try:
            reply = call(partial(_Message, marker))
        finally:
            sys.settrace(usual_trace)
        return Attempt(_outcome(reply), bool(misreadings), marker.exists())


def mentions_content(function: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether its code or its helpers' has `"content"`, and whether as in `c[0]["content"]`."""
    constants = _constants(function, set())
    pairs = itertools.pairwise(constants)
    return "content" in constants, any(pair in ((0, "content"), (-1, "content")) for pair in pairs)


class _Message(dict):
    """Marks a file when it is read, since that may happen in a pool of the function's own."""

    def __init__(self, marker: Path, **content: Any) -> None:
        super().__init__(content)
        self._marker = marker

    def __getitem__(self, key: str) -> Any:
        self._mark()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._mark()
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        if key in ("role", "content", "tool_calls"):
            self._mark()
        return super().__contains__(key)

    def _mark(self) -> None:
        with suppress(OSError):
            self._marker.touch()


def _is_lookup_in_a_string(error: BaseException) -> bool:
    if isinstance(error, AttributeError):
        return isinstance(error.obj, str) and error.name in ("get", "keys", "items", "values")
    return isinstance(error, TypeError) and str(error).startswith("string indices must be integers")


def _outcome(reply: Reply) -> int:
    if isinstance(reply, Failure):
        return FAILED
    is_paid = any(isinstance(result, Result) and (result.score or 0) > 0 for result in reply)
    return PAID if is_paid else UNPAID


def _constants(value: Any, visited: set[int]) -> list[Any]:
    """Those that a function loads, in order, with those of the user's functions that it names."""
    if id(value) in visited:
        return []
    visited.add(id(value))
    if isinstance(value, partial):
        return _constants(value.func, visited)
    if not inspect.isfunction(value):  # A method or an object, which may call its other methods.
        owner = type(getattr(value, "__self__", value))
        methods = [method for _, method in inspect.getmembers(owner, inspect.isfunction)]
        return [constant for method in methods for constant in _constants(method, visited)]
    named = [getattr(value, "__wrapped__", None)]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            named.append(cell.cell_contents)
    constants = []
    codes = [] if is_library(value.__code__.co_filename) else [value.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        constants += [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_CONST"]
        named += [value.__globals__.get(name) for name in code.co_names]
    for helper in filter(inspect.isfunction, named):
        constants += _constants(helper, visited)
    return constants
