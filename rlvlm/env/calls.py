"""Finds the tool calls in a turn of the policy."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rlvlm.rewards.turns import turns

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
#: What Qwen3.5 writes inside the tags, in place of JSON.
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_ERROR_CHARACTERS = 120

Schemas = list[dict[str, Any]]


@dataclass
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    #: What the model is told, if the call can't be made.
    error: str | None = None


def read_calls(
    text: str, prefix: str, tools: Schemas, tokenizer: Any, end: str = ""
) -> list[ToolCall]:
    """The template wrote `prefix`, and `end` is the turn's end token. Reasoning makes no calls."""
    found: list[Any] = []
    if getattr(tokenizer, "response_template", None):
        try:
            parsed = tokenizer.parse_response(text + end, prefix=prefix, tools=tools)
            found = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
        except Exception as error:  # The model may write anything.
            if _OPEN not in text:
                return [_malformed(error)]
    if found:
        return [_checked(call, tools) for call in found]
    (turn,) = turns([text], [prefix])
    return _tagged(_after_reasoning(turn), tools)


def _after_reasoning(turn: str) -> str:
    """A call's own arguments may hold these tags, so only those before the first call count."""
    before = turn.partition(_OPEN)[0]
    if before.rfind("<think>") > before.rfind("</think>"):
        return turn[len(before) :].partition("</think>")[2]
    return turn


def _tagged(text: str, tools: Schemas) -> list[ToolCall]:
    calls, decoder = [], json.JSONDecoder(strict=False)
    while _OPEN in text:
        text = text.partition(_OPEN)[2].lstrip()
        body, closed, rest = text.partition(_CLOSE)
        try:
            if function := _FUNCTION.fullmatch(body):
                call = _from_xml(function[1], function[2], tools)
            else:  # JSON ends by itself, so a string in it may hold the closing tag.
                call, end = decoder.raw_decode(text)
                extra, closed, rest = text[end:].partition(_CLOSE)
                closed = "" if extra.strip() else closed
            if not closed:
                raise ValueError(f"{_CLOSE} should follow it")
            calls.append(_checked(call, tools))
        except (ValueError, RecursionError) as error:
            calls.append(_malformed(error))
        text = rest
    return calls


def _from_xml(name: str, body: str, tools: Schemas) -> dict[str, Any]:
    """Every value is bare text here, so the schema says which are JSON."""
    own = [tool["function"] for tool in tools if tool["function"]["name"] == name]
    properties = own[0]["parameters"]["properties"] if own else {}
    arguments = {}
    for piece in body.split("<parameter=")[1:]:
        if not (found := _PARAMETER.fullmatch(piece)):
            raise ValueError("a parameter isn't closed")
        key, arguments[key] = found.groups()
        if properties.get(key, {}).get("type") != "string":
            with suppress(ValueError):
                value = found[2].lower() if found[2] in ("True", "False") else found[2]
                arguments[key] = json.loads(value)
    return {"name": name, "arguments": arguments}


def _checked(call: Any, tools: Schemas) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
        return _malformed("it has no name")
    if name not in (names := [tool["function"]["name"] for tool in tools]):
        known = ", ".join(names)
        return ToolCall(error=f"Error: there is no tool {name!a:.60}. The tools are {known}.")
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):  # As in OpenAI's format.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return ToolCall(name, error="Error: the call's arguments must be an object.")
    return ToolCall(name, arguments)


def _malformed(cause: object) -> ToolCall:
    return ToolCall(error=f"Error: the call is malformed: {str(cause):.{_ERROR_CHARACTERS}}.")
