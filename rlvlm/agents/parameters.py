"""Reads a Chat Completions request. No parameter is ignored that would change its reply."""

from typing import Any

import orjson
from openai.types.chat import ChatCompletionFunctionToolParam
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from pydantic import TypeAdapter

from rlvlm.agents.calls import DEEPEST_JSON, ChatCall, Refusal, is_too_deep
from rlvlm.agents.messages import read_messages, require_type

MOST_STOP_STRINGS, LONGEST_STOP_STRING = 16, 256

#: The run decides these, since the update must know the distribution that was sampled.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}
_SAMPLING |= {"frequency_penalty", "presence_penalty", "repetition_penalty", "verbosity"}
#: These have no bearing on a reply.
_BOOKKEEPING = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
_BOOKKEEPING |= {"prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_HONOURED = {"messages", "tools", "parallel_tool_calls", "stop", "stream", "stream_options"}
_HONOURED |= {"max_tokens", "max_completion_tokens", "reasoning_effort", "chat_template_kwargs"}
#: These are taken only with a value that asks for nothing special.
_PLAIN_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "tool_choice": ["auto", "none"],
    "response_format": [{"type": "text"}],
    "logprobs": [False],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "skip_special_tokens": [False],
}

_PARAMETERS = TypeAdapter(CompletionCreateParamsBase)
_TOOLS = TypeAdapter(list[ChatCompletionFunctionToolParam])
_FLAG, _OBJECT = TypeAdapter(bool), TypeAdapter(dict[str, Any])
_OBJECTS = TypeAdapter(list[dict[str, Any]])


def read_body(body: bytes) -> dict[str, Any]:
    """The parameters that are set. Raises Refusal if one is malformed or can't be honoured."""
    try:
        given = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Refusal(f"The body isn't valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.", code="invalid_json")
    if is_too_deep(given):
        raise Refusal(f"The body is nested over {DEEPEST_JSON} deep.", code="invalid_json")
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name in _PLAIN_VALUES and value not in _PLAIN_VALUES[name]:
            plain = " or ".join(orjson.dumps(value).decode() for value in _PLAIN_VALUES[name])
            message = f"{name} can only be {plain}, since a training run samples one free reply."
            raise Refusal(message, name, "unsupported_value")
        if name not in _PLAIN_VALUES and name not in _SAMPLING | _BOOKKEEPING | _HONOURED:
            message = f"The parameter {name!r:.60} is not supported in a training run."
            raise Refusal(message, name[:60], "unsupported_parameter")
    # OpenAI's type for messages lacks images in tool results, so those are checked part by part.
    require_type(_PARAMETERS, {"model": ""} | given | {"messages": [], "tools": []})
    require_type(_FLAG, given.get("stream", False), "stream")
    return given


def read_call(given: dict[str, Any]) -> ChatCall:
    """`given` is from `read_body`. The call's images are still `ImageUrl`s."""
    options = given.get("chat_template_kwargs", {})
    require_type(_OBJECT, options, "chat_template_kwargs")
    options = {name: value for name, value in options.items() if name != "tools"}
    if "reasoning_effort" in given:
        options["reasoning_effort"] = given["reasoning_effort"]
    if tools := _tools(given.get("tools", [])):
        options["tools"] = tools
    most_tool_calls = None
    if not tools or given.get("tool_choice") == "none":
        most_tool_calls = 0
    elif given.get("parallel_tool_calls") is False:
        most_tool_calls = 1
    return ChatCall(
        read_messages(given.get("messages")),
        options,
        _max_tokens(given),
        _stop(given.get("stop", [])),
        most_tool_calls,
        {name: value for name, value in given.items() if name in _SAMPLING},
    )


def _tools(tools: Any) -> list[dict[str, Any]]:
    require_type(_OBJECTS, tools, "tools")
    for tool in tools:
        if isinstance(given := tool.get("function"), dict):
            # A chat template would print these, though they aren't meant for the model.
            tool["function"] = {k: v for k, v in given.items() if v is not None and k != "strict"}
    require_type(_TOOLS, tools, "tools")
    return tools


def _max_tokens(given: dict[str, Any]) -> int | None:
    for name in ("max_completion_tokens", "max_tokens"):
        if name in given:
            if given[name] < 1:
                raise Refusal(f"{name} is {given[name]}, but must be 1 or more.", name)
            return given[name]
    return None


def _stop(stop: str | list[str]) -> tuple[str, ...]:
    strings = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
    if len(strings) > MOST_STOP_STRINGS or any(len(s) > LONGEST_STOP_STRING for s in strings):
        limits = f"{MOST_STOP_STRINGS} strings of up to {LONGEST_STOP_STRING} characters"
        raise Refusal(f"stop can have at most {limits}.", "stop")
    return strings
