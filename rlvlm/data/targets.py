"""Finds what a row teaches in supervised training: its assistant's turns, or its answer."""

import json
from itertools import pairwise
from typing import Any

from rlvlm.data.cells import is_empty
from rlvlm.data.columns import ABSENT, lookup
from rlvlm.data.extras import unread
from rlvlm.data.messages import Turn, as_messages, read_turn
from rlvlm.errors import BadRow

#: The keys under which a message may hold its reasoning.
REASONING = ("reasoning_content", "reasoning", "thinking")
#: OpenAI's, ms-swift's two and Axolotl's.
_MARKS = ("weight", "loss", "loss_scale", "train")


def added_turns(
    turns: list[Turn], record: dict[str, Any], answer: Any, may_be_prefill: bool, ignored: list[str]
) -> list[Turn]:
    """Those that follow the prompt. None if it is a whole conversation, which teaches itself."""
    completion = ABSENT if "completion" in ignored else lookup(record, "completion")  # As in TRL.
    completed = completion is not ABSENT and not is_empty(completion)
    for name in ("kto_tag", *["label"] * completed):
        if name not in ignored and str(lookup(record, name)).lower() == "false":
            raise unread(name, f"its column {name} is false, which marks an answer not to learn")
    for before, turn in pairwise(turns):  # They would be joined into one.
        if before.role == turn.role == "assistant" and _counts(before) != _counts(turn):
            raise BadRow("only a part of one of its assistant turns is marked to be learnt")
    if completed:
        messages = as_messages(completion) or [{"role": "assistant", "content": _text(completion)}]
        return [read_turn(message) for message in messages]
    answered = turns[-1].role == "assistant" and not may_be_prefill
    if answered or is_empty(answer):
        return []
    return [Turn("assistant", _text(answer))]


def taught_turns(turns: list[Turn], added: list[Turn]) -> tuple[int, ...]:
    """Where they are in `turns`. Other trainers' marks can leave one out."""
    chosen = {id(turn) for turn in added or turns if turn.role == "assistant" and _counts(turn)}
    places = tuple(index for index, turn in enumerate(turns) if id(turn) in chosen)
    if not places or (not added and turns[-1].role == "user"):
        raise BadRow("it has no answer to learn: give an answer column, or a last assistant turn")
    if not any(turn.role == "user" for turn in turns[: places[0]]):
        raise BadRow("no user turn comes before its first assistant turn")
    for index in range(places[0], places[-1] + 1):
        if turns[index].role == "assistant":
            if turns[index].slots:
                raise BadRow("an assistant turn holds media, which a model can't learn to write")
            if index > places[0] and turns[index - 1].role == "assistant":
                raise BadRow("it has two assistant turns in a row")
            has_more = turns[index].others.keys() & {"tool_calls", *REASONING}
            if index in places and not (turns[index].text.strip() or has_more):
                raise BadRow("an assistant turn is empty")
    return places


def _counts(turn: Turn) -> bool:
    marks = (str(turn.others.get(key)).lower() for key in _MARKS)
    return not any(mark in ("0", "0.0", "false") for mark in marks)


def _text(answer: Any) -> str:
    if isinstance(answer, list) and all(isinstance(item, str) for item in answer):
        if len(set(answer)) > 1:
            raise BadRow(f"its answer is a list of {len(answer)} texts. Give the one to learn")
        return answer[0]
    is_data = isinstance(answer, list | dict)
    return json.dumps(answer, ensure_ascii=False, default=str) if is_data else str(answer)
