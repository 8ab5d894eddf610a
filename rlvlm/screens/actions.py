"""What a model can do on a screen, and how that is read from its reply. Nothing in it is run."""

import ast
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlvlm.env import InvalidAction
from rlvlm.screens.replies import named_in

#: Each action's parameters, and how the prompt shows it.
FORMS = {
    "click": (("x", "y"), "click(x, y)"),
    "type": (("text",), 'type("text")'),
    "press": (("key",), 'press("Enter")'),
    "scroll": (("x", "y", "direction"), 'scroll(x, y, "down")'),
    "drag": (("x1", "y1", "x2", "y2"), "drag(x1, y1, x2, y2)"),
    "wait": ((), "wait()"),
}
LONGEST_TEXT = 1000
_STRING = r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'"""
_OTHER_CLICKS = r"(?<!\bright[ -])(?<!\bdouble[ -])"
_CALL = re.compile(
    rf"""\b{_OTHER_CLICKS}({"|".join(FORMS)})\(((?:{_STRING}|[^()"'])*+)\)""", re.IGNORECASE
)
_KEYS = ["Enter", "Tab", "Backspace", "Delete", "Escape", "Space", "Home", "End", "PageUp"]
_KEYS += ["PageDown", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"]
_MODIFIERS = {"ctrl": "Control", "control": "Control", "shift": "Shift", "alt": "Alt"}


class Action(NamedTuple):
    name: str
    arguments: tuple[Any, ...]


def read_action(reply: str, allowed: Sequence[str], limits: tuple[int, int]) -> Action:
    """The one action that a reply chooses. `limits` are the highest x and y."""
    labels: dict[tuple[str, str], str] = {}

    def label(call: re.Match[str]) -> str:
        return labels.setdefault((call[1].lower(), call[2]), f"ǂ{len(labels)}ǂ")

    # Each call becomes a word, so that nothing inside its quotes is taken for a call or a mark.
    named = named_in(_CALL.sub(label, reply), labels.values())
    if len(named) > 1:
        raise InvalidAction("your reply has several actions. Give one.")
    name, written = next((call for call, word in labels.items() if word in named), ("", ""))
    if name not in allowed:
        forms = ", ".join(FORMS[one][1] for one in allowed)
        raise InvalidAction(f"your reply has none of {forms}.")
    parameters, form = FORMS[name]
    try:
        values = _values(written, parameters)
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        raise InvalidAction(f"write it as {form}.") from None
    return Action(name, tuple(_checked(*pair, limits) for pair in values.items()))


def _values(written: str, parameters: tuple[str, ...]) -> dict[str, Any]:
    """Takes `3, 4`, `[3, 4]` and `x=3, y=4`."""
    with warnings.catch_warnings(action="ignore"):  # Of escapes that Python doesn't know.
        call = ast.parse(f"f({written})", mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError
    given = [ast.literal_eval(node) for node in call.args]
    values = [item for value in given for item in (value if isinstance(value, list) else [value])]
    named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    values += [named.pop(name) for name in parameters[len(values) :]]
    if named:
        raise ValueError
    return dict(zip(parameters, values, strict=True))


def _checked(parameter: str, value: Any, limits: tuple[int, int]) -> Any:
    if parameter[0] in "xy":
        most = limits["xy".index(parameter[0])]
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise InvalidAction(f"{parameter} must be a number from 0 to {most}.")
        return value
    if not isinstance(value, str) or len(value) > LONGEST_TEXT:
        raise InvalidAction(f"{parameter} must be in quotes, and {LONGEST_TEXT} letters at most.")
    if parameter == "direction" and value not in ("up", "down"):
        raise InvalidAction('direction must be "up" or "down".')
    return _key(value) if parameter == "key" else value.encode(errors="replace").decode()


def _key(written: str) -> str:
    """`ctrl+a` as playwright spells it."""
    *held, last = written.lower().replace(" ", "").split("+")
    known = {key.lower().removeprefix("arrow"): key for key in _KEYS}
    key = last if re.fullmatch("[a-z0-9]", last) else known.get(last.removeprefix("arrow"))
    if not key or not set(held) <= _MODIFIERS.keys():
        raise InvalidAction(f'key must be like "Control+a", or one of {", ".join(_KEYS)}.')
    return "+".join([*(_MODIFIERS[name] for name in held), key])
