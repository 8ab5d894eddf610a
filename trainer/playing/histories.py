"""Turns the messages of an agent's call into a context, with the ids that its replies really had.

An agent sends its whole history each time, as text. Tokenising a reply again may give other ids
than were sampled, so a reply that comes back unchanged is looked up instead.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlvlm.agents.calls import CONTEXT_TOO_LONG, ChatCall, Message, Refusal
from rlvlm.chat.observations import Encoded
from rlvlm.chat.prompts import TooLong
from rlvlm.episode import Episode, Segment
from rlvlm.errors import BadRow
from rlvlm.trainer.playing.contexts import EMPTY, Context
from rlvlm.trainer.playing.encodings import GroupEncodings, Result, content_key


class MessageKey(NamedTuple):
    """Messages with equal keys look the same to the model."""

    role: str
    #: Its texts, and the size and the digest of each of its images.
    content: tuple
    reasoning: str | None
    #: The tool whose result it is, or its calls as JSON.
    tool: str | None


@dataclass(eq=False)
class Turn:
    """A call that was accepted."""

    call: ChatCall
    keys: list[MessageKey]
    context: Context
    #: The end of its context: the messages after its last reply, or else its prompt.
    newest: Encoded
    #: The most tokens that its reply may have.
    room: int
    #: The earlier turns whose sampled ids are in its context, in that order.
    shown: list["Turn"] = field(default_factory=list)
    #: These two are set once it has been sampled.
    sampled: Episode | None = None
    reply_key: MessageKey | None = None

    @property
    def segment(self) -> Segment:
        assert self.sampled
        return self.sampled.segments[0]

    def is_continued_by(self, call: ChatCall, keys: list[MessageKey]) -> bool:
        length = len(self.keys)
        return (
            keys[length : length + 1] == [self.reply_key]
            and keys[:length] == self.keys
            and call.template_options == self.call.template_options
        )


class History:
    """One episode's. Its calls may overlap, and each may go on from any earlier one."""

    def __init__(self, encodings: GroupEncodings, tokens_after_prompt: int) -> None:
        self._encodings, self._tokens_after_prompt = encodings, tokens_after_prompt
        #: Those that have been sampled.
        self._turns: list[Turn] = []
        self._by_reply: dict[MessageKey, list[Turn]] = {}
        self._prompts: set[tuple[MessageKey, ...]] = set()

    async def turn_for(self, call: ChatCall) -> Turn:
        """Raises Refusal if the model can't be shown the call."""
        encodings = self._encodings.for_agent(call.template_options)
        messages, keys = call.messages, [*map(message_key, call.messages)]
        continued = (turn for turn in reversed(self._turns) if turn.is_continued_by(call, keys))
        if parent := max(continued, key=lambda turn: len(turn.keys), default=None):
            start, context, shown = len(parent.keys), parent.context, [*parent.shown]
        else:
            start, shown = self._prompt_length(keys), []
            prompt = _with_call_ids(messages[:start])
            newest = _unless_refused(await encodings.prompt(prompt, None, has_prefill=False))
            context = EMPTY.followed_by(newest)
            self._prompts.add(tuple(keys[:start]))
        prompt_tokens = len(context.segments[0].ids)
        most = min(prompt_tokens + self._tokens_after_prompt, encodings.spec.context_length)
        replies = [n for n in range(start, len(keys)) if keys[n].role == "assistant"]
        for number, following in zip(replies, [*replies[1:], len(keys)], strict=False):
            is_parents = parent and number == start
            if turn := parent if is_parents else self._sampled_as(keys[number], context, shown):
                shown.append(turn)
                reply = Encoded(turn.segment, [])
            else:
                reply = _unless_refused(await encodings.reply(messages[number], context.prefix))
            between, last_id = messages[number + 1 : following], int(reply.segment.ids[-1])
            result = await encodings.observation(between, last_id, most, keeps_files=True)
            if result is not None:
                newest = _unless_refused(result)
                context = context.followed_by(reply).followed_by(newest)
            if result is None or context.tokens >= most:
                limit = "the model's context"
                if most < encodings.spec.context_length:
                    limit = f"{prompt_tokens} before its first reply, and env.max_tokens"
                raise _too_long(f"its maximum context length is {most} tokens ({limit})")
        return Turn(call, keys, context, newest, most - context.tokens, shown)

    def add(self, turn: Turn, sampled: Episode, reply: Message) -> None:
        turn.sampled, turn.reply_key = sampled, message_key(reply)
        self._turns.append(turn)
        self._by_reply.setdefault(turn.reply_key, []).append(turn)

    def _sampled_as(self, key: MessageKey, context: Context, shown: list[Turn]) -> Turn | None:
        """The turn that gave this reply, after the same start from the template.

        Equal replies may have had other ids. Those that the history can still tell apart are kept.
        """
        turns = [t for t in self._by_reply.get(key, ()) if t.context.prefix == context.prefix]
        later = [turn for turn in turns if not shown or turn.call.number > shown[-1].call.number]
        return next(iter(later or turns), None)

    def _prompt_length(self, keys: list[MessageKey]) -> int:
        """How many messages come before the first reply. An agent's examples are no replies."""
        roles, examples = [key.role for key in keys], len(keys)
        if self._turns:
            examples = max(common_length(prompt, keys) for prompt in self._prompts)
        # Many templates can't render a conversation that has no user's message.
        least = max(examples, roles.index("user") if "user" in roles else 0)
        end = next((n for n in range(least, len(keys)) if roles[n] == "assistant"), len(keys))
        while end and roles[end - 1] == "assistant":  # It would be taken for a prefill.
            end -= 1
        if not end:
            raise Refusal("The first message can't be an assistant's, with no user's after it.")
        return end


def message_key(message: Message) -> MessageKey:
    tool = message.get("name")
    if calls := message.get("tool_calls"):
        # JavaScript writes 1.0 back as 1.
        plain = json.loads(json.dumps([call["function"] for call in calls]), parse_float=_number)
        tool = json.dumps(plain, sort_keys=True)
    content = content_key(message["content"])
    return MessageKey(message["role"], content, message.get("reasoning_content"), tool)


def common_length(one: Any, other: Any) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Some templates look up each result's call. Results are in their calls' order by now."""
    numbered, open_ids, count = [], list[str](), 0
    for message in messages:
        if calls := message.get("tool_calls"):
            open_ids = [f"{count + number:09}" for number in range(len(calls))]
            count += len(calls)
            pairs = zip(open_ids, calls, strict=True)
            message = message | {"tool_calls": [{"id": name} | call for name, call in pairs]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": open_ids.pop(0) if open_ids else "9" * 9}
        numbered.append(message)
    return numbered


def _unless_refused(result: Result) -> Encoded:
    if isinstance(result, TooLong):
        raise _too_long(str(result))
    if isinstance(result, BadRow):
        raise Refusal(f"The model can't be shown this call: {result}.", "messages")
    assert result
    return result


def _too_long(cause: str) -> Refusal:
    return Refusal(f"The call is too long for the model: {cause}.", "messages", CONTEXT_TOO_LONG)
