"""Reads a request's messages into one form, however a client library has spelt them."""

import json
from itertools import groupby
from typing import Any, NamedTuple

from openai.types.chat import (
    ChatCompletionContentPartImageParam,
    ChatCompletionContentPartTextParam,
    ChatCompletionMessageFunctionToolCallParam,
)
from pydantic import TypeAdapter, ValidationError

from rlvlm.agents.calls import Message, Refusal, is_too_deep
from rlvlm.data.messages import REASONING

_ROLES = ("system", "developer", "user", "assistant", "tool")
#: Keys whose content the model could not be shown. Other keys are libraries' own notes.
_UNSUPPORTED_KEYS = ("audio", "function_call", "images", "refusal")

_TEXT = TypeAdapter(ChatCompletionContentPartTextParam)
_IMAGE = TypeAdapter(ChatCompletionContentPartImageParam)
_CALLS = TypeAdapter(list[ChatCompletionMessageFunctionToolCallParam])
_OBJECTS, _STRING = TypeAdapter(list[dict[str, Any]]), TypeAdapter(str)


class ImageUrl(NamedTuple):
    url: str
    #: Where it is in the request.
    param: str


def require_type(adapter: TypeAdapter[Any], value: Any, param: str = "") -> None:
    try:
        adapter.validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        path = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        # Below a parameter, the path may name the members of a union.
        place = param + "".join(path) if param else str(first["loc"][0])
        raise Refusal(f"Invalid {place}: {first['msg']}.", place, "invalid_type") from None


def read_messages(given: Any) -> list[Message]:
    """Calls lose their ids, which differ in each episode. Results take their calls' order."""
    if not given:
        raise Refusal("messages must be a list of at least one message.", "messages")
    require_type(_OBJECTS, given, "messages")
    messages: list[Message] = []
    calls: list[dict[str, Any]] = []
    for is_result, run in groupby(enumerate(given), lambda pair: pair[1].get("role") == "tool"):
        originals = list(run)
        read = [_message(original, f"messages[{number}]") for number, original in originals]
        if is_result:
            messages += _in_calls_order(read, [original for _, original in originals], calls)
        else:
            messages += read
            # A user's message with a tool's image may come between a call and a later result.
            for _, original in originals:
                if original["role"] == "assistant":
                    calls = original.get("tool_calls") or []
    while [message["role"] for message in messages[:2]] == ["system", "system"]:
        # Many templates have a place for only one.
        messages[0]["content"] += ["\n\n", *messages.pop(1)["content"]]
    return messages


def _message(given: dict[str, Any], param: str) -> Message:
    if (role := given.get("role")) not in _ROLES:
        raise Refusal(f"{param}.role must be one of {', '.join(_ROLES)}.", f"{param}.role")
    for key in _UNSUPPORTED_KEYS + (() if role == "assistant" else ("tool_calls",)):
        if given.get(key):
            place = f"{param}.{key}"
            raise Refusal(f"{place} can't be shown to the model.", place, "unsupported_value")
    if role != "assistant" and given.get("content") is None:
        raise Refusal(f"{param} has no content.", f"{param}.content")
    content = _content(given.get("content"), f"{param}.content")
    message = {"role": "system" if role == "developer" else role, "content": content}
    if role != "assistant":
        return message
    if not all(isinstance(item, str) for item in content):
        raise Refusal(f"{param} is an assistant's, and can hold only text.", f"{param}.content")
    if name := next((key for key in REASONING if given.get(key)), None):
        require_type(_STRING, given[name], f"{param}.{name}")
        message["reasoning_content"] = given[name]
    if calls := given.get("tool_calls"):
        require_type(_CALLS, calls, f"{param}.tool_calls")
        message["tool_calls"] = [
            _call(call["function"], f"{param}.tool_calls[{number}].function.arguments")
            for number, call in enumerate(calls)
        ]
    return message


def _content(content: Any, param: str) -> list[str | ImageUrl]:
    if content is None or isinstance(content, str):
        return [content] if content else []
    require_type(_OBJECTS, content, param)
    items: list[str | ImageUrl] = []
    for number, part in enumerate(content):
        place = f"{param}[{number}]"
        if part.get("type") == "text":
            require_type(_TEXT, part, place)
            if items and isinstance(items[-1], str):
                items[-1] += part["text"]
            elif part["text"]:
                items.append(part["text"])
        elif part.get("type") == "image_url":
            image = part.get("image_url")
            # Servers also take the URL by itself, and `detail` is left to the model's processor.
            url = image.get("url") if isinstance(image, dict) else image
            require_type(_IMAGE, {"type": "image_url", "image_url": {"url": url}}, place)
            items.append(ImageUrl(str(url), place))
        else:
            message = f"{place} has the type {part.get('type')!r:.40}, not text or image_url."
            raise Refusal(message, f"{place}.type", "unsupported_value")
    return items


def _call(function: dict[str, str], param: str) -> dict[str, Any]:
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or is_too_deep(arguments):
        raise Refusal(f"{param} must be a JSON object, as text.", param)
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _in_calls_order(
    results: list[Message], originals: list[dict[str, Any]], calls: list[dict[str, Any]]
) -> list[Message]:
    """Most templates print no ids, so a model knows a result's call only by its place."""
    ids, placed = [call["id"] for call in calls], []
    for result, original in zip(results, originals, strict=True):
        if (call_id := original.get("tool_call_id")) in ids:
            place = ids.index(call_id)
            name = calls[place]["function"]["name"]
        else:  # The agent has trimmed its call away.
            place, name = len(ids), str(original.get("name") or "tool")
        placed.append((place, result | {"name": name}))
    return [result for _, result in sorted(placed, key=lambda pair: pair[0])]
