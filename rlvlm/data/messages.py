"""Reads a prompt in any chat convention, and writes it as turns of typed parts.

Every schema is first converted to text with `<image>` and `<video>` tags, so that the same problem
gives the same prompt in any schema, and a template can place the media.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from rlvlm.data.cells import is_empty, is_padding, unpacked, without_nulls
from rlvlm.errors import BadRow
from rlvlm.settings.templates import Template

KINDS = ("image", "video")
_TAG = re.compile("<(image|video)>")
#: Far more than a prompt can hold. A flood of them would fill memory with their parts.
_MOST_TAGS = 100_000
_ROLES = ("system", "user", "assistant", "tool")
_ALIASES = {"developer": "system", "human": "user", "gpt": "assistant"}
_ALIASES |= dict.fromkeys(("function", "tool_response", "observation", "ipython"), "tool")
#: What trainers call tool calls, as a key of a message or as its role.
CALL_NAMES = ("tool_calls", "tool_call", "function_call")
#: The keys under which a message may hold its reasoning, and the types of a part that does.
REASONING = ("reasoning_content", "reasoning", "thinking")
#: OpenAI's and Anthropic's names for the types of parts.
_PART_ALIASES = {"input_text": "text", "output_text": "text", "input_image": "image"}
_PART_ALIASES |= {"tool_use": "tool_call"}
_SHOWN_PARTS = (
    *KINDS,
    "text",
    "image_url",
    "video_url",
    "input_text",
    "output_text",
    "input_image",
)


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
    #: Its parts as they are stored, for their marks of what to learn.
    part_keys: list[dict[str, Any]] = field(default_factory=list)
    #: False if such a mark leaves this turn out of the loss.
    learnt: bool = True

    def add_text(self, text: str) -> None:
        if (tags := sum(text.count(f"<{kind}>") for kind in KINDS)) > _MOST_TAGS:
            raise BadRow(f"its {self.role} turn has {tags:,} <image> and <video> tags")
        self.text += text
        self.slots += [{"type": kind} for kind in _TAG.findall(text)]

    def keep_tags_as_text(self, kind: str) -> None:
        """Does nothing if the turn has a typed part of that kind."""
        if not (isinstance(self.original, list) and {"type": kind} in self.original):
            self.slots = [slot for slot in self.slots if slot["type"] != kind]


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
    is_data = _is_data(message.get("value"), (*_SHOWN_PARTS, *REASONING, *CALL_NAMES))
    calls = any(name in message for name in CALL_NAMES)
    content = message.pop("content", message.pop("value", "" if calls else None))
    if str(role).lower() in CALL_NAMES:
        role, content, message["tool_calls"] = "assistant", "", content
    if str(role).lower() not in (*_ROLES, *_ALIASES):
        raise BadRow(
            f"a message's role is {role!r:.60}, but must be system, user, assistant or tool"
        )
    others = {key: value for key, value in message.items() if not is_padding(value)}
    turn = Turn(_ALIASES.get(role.lower(), role.lower()), others=others)
    if turn.role == "tool" and _is_data(content, _SHOWN_PARTS):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, str | int | float) or (turn.role == "assistant" and is_data):
        turn.answer = content
        turn.original = str(content) if isinstance(content, list | dict) else content
        turn.add_text(str(content))
    elif isinstance(content, list | tuple):
        turn.original = [shown for part in content if (shown := _read_part(part, turn))]
        turn.answer = turn.text
    else:
        raise BadRow(f"the {turn.role} turn's content is {content!r:.60}, not text or parts")
    return turn


def _is_data(value: Any, kinds: tuple[str, ...]) -> bool:
    """Whether it is an answer such as VLM-R1's box, `[x1, y1, x2, y2]`, and not parts of a turn."""
    typed = (isinstance(item, dict) and item.get("type") in kinds for item in _listed(value))
    return isinstance(value, list | dict) and not any(typed)


