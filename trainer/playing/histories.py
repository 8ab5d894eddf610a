"""Turns the messages of an agent's call into a context, with the ids that its replies really had.

An agent sends its whole history each time, as text. Tokenising a reply again may give other ids
than were sampled, so a reply that comes back unchanged is looked up instead.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from rlvlm.agents.calls import CONTEXT_TOO_LONG, ChatCall, Message, Refusal
from rlvlm.chat.observations import Encoded, ReplyPlace
from rlvlm.chat.prompts import TooLong
from rlvlm.episode import Episode, Segment
from rlvlm.errors import BadRow
from rlvlm.trainer.playing.contexts import EMPTY, Context
from rlvlm.trainer.playing.encodings import GroupEncodings, Result, content_key

#: The most ids that a template writes only at the start of a new reply, such as `<think>`.
_LONGEST_OPENING = 64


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
        parent = max(continued, key=lambda turn: len(turn.keys), default=None)
        builder = _ContextBuilder(encodings, self._tokens_after_prompt)
        if parent:
            start, builder.context, shown = len(parent.keys), parent.context, [*parent.shown]
        else:
            start, shown = await self._prompt_length(call, keys, encodings), []
            await builder.add_prompt(messages[:start])
            self._prompts.add(tuple(keys[:start]))
        replies = [n for n in range(start, len(keys)) if keys[n].role == "assistant"]
        for number, following in pairwise([*replies, len(keys)]):
            turn = parent if number == start else None
            if turn := turn or self._sampled_as(keys[number], call, builder.context, shown):
                shown.append(turn)
                reply = Encoded(turn.segment, [])
            else:
                place = _place(builder.context, keys, number)
                reply = await builder.render_reply(messages[number], place)
            await builder.add_exchange(reply, messages[number + 1 : following])
        return Turn(call, keys, builder.context, builder.newest, builder.room, shown)

    def add(self, turn: Turn, sampled: Episode, reply: Message) -> None:
        turn.sampled, turn.reply_key = sampled, message_key(reply)
        self._turns.append(turn)
        self._by_reply.setdefault(turn.reply_key, []).append(turn)

    def _sampled_as(
        self, key: MessageKey, call: ChatCall, context: Context, shown: list[Turn]
    ) -> Turn | None:
        """The turn that gave this reply, if the template opened it as it would now.

        Equal replies may have had other ids, so they are taken in the order of their calls.
        """
        options = call.template_options | {"tools": None}
        turns = [
            turn
            for turn in self._by_reply.get(key, ())
            if turn.context.prefix == context.prefix
            and turn.call.template_options | {"tools": None} == options
        ]
        later = [turn for turn in turns if not shown or turn.call.number > shown[-1].call.number]
        return next(iter(later or turns), None)

    async def _prompt_length(
        self, call: ChatCall, keys: list[MessageKey], encodings: GroupEncodings
    ) -> int:
        """How many messages come before the first reply.

        An agent's examples are no replies: all that it sends before it has had one, and whatever
        a later call repeats of an earlier prompt.
        """
        roles, repeated = [key.role for key in keys], len(keys)
        if self._turns:
            repeated = max(shared_items(prompt, keys) for prompt in self._prompts)
        end = _before_a_reply(roles, repeated)
        if end and "user" in roles[:end]:
            return end
        # The agent has trimmed its first question away, which not every template can do without.
        if end and end < len(keys) and keys[end] in self._by_reply:
            prompt = _with_call_ids(call.messages[:end])
            if isinstance(await encodings.prompt(prompt, None, False), Encoded):
                return end
        if end := _before_a_reply(roles, roles.index("user") if "user" in roles else repeated):
            return end
        raise Refusal("The first message can't be an assistant's, with no user's after it.")


class _ContextBuilder:
    """Builds one call's context from its start. Raises Refusal if the model can't be shown it."""

    #: The end of the context: the messages after its last reply, or else its prompt.
    newest: Encoded
    #: Encodes that end again. It takes `cut_ids`.
    _encode_newest: Callable[..., Awaitable[Result]]

    def __init__(self, encodings: GroupEncodings, tokens_after_prompt: int) -> None:
        self._encodings, self._tokens_after_prompt = encodings, tokens_after_prompt
        self.context = EMPTY

    @property
    def room(self) -> int:
        return self._most_tokens - self.context.tokens

    async def add_prompt(self, messages: list[Message]) -> None:
        self._encode_newest = partial(self._encodings.prompt, _with_call_ids(messages), None, False)
        self.newest = _unless_refused(await self._encode_newest())
        self.context = EMPTY.followed_by(self.newest)

    async def render_reply(self, message: Message, place: ReplyPlace) -> Encoded:
        """One that wasn't sampled like this. It may replace the opening at the context's end."""
        reply = _unless_refused(await self._encodings.agents_reply(message, place))
        if cut_ids := reply.replaces_ids:
            shorter = _unless_refused(await self._encode_newest(cut_ids=cut_ids))
            segments = [*self.context.segments[:-1], shorter.segment]
            self.context = Context(segments, self.context.tokens - cut_ids, "")
        return reply

    async def add_exchange(self, reply: Encoded, messages: list[Message]) -> None:
        """Adds a reply, and the messages from there to the next one."""
        last_id, observation = int(reply.segment.ids[-1]), self._encodings.observation
        self._encode_newest = partial(observation, messages, last_id, self._most_tokens, True)
        if (result := await self._encode_newest()) is None:
            raise self._over_the_limit()
        self.newest = _unless_refused(result)
        self.context = self.context.followed_by(reply).followed_by(self.newest)
        if self.room <= 0:
            raise self._over_the_limit()

    @property
    def _most_tokens(self) -> int:
        longest = self._encodings.spec.context_length
        return min(len(self.context.segments[0].ids) + self._tokens_after_prompt, longest)

    def _over_the_limit(self) -> Refusal:
        most, limit = self._most_tokens, "the model's context"
        if most < self._encodings.spec.context_length:
            prompt_tokens = len(self.context.segments[0].ids)
            limit = f"{prompt_tokens} before its first reply, and env.max_tokens"
        return _too_long(f"its maximum context length is {most} tokens ({limit})")


def _place(context: Context, keys: list[MessageKey], number: int) -> ReplyPlace:
    last_ids = tuple(context.segments[-1].ids[-_LONGEST_OPENING:].tolist())
    is_answered = any(key.role == "user" for key in keys[number:])
    return ReplyPlace(last_ids, context.prefix, keys[number - 1].role == "tool", is_answered)


def _before_a_reply(roles: list[str], least: int) -> int:
    """The end of a prompt that has about `least` messages or more."""
    end = next((n for n in range(least, len(roles)) if roles[n] == "assistant"), len(roles))
    while end and roles[end - 1] == "assistant":  # It would be taken for a prefill.
        end -= 1
    return end


def message_key(message: Message) -> MessageKey:
    tool = message.get("name")
    if calls := message.get("tool_calls"):
        # JavaScript writes 1.0 back as 1.
        plain = json.loads(json.dumps([call["function"] for call in calls]), parse_float=_number)
        tool = json.dumps(plain, sort_keys=True)
    content = content_key(message["content"])
    return MessageKey(message["role"], content, message.get("reasoning_content"), tool)


def shared_items(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many of their first items are equal."""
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
