"""Finds the tool calls in a turn of the policy.

A call is JSON or Qwen3.5's XML between `<tool_call>` tags, or in the form that the tokenizer's
`response_template` describes. Calls inside reasoning are ignored.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rlvlm.chat.arguments import typed_arguments
from rlvlm.chat.reasoning import MARKS

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_JSON_OR_XML = re.compile(rf"{_OPEN}\s*(?:\{{|<function=)")
_FUNCTION = re.compile(rf"<function=([^>\n]+)>(.*?)</function>\s*{_CLOSE}", re.DOTALL)
_PARAMETER = re.compile(r"([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_ERROR_CHARACTERS = 120

Schemas = list[dict[str, Any]]


@dataclass
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    #: What the model is told, if the call can't be made.
    error: str | None = None


@dataclass
class _Span:
    """A stretch of a turn that holds a call, or in some forms a list of them."""

    start: int
    end: int
    calls: list[Any] = field(default_factory=list)
    #: Whether the form writes every argument as bare text.
    as_text: bool = False
    #: Why it can't be parsed.
    fault: Exception | None = None


def read_calls(
    text: str, prefix: str, tools: Schemas, tokenizer: Any, end: str = ""
) -> list[ToolCall]:
    """Parses the calls in `text`. The template wrote `prefix` before it. `end` is its end token."""
    calls = []
    for span in _spans(prefix + text + end, tokenizer):
        if span.fault:
            calls.append(_malformed(span.fault))
        calls += [_checked(call, tools, span.as_text) for call in span.calls]
    return calls


def without_calls(text: str, prefix: str, tools: Schemas, tokenizer: Any, end: str = "") -> str:
    """`text` without what `read_calls` takes for calls, whether whole, malformed or cut off.

    All else stays as written, reasoning included. A model with no tools makes no calls.
    """
    if not tools:
        return text
    return _without(_spans(prefix + text + end, tokenizer), text, prefix)


def take_calls(
    text: str, prefix: str, tools: Schemas, tokenizer: Any, end: str, most: int | None
) -> tuple[str, list[dict[str, Any]]]:
    """For an agent: the rest of the text, and the `name` and `arguments` of at most `most` calls.

    A call that can't be parsed stays in the text. An unknown tool or a wrong argument is passed
    on, since the agent decides what the model is told of it.
    """
    calls: list[dict[str, Any]] = []
    taken = []
    for span in _spans(prefix + text + end, tokenizer):
        found = [_for_agent(call, tools, span.as_text) for call in span.calls]
        if found and all(found) and (most is None or len(calls) + len(found) <= most):
            calls += found
            taken.append(span)
    return _without(taken, text, prefix), calls


def _without(spans: Iterable[_Span], text: str, prefix: str) -> str:
    """`text` without the spans, whose places count from the start of `prefix`."""
    turn, kept, position = prefix + text, [], len(prefix)
    for span in spans:
        kept.append(turn[position : span.start])
        position = max(position, span.end)
    return "".join(kept) + turn[position:]


def _for_agent(call: Any, tools: Schemas, as_text: bool) -> dict[str, Any]:
    """Empty if it has no name or no arguments that JSON can carry."""
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
        return {}
    untyped = _checked(call, [{"function": {"name": name}}], as_text)
    if untyped.error or not name.isprintable():
        return {}
    typed = _checked(call, tools, as_text)
    arguments = (untyped if typed.error else typed).arguments
    try:
        return {"name": name, "arguments": json.loads(json.dumps(arguments, allow_nan=False))}
    except (TypeError, ValueError, RecursionError):
        return {}


def _spans(turn: str, tokenizer: Any) -> Iterator[_Span]:
    """Reads from left to right: a call may contain `<think>`, and reasoning may contain a call."""
    fields = _response_fields(tokenizer)
    native_format = fields.pop("tool_calls", None)
    fields.pop("content", None)
    # Each opening of reasoning, with the pattern that closes it.
    blocks = {marks.opening: re.compile(re.escape(marks.closing)) for marks in MARKS}
    for other in fields.values():
        if other.open_literals and other.close_re:
            blocks |= dict.fromkeys(other.open_literals, other.close_re)
    openings = re.compile("|".join(map(re.escape, [_OPEN, *blocks])))
    position = 0
    while position < len(turn):
        found = openings.search(turn, position)
        native_match = native_format.open_re.search(turn, position) if native_format else None
        if native_match and found:
            # For JSON and XML in tags, our reader keeps values whole, and the tokenizer's may not.
            is_tagged = found.start() < native_match.end() and _JSON_OR_XML.match(
                turn, found.start()
            )
            if is_tagged or found.start() < native_match.start():
                native_match = None
        if native_match:
            span = _native(turn, native_match, native_format)
        elif not found:
            return
        elif found[0] == _OPEN:
            span = _tagged(turn, found.start())
        else:
            closed = blocks[found[0]].search(turn, found.end())
            position = closed.end() if closed else len(turn)
            continue
        yield span
        position = max(span.end, position + 1)


def _response_fields(tokenizer: Any) -> dict[str, Any]:
    """Those of its `response_template` that have an opening."""
    if not (template := getattr(tokenizer, "response_template", None)):
        return {}
    # Here, so that a process with no tokenizer needn't import transformers.
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields = load_response_template(template).fields
    return {name: found for name, found in fields.items() if found.open_re}


def _native(turn: str, opening: Any, native_format: Any) -> _Span:
    """`native_format` is the `tool_calls` field of a `response_template`."""
    from transformers.utils.chat_parsing.content_parsers import process_field

    closed = native_format.close_re.search(turn, opening.end()) if native_format.close_re else None
    body = turn[opening.end() : closed.start() if closed else None]
    span = _Span(opening.start(), closed.end() if closed else len(turn))
    # Its patterns may take in the space around the call, which belongs to the text.
    written = turn[span.start : span.end]
    span.start += len(written) - len(written.lstrip())
    span.end -= len(written) - len(written.rstrip())
    value_parser = native_format.content_args.get("value_parser") or {}
    span.as_text = native_format.content != "json" and value_parser.get("name", "text") == "text"
    captures = {name: text for name, text in opening.groupdict().items() if text is not None}
    try:
        parsed = process_field(body, native_format, captures)
        calls = parsed if isinstance(parsed, list) else [parsed]
        span.calls = [call.get("function", call) for call in calls]
    except Exception as error:  # The model may write anything.
        span.fault = error
    return span


def _tagged(turn: str, start: int) -> _Span:
    position = len(turn) - len(turn[start + len(_OPEN) :].lstrip())
    try:
        if function := _FUNCTION.match(turn, position):
            call = {"name": function[1].strip(), "arguments": _parameters(function[2])}
            return _Span(start, function.end(), [call], as_text=True)
        if turn.startswith("<function=", position):
            raise ValueError(f"it should end in </function>{_CLOSE}")
        # The JSON parser finds the end, so a string in it may hold the closing tag.
        call, length = json.JSONDecoder(strict=False).raw_decode(turn[position:])
        position = len(turn) - len(turn[position + length :].lstrip())
        if not turn.startswith(_CLOSE, position):
            raise ValueError(f"{_CLOSE} should follow it")
        return _Span(start, position + len(_CLOSE), [call])
    except (ValueError, RecursionError) as error:
        closed = turn.find(_CLOSE, position)
        return _Span(start, closed + len(_CLOSE) if closed >= 0 else len(turn), fault=error)


def _parameters(body: str) -> dict[str, str]:
    before, *pieces = body.split("<parameter=")
    if before.strip():
        raise ValueError("each argument needs its <parameter=NAME> tag")
    arguments = {}
    for piece in pieces:
        if not (found := _PARAMETER.fullmatch(piece)):
            raise ValueError("a parameter isn't closed")
        if (name := found[1].strip()) in arguments:
            raise ValueError(f"it gives {name} twice")
        arguments[name] = found[2]
    return arguments


def _checked(call: Any, tools: Schemas, as_text: bool) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
        return _malformed("it has no name")
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if name not in functions:
        known = ", ".join(functions)
        return ToolCall(error=f"Error: there is no tool {name!a:.60}. The tools are {known}.")
    if not call.keys() & {"arguments", "parameters"} and call.keys() - {"name", "id", "type"}:
        # Otherwise the tool would run on its defaults, and the model would never know.
        return ToolCall(name, error='Error: the arguments must be an object under "arguments".')
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):  # As in OpenAI's format.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return ToolCall(name, error="Error: the call's arguments must be an object.")
    try:
        parameters = functions[name].get("parameters", {})
        return ToolCall(name, typed_arguments(arguments, parameters, as_text))
    except ValueError as error:
        return ToolCall(name, error=f"Error: {error}.")


def _malformed(cause: object) -> ToolCall:
    return ToolCall(error=f"Error: the call is malformed: {str(cause):.{_ERROR_CHARACTERS}}.")