def _read_part(part: Any, turn: Turn) -> dict[str, Any] | None:
    """Adds a part to the turn, and returns it without its media. None for reasoning or a call."""
    part = without_nulls(part) if isinstance(part, dict) else {"type": "text", "text": part}
    kind = part.get("type") or next((key for key in (*KINDS, "text") if key in part), None)
    kind = _PART_ALIASES.get(str(kind), str(kind)).removesuffix("_url")
    turn.part_keys.append(part)
    if kind in (*REASONING, *CALL_NAMES):
        _read_aside(part, kind, turn)
        return None
    if "value" in part and is_empty(part.get(kind)):  # As in LLaMA-Factory.
        part[kind] = part.pop("value")
    for key in (key for key in part if key.removesuffix("_url") in (*KINDS, "audio", "text")):
        if kind in (*KINDS, "text") and not key.startswith(kind) and not is_padding(part[key]):
            raise BadRow(f"a part of type {kind} also holds {key}. Give each a part of its own")
    if kind == "text":
        if not isinstance(text := part.get("text"), str):
            raise BadRow(f"a text part holds {text!r:.60}, not text")
        turn.add_text(text)
        return {"type": "text", "text": text}
    if kind not in KINDS:
        raise BadRow(f"a part's type is {kind!r:.60}, but must be text, image or video")
    turn.text += f"<{kind}>"
    turn.slots.append(part | {"type": kind})
    return {"type": kind}


def _read_aside(part: dict[str, Any], kind: str, turn: Turn) -> None:
    """Chat templates take reasoning and calls as keys of the message, and not as parts."""
    if turn.role != "assistant":
        raise BadRow(
            f"its {turn.role} turn has a part of type {kind}, which only an assistant's may"
        )
    held = next((part[key] for key in ("value", kind, "text") if part.get(key)), None)
    if kind in CALL_NAMES:
        turn.others["tool_calls"] = [*_listed(turn.others.get("tool_calls", [])), held or part]
    elif not isinstance(held, str | None):
        raise BadRow(f"a {kind} part holds {held!r:.60}, not text")
    elif held:
        turn.others["reasoning_content"] = turn.others.get("reasoning_content", "") + held


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
    # Other tags stay text: those of a system prompt from the settings, or an answer about HTML.
    placed = [{slot["type"] for slot in turn.slots} for turn in turns]
    # Media with no tag in the prompt or the template goes at the start of the first user turn.
    first_user = next(i for i, turn in enumerate(turns) if turn.role == "user")
    for kind in reversed(KINDS):
        is_tagged = slots_of(turns, kind) or (template and f"<{kind}>" in template.text)
        if counts[kind] and not is_tagged:
            texts[first_user] = f"<{kind}>" * counts[kind] + texts[first_user]
            placed[first_user].add(kind)
    last = max(i for i, turn in enumerate(turns[:prompt_turns]) if turn.role == "user")
    if is_empty(texts[last]) and not (template or may_be_blank):
        raise BadRow("the prompt is empty")
    if template:
        as_text = {kind for kind in KINDS if f"<{kind}>" in texts[last]} - placed[last]
        texts[last] = template.render({**columns, "content": texts[last]})
        placed[last] = set(KINDS) - as_text
        for kind in KINDS:
            tagged = (text for text, kinds in zip(texts, placed, strict=True) if kind in kinds)
            tags = sum(text.count(f"<{kind}>") for text in tagged)
            if tags != counts[kind]:
                raise BadRow(f"after {template.key}, {mismatch(kind, tags, counts[kind])}")
    return [
        {**turn.others, "role": turn.role, "content": _parts(texts[i], placed[i])}
        for i, turn in enumerate(turns)
    ]


def mismatch(kind: str, tags: int, given: int) -> str:
    return (
        f"the prompt has {tags} <{kind}> tag{'s' * (tags != 1)}, "
        f"but the row has {given} {kind}{'s' * (given != 1)}"
    )


def _parts(text: str, kinds: Collection[str]) -> list[dict[str, str]]:
    """The tags of these kinds become parts of their own."""
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON allows lone surrogates, and tokenizers crash on them.
        raise BadRow("the prompt holds half of a Unicode surrogate pair") from None
    parts = [
        {"type": piece} if i % 2 else {"type": "text", "text": piece}
        for i, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", text) if kinds else [text])
        if piece
    ]
    return parts or [{"type": "text", "text": ""}]
