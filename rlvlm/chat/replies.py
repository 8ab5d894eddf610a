"""What a model would write, after its prompt, to give one of a demonstration's assistant turns."""

import re
from dataclasses import dataclass
from typing import Any

from rlvlm.chat.calls import read_calls
from rlvlm.chat.reasoning import THINK, Marks, open_block, unclosed
from rlvlm.chat.template import MARK, ChatTemplate
from rlvlm.chat.tool_turns import calls_as_text, joined, text_part
from rlvlm.data.messages import REASONING
from rlvlm.data.rows import Row
from rlvlm.data.tool_calls import without_padding
from rlvlm.errors import BadRow

Message = dict[str, Any]


@dataclass
class _Thought:
    """A turn's reasoning, apart from the rest of it."""

    text: str
    #: With its marks, and the space after them.
    block: str
    rest: Message
    #: Whether the data has it under a key of its own.
    is_apart: bool = False


def reply_text(template: ChatTemplate, row: Row, turn: Message, prefix: str) -> tuple[str, str]:
    """A dummy prompt, and the reply up to its end token. The real prompt ends in `prefix`."""
    start, options = template.finished(row, None), template.options(row)
    turn = _without_end(without_padding(turn, options.get("tools", [])), template.end_tokens)
    opened = unclosed(prefix)
    marks = opened or template.marks
    thought = _thought(turn, marks, thinks=bool(opened or options.get("enable_thinking")))
    if start.rstrip().endswith(marks.closing):  # The prompt has written an empty block.
        if thought.text:
            raise BadRow(
                "it has reasoning, but the model's chat template has switched thinking off. "
                "Look at data.template_kwargs, such as enable_thinking"
            )
        thought.block = ""
    text = None
    if prefix == open_block(start):
        text = _as_the_template_writes(template, row, start, thought, opened)
    if text is None:
        text = _after_prefix(prefix, thought, _body(template, row, thought.rest))
    _require_readable_calls(template, turn, text, prefix)
    return start, text


def earlier_reply_text(template: ChatTemplate, row: Row, turn: Message, prefix: str) -> str:
    """A reply that later turns see but that is not learnt, and so may have any form."""
    thought = _thought(turn, unclosed(prefix) or template.marks, thinks=False)
    return _after_prefix(prefix, thought, _body(template, row, thought.rest))


def _without_end(turn: Message, end_tokens: list[str]) -> Message:
    """Some data ends each answer in its end token, which the template writes too."""
    text = _text(turn)
    for token in end_tokens:
        if text.rstrip().endswith(token):
            turn = turn | {"content": [text_part(text.rstrip().removesuffix(token))]}
    for token in end_tokens:
        if token in str(turn):
            raise BadRow(f"an assistant turn contains {token}, at which the model would stop")
    return turn


def _thought(turn: Message, marks: Marks, thinks: bool) -> _Thought:
    rest = {key: value for key, value in turn.items() if key not in REASONING}
    stated = (turn[key].strip() for key in REASONING if isinstance(turn.get(key), str))
    reasoning = next(filter(None, stated), "")
    inline = _inline_thought(rest, marks, thinks)
    if not reasoning:
        return inline
    if inline.text not in ("", reasoning):
        raise BadRow("an assistant turn has reasoning in its text, and other reasoning beside it")
    return _Thought(reasoning, marks.block(reasoning), inline.rest, is_apart=True)


def _inline_thought(turn: Message, marks: Marks, thinks: bool) -> _Thought:
    """`<think>` in a turn's text is reasoning for a model with other marks only if it `thinks`."""
    text = _text(turn)
    for written in (marks, THINK) if thinks else (marks,):
        before, closing, after = text.partition(written.closing)
        has_opening = before.lstrip().startswith(written.opening)
        # Traces of a model whose template opens the block have only its end.
        if closing and (has_opening or (thinks and written.opening not in before)):
            reasoning = before.lstrip().removeprefix(written.opening).strip()
            block = text.removesuffix(after.lstrip()).lstrip()
            if written != marks or not has_opening:
                block = marks.block(reasoning)
            return _Thought(reasoning, block, turn | {"content": [text_part(after.lstrip())]})
        if has_opening and thinks:
            raise BadRow(f"an assistant turn opens {written.opening} and never closes it")
    return _Thought("", "", turn)


