"""Writes a reply, a list of models or an error as OpenAI's API does."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from rlvlm.agents.calls import Refusal, Reply


def new_head(model: str) -> dict[str, Any]:
    """What all responses to one call have in common, those to its retries too."""
    return {"id": f"chatcmpl-{uuid.uuid4().hex[:24]}", "created": int(time.time()), "model": model}


def waiting_event(head: dict[str, Any]) -> bytes:
    """A chunk with nothing in it. A comment wouldn't reset LangChain's limit between chunks."""
    return _event(head, choices=[{"index": 0, "delta": {}, "finish_reason": None}])


class Completion:
    def __init__(self, reply: Reply, head: dict[str, Any]) -> None:
        self._head, name = head, head["id"].removeprefix("chatcmpl-")
        self._content = reply.content or (None if reply.tool_calls else "")
        # Servers differ in what they call it.
        names = ("reasoning_content", "reasoning") if reply.reasoning else ()
        self._reasoning = dict.fromkeys(names, reply.reasoning)
        self._calls = [
            {"id": f"call_{name}{number}", "type": "function", "function": _function(call)}
            for number, call in enumerate(reply.tool_calls)
        ]
        self._finish = "length" if reply.truncated else "tool_calls" if self._calls else "stop"
        self._usage = {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }

    def as_json(self) -> bytes:
        message: dict[str, Any] = {"role": "assistant", "content": self._content, "refusal": None}
        message |= self._reasoning | ({"tool_calls": self._calls} if self._calls else {})
        choice = {"index": 0, "message": message, "finish_reason": self._finish, "logprobs": None}
        fields = {"object": "chat.completion", "choices": [choice], "usage": self._usage}
        return _json(ChatCompletion.model_validate(self._head | fields))

    def as_events(self, with_usage: bool) -> bytes:
        """Server-sent events. The reply is whole by now, so no token can be lost on the way."""
        events = [_event(self._head, choices=[choice]) for choice in self._choices()]
        if with_usage:
            events.append(_event(self._head, choices=[], usage=self._usage))
        return b"".join([*events, b"data: [DONE]\n\n"])

    def _choices(self) -> Iterator[dict[str, Any]]:
        first = {"role": "assistant", "content": None if self._content is None else ""}
        deltas: list[dict[str, Any]] = [first]
        if self._reasoning:
            deltas.append(self._reasoning)
        if self._content:
            deltas.append({"content": self._content})
        deltas += [{"tool_calls": [{"index": n} | call]} for n, call in enumerate(self._calls)]
        for delta in deltas:
            yield {"index": 0, "delta": delta, "finish_reason": None}
        yield {"index": 0, "delta": {}, "finish_reason": self._finish}


def model_json(name: str) -> bytes:
    return _json(Model(id=name, created=0, object="model", owned_by="rlvlm"))


def models_json(name: str) -> bytes:
    return b'{"object":"list","data":[%s]}' % model_json(name)


def error_json(refusal: Refusal) -> bytes:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = ErrorObject(message=refusal.message, type=kind, param=refusal.param, code=refusal.code)
    return b'{"error":%s}' % _json(error)


def _event(head: dict[str, Any], **fields: Any) -> bytes:
    chunk = ChatCompletionChunk.model_validate(head | {"object": "chat.completion.chunk"} | fields)
    return b"data: %s\n\n" % _json(chunk)


def _function(call: dict[str, Any]) -> dict[str, str]:
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    # The policy may have written half of a surrogate pair, which only an escape can carry.
    return {"name": call["name"], "arguments": arguments.encode(errors="backslashreplace").decode()}


def _json(value: Any) -> bytes:
    return value.model_dump_json(exclude_unset=True).encode()
