"""What each turn of an episode sees: its whole conversation, or what is left after forgetting.

A context is a prompt, and then replies and the messages between them in turn, each as a segment.
A reply that is unchanged keeps the ids that were sampled. Nothing else is encoded twice.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rlvlm.chat.conversation import Message
from rlvlm.chat.observations import Encoded
from rlvlm.env.context import RowPart
from rlvlm.env.stored_images import StoredImage, StoredObservation, images_in
from rlvlm.episode import Routes, Segment, shared_segments
from rlvlm.errors import BadRow
from rlvlm.settings import Settings
from rlvlm.trainer.playing.encodings import GroupEncodings, Result

#: An environment's `context`. A message that it leaves unchanged comes back as its number.
Choose = Callable[[list[Message]], Awaitable[list[int | Message]]]


class Context(NamedTuple):
    segments: list[Segment]
    tokens: int
    #: What the chat template has written at the start of the policy's next turn.
    prefix: str

    def followed_by(self, encoded: Encoded) -> "Context":
        segments, tokens = [*self.segments, encoded.segment], len(encoded.segment.ids)
        return Context(segments, self.tokens + tokens, encoded.prefix)

    def routed_tokens(self, earlier: list[Segment], routes: list[Routes]) -> int:
        """How many of its first tokens keep the `routes` that they got as part of `earlier`."""
        if not routes:
            return 0
        kept = self.segments[: shared_segments(self.segments, earlier)]
        return min(routes[-1].end, sum(len(segment.ids) for segment in kept))


EMPTY = Context([], 0, "")


class Conversation:
    """One episode's. Its methods give None for a context that passes a limit, or raise BadRow."""

    def __init__(
        self, encodings: GroupEncodings, settings: Settings, choose: Choose | None
    ) -> None:
        self._encodings, self._settings, self._choose = encodings, settings.env, choose
        ends_in_reply = encodings.row.messages[-1]["role"] == "assistant"
        self._has_prefill = ends_in_reply or bool(settings.data.prefill)
        #: What the template and any prefill wrote at the start of the first turn.
        self._first_prefix = ""
        self._messages: list[Message] = []
        #: How many of them are the prompt's.
        self._prompt_messages = 0
        #: By the `id` of its message: each sampled turn, and the prefix that it followed.
        self._replies: dict[int, tuple[Segment, str]] = {}
        self._images = 0
        #: The last context. Once its turn has been sampled, that is at its end.
        self._seen = EMPTY
        #: The most tokens in a context and its turn.
        self.most_tokens = 0

    async def begin(self, opening: StoredObservation, tokens_after_prompt: int) -> Encoded:
        """Gives the row's prompt, with what `reset` gave in its last turn."""
        *earlier, last = self._encodings.row_messages
        self._messages = [*earlier, last | {"content": [*last["content"], *opening]}]
        self._prompt_messages, self._images = len(self._messages), len(images_in(opening))
        prompt = _unless_refused(await self._encodings.prompt(self._messages, None))
        assert prompt
        self._seen, self._first_prefix = EMPTY.followed_by(prompt), prompt.prefix
        longest = self._encodings.spec.context_length
        self.most_tokens = min(self._seen.tokens + tokens_after_prompt, longest)
        return prompt

    async def first_context(self) -> Context | None:
        return await self._context(self._seen, dropped_before=0)

    def add_reply(self, turn: Segment, message: Message) -> None:
        self._messages.append(message)
        self._replies[id(message)] = turn, self._seen.prefix
        self._seen = self._seen.followed_by(Encoded(turn, []))

    async def encode(self, messages: list[Message]) -> Result:
        """What came after the last reply, as it is before anything is forgotten."""
        images = sum(len(images_in(message["content"])) for message in messages)
        if images > self._settings.max_images:
            return None
        # Its pixels are needed again if a later context may have only a part of it.
        keeps_files = bool(self._choose) or (self._settings.keep_images is not None and images > 1)
        last_id = int(self._seen.segments[-1].ids[-1])
        return await self._encodings.observation(messages, last_id, self.most_tokens, keeps_files)

    async def next_context(self, messages: list[Message], encoded: Encoded) -> Context | None:
        """Adds those messages, which `encode` has given `encoded` for."""
        dropped_before = self._settings.images_to_drop(self._images)
        self._messages += messages
        self._images += sum(len(images_in(message["content"])) for message in messages)
        return await self._context(self._seen.followed_by(encoded), dropped_before)

    async def _context(self, extended: Context, dropped_before: int) -> Context | None:
        """`extended` is the last context with all that has come since."""
        messages, images = self._messages, self._images
        if self._choose:
            chosen = await self._choose(messages)
            messages = [self._messages[m] if isinstance(m, int) else m for m in chosen]
            images = self._count_images(messages)
        dropped = self._settings.images_to_drop(images)
        if images - dropped > self._settings.max_images:
            return None
        context: Context | None = extended
        if self._choose or dropped != dropped_before:
            context = await self._rendered(messages, dropped)
        # One token is kept for the policy, so that no episode ends in an observation.
        if context is None or context.tokens >= self.most_tokens:
            return None
        self._seen = context
        return context

    def _count_images(self, messages: list[Message]) -> int:
        """Those that the environment and the tools gave. It notes any that `context` has made."""
        items = [item for message in messages for item in message["content"]]
        known = {i for message in self._messages for i in images_in(message["content"])}
        self._encodings.images_to_delete += set(images_in(items)) - known
        media = [item for item in items if isinstance(item, RowPart) and item.kind != "text"]
        if len(media) > len(set(media)):
            raise BadRow("it has one of the row's own images or videos twice")
        return len(images_in(items))

    async def _rendered(self, messages: list[Message], dropped: int) -> Context | None:
        end, encodings = self._prompt_length(messages), self._encodings
        replies = [n for n in range(end, len(messages)) if messages[n]["role"] == "assistant"]
        shown = _without_images(messages, dropped, self._settings.dropped_image)
        keeps_prefill = not self._has_prefill or self._starts_with_prefill(messages[end:])
        prompt = _unless_refused(
            await encodings.prompt(shown[:end], self.most_tokens, keeps_prefill)
        )
        if not prompt:
            return None
        context = EMPTY.followed_by(prompt)
        for number, following in zip(replies, [*replies[1:], len(messages)], strict=False):
            context = context.followed_by(await self._reply(messages[number], context.prefix))
            between, last_id = shown[number + 1 : following], int(context.segments[-1].ids[-1])
            result = await encodings.observation(between, last_id, self.most_tokens, True)
            if not (observation := _unless_refused(result)):
                return None
            context = context.followed_by(observation)
        return context

    def _prompt_length(self, messages: list[Message]) -> int:
        """How many come before the first reply. A row's own examples are no replies."""
        roles = [message["role"] for message in messages]
        if roles == [message["role"] for message in self._messages]:
            return self._prompt_messages
        examples = {id(message) for message in self._messages[: self._prompt_messages]}
        replies = (n for n, role in enumerate(roles) if role == "assistant")
        end = next((n for n in replies if id(messages[n]) not in examples), len(messages))
        # A prompt that ended in an example's answer would take it for a prefill.
        while end and roles[end - 1] == "assistant":
            end -= 1
        if "user" not in roles[:end]:
            raise BadRow("it has no user's message before the first reply")
        return end

    def _starts_with_prefill(self, after_prompt: list[Message]) -> bool:
        """Only the first turn has it, and so does a later context that still shows that turn."""
        if not after_prompt:
            return not self._replies
        if id(after_prompt[0]) in self._replies:
            return after_prompt[0] is self._messages[self._prompt_messages]
        texts = (item for item in after_prompt[0]["content"] if isinstance(item, str))
        return "".join(texts).startswith(self._first_prefix)

    async def _reply(self, message: Message, prefix: str) -> Encoded:
        turn, sampled_after = self._replies.get(id(message), (None, None))
        if turn and sampled_after == prefix:
            return Encoded(turn, [])
        encoded = _unless_refused(await self._encodings.reply(message, prefix))
        assert encoded
        return encoded


def _without_images(messages: list[Message], count: int, text: str) -> list[Message]:
    """The oldest `count` that the environment and the tools gave become that text."""
    shown = []
    for message in messages:
        items = []
        for item in message["content"]:
            if count and isinstance(item, StoredImage):
                item, count = text, count - 1
            items.append(item)
        shown.append(message | {"content": items})
    return shown


def _unless_refused(result: Result) -> Encoded | None:
    if isinstance(result, BadRow):
        raise BadRow(str(result))  # A new one, since a group's episodes share the result.
    return result