def _as_the_template_writes(
    template: ChatTemplate, row: Row, start: str, thought: _Thought, opened: Marks | None
) -> str | None:
    """None if a stored turn doesn't go on from the prompt, or loses a part of itself."""
    rest, marks = thought.rest, opened or template.marks
    inline = rest | {"content": joined(thought.block, rest["content"])}
    forms = [inline]
    if thought.text or opened:
        # Templates differ in the key that they read, and some leave out a block that is empty.
        apart = rest | dict.fromkeys(REASONING, thought.text or MARK)
        forms.insert(0 if thought.is_apart else 1, apart)
    for form in forms:
        whole = template.finished(row, form).replace(MARK, "")
        text = _ended(template, row, rest, whole[len(start) :])
        if not (whole.startswith(start) and thought.text in text and _text(rest).strip() in text):
            continue
        # Some templates write an empty block of their own before the one in a turn's text.
        written = (open_block(start) + text).replace(thought.text, "", 1)
        blocks = written.count(marks.opening) - str(rest).count(marks.opening)
        is_closed = not opened or marks.closing in text
        # Beside a call, Gemma 4's template writes the text last, and Llama's has no place for it.
        is_before_calls = form is inline and thought.block and rest.get("tool_calls")
        keeps_calls = not is_before_calls or text.endswith(_body(template, row, rest))
        if blocks <= 1 and is_closed and keeps_calls:
            return text
    return None


def _body(template: ChatTemplate, row: Row, turn: Message) -> str:
    """A turn that has no reasoning, from its first word or call to its end token."""
    marked = template.finished(row, {"role": "assistant", "content": [text_part(MARK)]})
    head, _, ending = marked.partition(MARK)
    if turn.get("tool_calls"):
        whole = template.finished(row, turn)
        body = _ended(template, row, turn, whole[len(head) :].lstrip())
        if whole.startswith(head) and _text(turn).strip() in body:
            return body
    return _text(calls_as_text(turn)) + _ended(template, row, turn, ending)


def _after_prefix(prefix: str, thought: _Thought, body: str) -> str:
    """The reasoning and the body, less what the template or a prefill has written of them."""
    if not (opened := unclosed(prefix)):
        return (thought.block + body).removeprefix(prefix)
    if not thought.text:
        return opened.closing + opened.gap + body
    begun = prefix.rpartition(opened.opening)[2].lstrip()
    return thought.block.removeprefix(opened.opening).lstrip().removeprefix(begun) + body


def _ended(template: ChatTemplate, row: Row, turn: Message, text: str) -> str:
    """Up to its first end token. Without one, the model would never learn to stop."""
    ends = "|".join(map(re.escape, template.end_tokens)) or "(?!)"
    if found := re.search(ends, text):
        return text[: found.end()]
    # In GLM's template, the token that ends a turn is the one that begins the next.
    role = {"role": "tool", "name": "tool"} if turn.get("tool_calls") else {"role": "user"}
    following = template.continuation(row, [role | {"content": [text_part("Go on.")]}])
    found = re.match(ends, following.lstrip())
    return text.rstrip() + (found[0] if found else template.spec.tokenizer.eos_token or "")


def _require_readable_calls(template: ChatTemplate, turn: Message, text: str, prefix: str) -> None:
    names = [call["function"]["name"] for call in turn.get("tool_calls", [])]
    if not names:
        return
    tools = [{"function": {"name": name}} for name in names]
    calls = read_calls(text, prefix, tools, template.spec.tokenizer)
    if [call.name for call in calls if not call.error][-len(names) :] != names:
        cause = next((call.error for call in calls if call.error), "It is inside the reasoning.")
        raise BadRow(f"an episode couldn't read its call as the chat template writes it. {cause}")


def _text(turn: Message) -> str:
    return "".join(part["text"] for part in turn["content"])
