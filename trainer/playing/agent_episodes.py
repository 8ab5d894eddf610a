"""Puts an agent's calls together as an episode, with the record that rewards and logs read."""

from typing import Any, NamedTuple

from rlvlm.agents.calls import Message, Reply
from rlvlm.chat.calls import ToolCall, without_calls
from rlvlm.chat.conversation import as_parts, plain, policy_message
from rlvlm.data.rows import Row
from rlvlm.env.stored_images import images_in
from rlvlm.episode import AgentRecord, Episode, Record, Segment, shared_segments
from rlvlm.trainer.playing.encodings import content_digest
from rlvlm.trainer.playing.histories import Turn
from rlvlm.trainer.playing.rewrites import rewrite_in


class Answered(NamedTuple):
    turn: Turn
    reply: Reply
    #: What was sampled, up to any stop string of the agent's, and its end token.
    text: str
    end: str


def episode_of(answered: list[Answered], delivered: set[int], row: Row, tokenizer: Any) -> Episode:
    """A reply that the agent never got had no part in its reward, and is left out."""
    used = delivered | {turn.call.number for done in answered for turn in done.turn.shown}
    calls = [done for done in answered if done.turn.call.number in used]
    calls.sort(key=lambda done: done.turn.call.number)
    agent = AgentRecord()
    record = Record(agent=agent)
    episode = Episode([], record=record)
    #: What a call sees if it only adds to the call before it. Any other context has to be stored.
    extended: list[Segment] = []
    for number, (turn, reply, text, _) in enumerate(calls):
        assert turn.sampled
        context = turn.context.segments
        if number:
            _add_messages(record, turn)
            if len(context) > 1:  # Otherwise it is a new prompt, with no observation after it.
                episode.segments.append(context[-1])
                extended.append(context[-1])
        else:
            episode.prompt, extended = context[0], context[:1]
            _add_prompt(record, agent, turn, row)
        if shared_segments(context, extended) < max(len(context), len(extended)):
            episode.contexts[len(episode.segments)] = context
            if rewrite := rewrite_in(turn, [done.turn for done in calls[:number]]):
                agent.rewrites[number] = rewrite
        extended = [*context, turn.segment]
        episode.segments.append(turn.segment)
        episode.routes += turn.sampled.routes
        episode.truncated = turn.sampled.truncated
        record.messages.append(policy_message(text, [ToolCall(**c) for c in reply.tool_calls]))
    if calls:
        turn, _, text, end = calls[-1]
        tools, prefix = turn.call.template_options.get("tools", []), turn.context.prefix
        record.last_turn = without_calls(text, prefix, tools, tokenizer, end)
        record.last_turn_prefix = prefix
    return episode


def _add_prompt(record: Record, agent: AgentRecord, turn: Turn, row: Row) -> None:
    messages = turn.call.messages
    agent.first_messages = [*map(_recorded, messages)]
    items = [item for message in messages for item in message["content"]]
    record.observed.append(content_digest(items))
    if not row.prompt:  # Rewards then take the agent's question for the prompt.
        record.opening = as_parts([item for item in _newest(messages) if isinstance(item, str)])
    if turn.newest.thumbnails:
        record.opening += as_parts(images_in(items)[-len(turn.newest.thumbnails) :])
        record.add_images(turn.newest.thumbnails, turn.newest.segment)


def _add_messages(record: Record, turn: Turn) -> None:
    """What the call has after its last reply. With no reply in it, that is all of it."""
    messages = turn.call.messages
    new = messages[_after_last_reply(messages) :]
    record.messages += map(_recorded, new)
    record.observed.append(content_digest(items := _newest(messages)))
    if count := len(images_in(items)):
        record.add_images(turn.newest.thumbnails[-count:], turn.newest.segment)


def _after_last_reply(messages: list[Message]) -> int:
    return max((n for n, m in enumerate(messages, 1) if m["role"] == "assistant"), default=0)


def _newest(messages: list[Message]) -> list[Any]:
    return [item for m in messages[_after_last_reply(messages) :] for item in m["content"]]


def _recorded(message: Message) -> Message:
    return plain(message | {"content": as_parts(message["content"])})
