"""Writes tools, calls and results as plain turns, for a chat template that lacks its own way."""

import json
from collections.abc import Iterator
from typing import Any

Messages = list[dict[str, Any]]

_HOW = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and end '
    "your turn. Its result comes in the next one."
)


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def forms_of(turns: Messages, knows_results: bool) -> Iterator[Messages]:
    """Yields the turns as they are, then with results as user turns, then with calls as text."""
    has_results = any(turn["role"] == "tool" for turn in turns)
    if knows_results or not has_results:
        yield turns
    if has_results:
        yield (turns := _results_as_user(turns))
    if any(turn.get("tool_calls") for turn in turns):
        yield [calls_as_text(turn) for turn in turns]


def describing(turns: Messages, tools: list[dict[str, Any]]) -> Iterator[Messages]:
    """With the tools in the system turn, and then, since a template may have none, the user's."""
    text = _HOW.format(tools="\n".join(_json(tool.get("function", tool)) for tool in tools))
    if turns[0]["role"] == "system":
        yield [turns[0] | {"content": joined(turns[0]["content"], f"\n\n{text}")}, *turns[1:]]
    else:
        yield [{"role": "system", "content": [text_part(text)]}, *turns]
    first = next((i for i, turn in enumerate(turns) if turn["role"] == "user"), None)
    if first is not None:
        user = turns[first] | {"content": joined(f"{text}\n\n", turns[first]["content"])}
        yield [*turns[:first], user, *turns[first + 1 :]]


def joined(*pieces: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Neighbouring texts become one part, since some templates read only a turn's first."""
    parts: list[dict[str, Any]] = []
    for part in (
        p for piece in pieces for p in ([text_part(piece)] if isinstance(piece, str) else piece)
    ):
        if parts and "text" in part and "text" in parts[-1]:
            parts[-1] = text_part(parts[-1]["text"] + part["text"])
        elif part.get("text") != "":
            parts.append(part)
    return parts or [text_part("")]


def _results_as_user(turns: Messages) -> Messages:
    """Results join the user turns beside them, for templates whose roles must alternate."""
    plain: Messages = []
    for before, turn in zip([{"role": None}, *turns], turns, strict=False):
        roles = {before["role"], turn["role"]}
        if turn["role"] == "tool":
            content = joined("<tool_response>\n", turn["content"], "\n</tool_response>")
            turn = {"role": "user", "content": content}
        if "tool" in roles and roles <= {"tool", "user"}:
            turn = turn | {"content": joined(plain.pop()["content"], "\n", turn["content"])}
        plain.append(turn)
    return plain


def calls_as_text(turn: dict[str, Any]) -> dict[str, Any]:
    turn = dict(turn)
    for call in turn.pop("tool_calls", None) or ():
        gap = "" if turn["content"] == [text_part("")] else "\n"
        text = f"{gap}<tool_call>{_json(call['function'])}</tool_call>"
        turn["content"] = joined(turn["content"], text)
    return turn


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
