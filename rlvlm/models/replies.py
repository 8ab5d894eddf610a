"""What a model would write, after its prompt, to give one of a demonstration's assistant turns."""

import re
from typing import Any

from rlvlm.data.rows import Row
from rlvlm.data.targets import REASONING
from rlvlm.errors import BadRow
from rlvlm.models.chat import MARK, ChatTemplate, open_block
from rlvlm.models.tool_turns import calls_as_text, joined, text_part

_OPENING = re.compile(r"^\s*<think>\s*")


def reply_text(
    template: ChatTemplate, row: Row, turn: dict[str, Any], prefix: str = ""
) -> tuple[str, str]:
    """A dummy prompt, and the reply up to its end token. The real prompt ends in `prefix`."""
    start = template.finished(row, None)
    opened = open_block(start)
    prefill = prefix.removeprefix(opened)
    reasoning = next((turn[key] for key in REASONING if isinstance(turn.get(key), str)), "").strip()
    plain = {key: value for key, value in turn.items() if key not in REASONING}
    if reasoning:
        plain["content"] = joined(f"<think>\n{reasoning}\n</think>\n\n", turn["content"])
    pieces = [piece.strip() for piece in re.split("</?think>", _text(plain))]
    # A template may open the reasoning for a reply, and leave an empty block out of a stored turn.
    forms = [turn, plain] + [turn | {"reasoning_content": MARK}] * bool(opened and not reasoning)
    for form in () if prefill else forms:
        whole = template.finished(row, form).replace(MARK, "")
        text = _ended(template, row, turn, whole[len(start) :])
        if whole.startswith(start) and all(piece in text for piece in pieces):
            return start, text
    if not (prefill or opened):
        raise BadRow(
            "the model's chat template doesn't write all of an assistant turn as the reply to its "
            "prompt. If the turn has reasoning, look at data.template_kwargs"
        )
    # The prompt has begun the turn, or the template strips all reasoning from a stored one.
    text = _text(calls_as_text(plain))
    if opened or ("<think>" in prefill and "</think>" not in prefill):
        text = _OPENING.sub("", text) if "</think>" in text else f"</think>\n\n{text}"
        prefill = _OPENING.sub("", prefill)
    marked = template.finished(row, {"role": "assistant", "content": [text_part(MARK)]})
    return start, text.removeprefix(prefill) + _ended(
        template, row, turn, marked.partition(MARK)[2]
    )


def _ended(template: ChatTemplate, row: Row, turn: dict[str, Any], text: str) -> str:
    """Up to its first end token. Without one, the model would never learn to stop."""
    spec = template.spec
    ends = "|".join(map(re.escape, spec.tokenizer.convert_ids_to_tokens(spec.end_ids))) or "(?!)"
    if found := re.search(ends, text):
        return text[: found.end()]
    # In GLM's template, the token that ends a turn is the one that begins the next.
    role = {"role": "tool", "name": "tool"} if turn.get("tool_calls") else {"role": "user"}
    following = template.continuation(row, [role | {"content": [text_part("Go on.")]}])
    found = re.match(ends, following.lstrip())
    return text.rstrip() + (found[0] if found else spec.tokenizer.eos_token or "")


def _text(turn: dict[str, Any]) -> str:
    return "".join(part["text"] for part in turn["content"])
