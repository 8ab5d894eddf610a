"""Reads the tool calls that a prompt already holds, in any trainer's spelling."""

from typing import Any

from rlvlm.data.cells import unpacked, unpadded
from rlvlm.data.messages import CALL_NAMES, Turn
from rlvlm.errors import BadRow


def with_calls(turns: list[Turn]) -> list[Turn]:
    """Each turn's `tool_calls` as chat templates take them, with the arguments as a dict."""
    joined: list[Turn] = []
    for turn in turns:
        given = [unpacked(turn.others.pop(key)) for key in CALL_NAMES if key in turn.others]
        calls = [_call(c) for own in given for c in (own if isinstance(own, list) else [own])]
        if calls and turn.role != "assistant":
            raise BadRow(f"its {turn.role} turn has tool calls, which only an assistant's may")
        # ms-swift gives each call a message of its own, after the assistant's text.
        if not (calls and not turn.text and joined and joined[-1].role == "assistant"):
            joined.append(turn)
        if calls:
            joined[-1].others["tool_calls"] = joined[-1].others.get("tool_calls", []) + calls
    return joined


def _call(given: Any) -> dict[str, Any]:
    call = unpacked(given)
    function = unpacked(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise BadRow(f"the tool call {given!r:.60} has no name")
    # Text is whole as it is. A struct has the keys of the other rows' calls too.
    arguments = unpacked(unpadded(function.get("arguments") or function.get("parameters") or {}))
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of its call of {name} are {arguments!r:.60}, not an object")
    own_id = {"id": call["id"]} if call.get("id") else {}
    return own_id | {"type": "function", "function": {"name": name, "arguments": arguments}}
