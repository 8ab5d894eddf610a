"""Reads the tools, calls and results that a row already holds, in any trainer's spelling."""

import re
from itertools import takewhile
from typing import Any

from rlvlm.data.cells import ARGUMENT_NAMES, Struct, is_empty, is_padding, unpacked, unpadded
from rlvlm.data.extras import unread
from rlvlm.data.messages import CALL_NAMES, REASONING, Turn
from rlvlm.errors import BadRow

Call = dict[str, Any]

_THOUGHT = re.compile(r"(?!\s*(?:[{\[]|<tool_call>)).*?</think>\s*", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>\s*(?=<tool_call>|\Z)", re.DOTALL)
#: The keys that tie a result to its call. Where there are two, `id` is only the message's own.
_IDS = ("tool_call_id", "toolCallId", "call_id", "tool_use_id", "id")
_NOT_ARGUMENTS = {"name", "type", "index", "status", *_IDS, *ARGUMENT_NAMES}


def read_tools(cell: Any) -> list[dict[str, Any]]:
    """The schemas in a `tools` column, in the form that chat templates and episodes use."""
    tools = unpacked(cell)
    tools = [unpacked(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not any(isinstance(tool, dict) or "{" in str(tool) for tool in tools):
        return []  # It is only a label.
    if not all(isinstance(tool, dict) for tool in tools):
        raise unread("tools", "its tools aren't a list of JSON schemas")
    return [_wrapped(tool) for tool in unpadded(tools)]


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory and ms-swift store only the function."""
    if "function" in tool or "name" not in tool:
        return tool
    function = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def with_calls(turns: list[Turn], tools: Any) -> list[Turn]:
    """Each turn's `tool_calls` as chat templates take them. `tools` is the row's cell of them."""
    joined: list[Turn] = []
    for turn in turns:
        calls = [_call(given, tools) for given in _take_calls(turn)]
        if len(calls) == 1 and (ids := _ids(turn.others)):  # The call is a message of its own.
            calls[0].setdefault("id", ids[0])
        if calls and turn.role != "assistant":
            raise BadRow(f"its {turn.role} turn has tool calls, which only an assistant's may")
        # ms-swift gives each call a message of its own, after the assistant's text.
        has_words = turn.text or turn.others.keys() & REASONING
        if not calls or has_words or not joined or joined[-1].role != "assistant":
            joined.append(turn)
        elif joined[-1].learnt != turn.learnt:
            raise BadRow("only a part of one of its assistant turns is marked to be learnt")
        if calls:
            joined[-1].others["tool_calls"] = joined[-1].others.get("tool_calls", []) + calls
    return joined


def _take_calls(turn: Turn) -> list[Any]:
    """Removes them from the turn. Reasoning and words before a call become the turn's text."""
    calls: list[Any] = []
    for key in (key for key in CALL_NAMES if key in turn.others):
        stored = turn.others.pop(key)
        if isinstance(stored, str):
            if thought := _THOUGHT.match(stored):
                turn.text = thought[0].lstrip() + turn.text
                stored = stored[thought.end() :]
            words, tag, rest = stored.partition("<tool_call>")
            if isinstance(unpacked(stored), str) and (tagged := _TAGGED.findall(tag + rest)):
                turn.text, stored = turn.text + words.strip(), tagged
        stored = unpacked(stored)
        for item in map(unpacked, stored if isinstance(stored, list) else [stored]):
            calls += item if isinstance(item, list) else [item]
    return calls


def _call(given: Any, tools: Any) -> Call:
    call = unpacked(given)
    function = unpacked(call.get("function") or call) if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (function and isinstance(name, str) and name.strip()):
        raise BadRow(f"the tool call {given!r:.60} has no name")
    if not any(function.get(key) is not None for key in ARGUMENT_NAMES):
        for key, value in function.items():
            if key not in _NOT_ARGUMENTS and not is_padding(value):
                raise BadRow(f"its call of {name} has {key!r:.60}, and no `arguments` to hold it")
    arguments = unpacked(next(filter(None, map(function.get, ARGUMENT_NAMES)), {}))
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of its call of {name} are {arguments!r:.60}, not an object")
    if isinstance(arguments, Struct):
        # Its nulls stand for other calls' arguments, unless the call can't do without them.
        required = _parameters(read_tools(tools), name).get("required", ())
        kept = (key for key, value in arguments.items() if value is not None or key in required)
        arguments = {key: unpadded(arguments[key]) for key in kept}
    made = {"type": "function", "function": {"name": name, "arguments": arguments}}
    ids = _ids(call) + _ids(function)
    return {"id": ids[0]} | made if ids else made


def _ids(holder: dict[str, Any]) -> list[Any]:
    by_key = {str(key).lower(): value for key, value in holder.items()}
    return [value for key in _IDS if not is_empty(value := by_key.get(key.lower()))]


def without_padding(message: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Drops a call's null arguments that its tool lacks, as JSON exported from Arrow has them."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        known = _parameters(tools, name).get("properties")
        known = known if isinstance(known, dict) else arguments
        kept = {key: value for key, value in arguments.items() if value is not None or key in known}
        calls.append(call | {"function": {"name": name, "arguments": kept}})
    return message | {"tool_calls": calls}


def _parameters(tools: list[dict[str, Any]], name: str) -> dict[str, Any]:
    """The schema of that tool's arguments. Empty if it is unknown."""
    for function in (tool.get("function") for tool in tools):
        if isinstance(function, dict) and function.get("name") == name:
            parameters = unpacked(function.get("parameters"))
            return parameters if isinstance(parameters, dict) else {}
    return {}


def with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates print no ids, so a model knows a result's call only by its place."""
    ordered = list(turns)
    for start, turn in enumerate(turns, 1):
        if len(calls := turn.others.get("tool_calls", [])) > 1:
            results = list(takewhile(lambda later: later.role == "tool", turns[start:]))
            ordered[start : start + len(results)] = _in_order(results, calls)
    return ordered


def _in_order(results: list[Turn], calls: list[Call]) -> list[Turn]:
    """Results that name no call fill the places that are left, in their stored order."""
    places = [_place(result, calls) for result in results]
    free = (place for place in range(len(calls) + len(results)) if place not in places)
    filled = [next(free) if place is None else place for place in places]
    if skipped := set(range(max(filled, default=0))) - set(filled):
        name = calls[min(skipped)]["function"]["name"]
        raise BadRow(f"its call of {name} has no result, though a later call of that turn has")
    return [results[i] for i in sorted(range(len(results)), key=filled.__getitem__)]


def _place(result: Turn, calls: list[Call]) -> int | None:
    """Which call it answers, by its id or else by its tool's name. None if neither tells."""
    ids = set(map(str, _ids(result.others)))
    by_id = [i for i, call in enumerate(calls) if "id" in call and str(call["id"]) in ids]
    name = result.others.get("name", result.others.get("tool_name"))
    by_name = [i for i, call in enumerate(calls) if call["function"]["name"] == name]
    return next((found[0] for found in (by_id, by_name) if len(found) == 1), None)
