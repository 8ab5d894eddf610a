"""Reads a prompt in any chat convention, and writes it as turns of typed parts.

Every schema is first converted to text with `<image>` and `<video>` tags, so that the same problem
gives the same prompt in any schema, and a template can place the media.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rlvlm.data.cells import is_empty, is_padding, unpacked, without_nulls
from rlvlm.data.templates import Template
from rlvlm.errors import BadRow

KINDS = ("image", "video")
_TAG = re.compile("<(image|video)>")
_ROLES = ("system", "user", "assistant", "tool")
_ALIASES = {"developer": "system", "human": "user", "gpt": "assistant"}
_ALIASES |= dict.fromkeys(("function", "tool_response", "observation", "ipython"), "tool")
#: What trainers call tool calls, as a key of a message or as its role.
CALL_NAMES = ("tool_calls", "tool_call", "function_call")


@dataclass
class Turn:
    role: str
    #: The content, with a tag for each image or video.
    text: str = ""
    #: The typed part behind each tag. A part may hold the media itself, or a video's options.
    slots: list[dict[str, Any]] = field(default_factory=list)
    #: The content as written in the data, with the media removed.
    original: Any = ""
    #: What it gives as a row's answer: its text, or the number, list or dict that it holds.
    answer: Any = None
    #: The message's other keys, such as `name`, which go to the chat template as they are.
    others: dict[str, Any] = field(default_factory=dict)

    def add_text(self, text: str) -> None:
        self.text += text
        self.slots += [{"type": kind} for kind in _TAG.findall(text)]


def as_messages(prompt: Any) -> list[Any] | None:
    """The prompt's messages, or None if it is text."""
    parsed = unpacked(prompt)
    messages = [parsed] if isinstance(parsed, dict) else parsed
    if not isinstance(messages, list | tuple) or not messages:
        return None
    if isinstance(prompt, str):  # JSON text needs a role to be messages, not a plain question.
        first = messages[0]
        if not isinstance(first, dict) or not {"role", "from"} & first.keys():
            return None
    return list(messages)


def read_turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise BadRow(f"the message {message!r:.60} isn't an object with a role and content")
    message = {str(key).lower(): value for key, value in without_nulls(message).items()}
    role = message.pop("role", message.pop("from", None))
    role = role.strip() if isinstance(role, str) else role
    is_data = _is_data(message.get("value"))
    calls = any(name in message for name in CALL_NAMES)
    content = message.pop("content", message.pop("value", "" if calls else None))
    if str(role).lower() in CALL_NAMES:
        role, content, message["tool_calls"] = "assistant", "", content
    if str(role).lower() not in (*_ROLES, *_ALIASES):
        raise BadRow(f"a message's role is {role!r}, but must be system, user, assistant or tool")
    others = {key: value for key, value in message.items() if not is_padding(value)}
    turn = Turn(_ALIASES.get(role.lower(), role.lower()), others=others)
    if turn.role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, str | int | float) or (turn.role == "assistant" and is_data):
        turn.answer = content
        turn.original = str(content) if isinstance(content, list | dict) else content
        turn.add_text(str(content))
    elif isinstance(content, list | tuple):
        turn.original = [_read_part(part, turn) for part in content]
        turn.answer = turn.text
    else:
        raise BadRow(f"the {turn.role} turn's content is {content!r:.60}, not text or parts")
    return turn


def _is_data(value: Any) -> bool:
    """Whether it is an answer such as VLM-R1's box, `[x1, y1, x2, y2]`, and not parts of a turn."""
    items = value if isinstance(value, list) else [value]
    kinds = (*KINDS, "text", "image_url", "video_url")
    typed = (isinstance(item, dict) and item.get("type") in kinds for item in items)
    return isinstance(value, list | dict) and not any(typed)


def _read_part(part: Any, turn: Turn) -> dict[str, Any]:
    """Adds a part to the turn, and returns it without its media."""
    part = without_nulls(part) if isinstance(part, dict) else {"type": "text", "text": part}
    kind = part.get("type") or next((key for key in (*KINDS, "text") if key in part), None)
    kind = str(kind).removesuffix("_url")
    for key in (key for key in part if key.removesuffix("_url") in (*KINDS, "audio", "text")):
        if kind in (*KINDS, "text") and not key.startswith(kind) and not is_padding(part[key]):
            raise BadRow(f"a part of type {kind} also holds {key}. Give each a part of its own")
    if kind == "text":
        if not isinstance(text := part.get("text"), str):
            raise BadRow(f"a text part holds {text!r:.60}, not text")
        turn.add_text(text)
        return {"type": "text", "text": text}
    if kind not in KINDS:
        raise BadRow(f"a part's type is {kind!r}, but must be text, image or video")
    turn.text += f"<{kind}>"
    turn.slots.append(part | {"type": kind})
    return {"type": kind}


def slots_of(turns: list[Turn], kind: str) -> list[dict[str, Any]]:
    return [slot for turn in turns for slot in turn.slots if slot["type"] == kind]


def to_messages(
    turns: list[Turn],
    counts: dict[str, int],
    template: Template | None,
    columns: dict[str, Any],
    may_be_blank: bool = False,
    prompt_turns: int | None = None,
) -> list[dict[str, Any]]:
    """Typed messages with `counts[kind]` parts of each kind of media.

    In a demonstration, only the first `prompt_turns` are the prompt that the template is for.
    """
    texts = [turn.text for turn in turns]
    # A tag in a system prompt from the settings or a column places no media, and stays text.
    first = int(turns[0].role == "system" and not turns[0].slots)
    # Media with no tag in the prompt or the template goes at the start of the first user turn.
    first_user = next(i for i, turn in enumerate(turns) if turn.role == "user")
    for kind in reversed(KINDS):
        if not slots_of(turns, kind) and not (template and f"<{kind}>" in template.text):
            texts[first_user] = f"<{kind}>" * counts[kind] + texts[first_user]
    last = max(i for i, turn in enumerate(turns[:prompt_turns]) if turn.role == "user")
    if is_empty(texts[last]) and not (template or may_be_blank):
        raise BadRow("the prompt is empty")
    if template:
        texts[last] = template.render({**columns, "content": texts[last]})
        for kind in KINDS:
            tags = sum(text.count(f"<{kind}>") for text in texts[first:])
            if tags != counts[kind]:
                raise BadRow(f"after {template.key}, {mismatch(kind, tags, counts[kind])}")
    return [
        {**turn.others, "role": turn.role, "content": _parts(texts[i], tagged=i >= first)}
        for i, turn in enumerate(turns)
    ]


def mismatch(kind: str, tags: int, given: int) -> str:
    return (
        f"the prompt has {tags} <{kind}> tag{'s' * (tags != 1)}, "
        f"but the row has {given} {kind}{'s' * (given != 1)}"
    )


def _parts(text: str, tagged: bool) -> list[dict[str, str]]:
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON allows lone surrogates, and tokenizers crash on them.
        raise BadRow("the prompt holds half of a Unicode surrogate pair") from None
    parts = [
        {"type": piece} if i % 2 else {"type": "text", "text": piece}
        for i, piece in enumerate(_TAG.split(text) if tagged else [text])
        if piece
    ]
    return parts or [{"type": "text", "text": ""}]
