"""An episode as chat messages, for the chat template, the rewards and the logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlvlm.chat.calls import ToolCall
from rlvlm.chat.tool_turns import joined

Message = dict[str, Any]


@dataclass
class ToolResult:
    """A tool's result, or what the environment's `step` gave."""

    #: Texts and images. In the driver, each image is a `StoredImage`.
    observation: list[Any]
    #: None for `step`'s.
    tool: str | None = None
    #: Whose message it is, if no tool's.
    role: str = "user"

    def message(self, parts: list[Any]) -> Message:
        role = {"role": self.role} if self.tool is None else {"role": "tool", "name": self.tool}
        return role | {"content": parts}


def as_parts(observation: Sequence[Any], sizes: bool = True) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image"} | ({"size": list(item.size)} if sizes else {})
        for item in observation
    ]


def policy_message(text: str, calls: list[ToolCall]) -> Message:
    made = [{"name": call.name, "arguments": call.arguments} for call in calls if not call.error]
    listed = [{"type": "function", "function": function} for function in made]
    return {"role": "assistant", "content": text} | ({"tool_calls": listed} if listed else {})


def with_opening(messages: list[Message], parts: list[dict[str, Any]]) -> list[Message]:
    """What `reset` gave joins the last turn, or the last before a prefill."""
    if not parts:
        return messages
    has_prefill = messages[-1]["role"] == "assistant"
    last = len(messages) - (2 if has_prefill else 1)
    turn = messages[last] | {"content": joined(messages[last]["content"], parts)}
    return [*messages[:last], turn, *messages[last + 1 :]]


def plain(message: Message) -> Message:
    """Its content is a string, unless it has media."""
    content = message["content"]
    if isinstance(content, list) and all("text" in part for part in content):
        return message | {"content": "".join(part["text"] for part in content)}
    return message
