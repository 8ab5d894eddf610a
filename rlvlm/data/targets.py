"""Finds what a row teaches in supervised training: its assistant's turns, or its answer."""

import json
from typing import Any

from rlvlm.data.cells import is_empty
from rlvlm.data.columns import ABSENT, lookup
from rlvlm.data.messages import REASONING, Turn, as_messages, read_turn
from rlvlm.errors import BadRow


def completion_of(record: dict[str, Any], ignored: list[str]) -> Any:
    """TRL's column, or None."""
    completion = ABSENT if "completion" in ignored else lookup(record, "completion")
    return None if completion is ABSENT or is_empty(completion) else completion


def added_turns(
    turns: list[Turn], completion: Any, answer: Any, may_be_prefill: bool
) -> list[Turn]:
    """Those that follow the prompt. None if it is a whole conversation, which teaches itself."""
    if completion is not None:
        if messages := as_messages(completion):
            return [read_turn(message) for message in messages]
        return [Turn("assistant", _text(completion))]
    answered = turns[-1].role == "assistant" and not may_be_prefill
    if answered or is_empty(answer):
        return []
    return [Turn("assistant", _text(answer))]


def taught_turns(turns: list[Turn], added: list[Turn]) -> tuple[int, ...]:
    """Where they are in `turns`. Other trainers' marks can leave one out."""
    replies = [turn for turn in added or turns if turn.role == "assistant"]
    chosen = {id(turn) for turn in replies if turn.learnt}
    if replies and not chosen:
        raise BadRow("it has no answer to learn: each assistant turn is marked not to be learnt")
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


def _text(answer: Any) -> str:
    if isinstance(answer, list) and all(isinstance(item, str) for item in answer):
        if len(set(answer)) > 1:
            raise BadRow(f"its answer is a list of {len(answer)} texts. Give the one to learn")
        return answer[0]
    is_data = isinstance(answer, list | dict)
    return json.dumps(answer, ensure_ascii=False, default=str) if is_data else str(answer)
