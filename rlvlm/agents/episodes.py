"""One episode, as the endpoint sees it: its calls, their retries, and what the agent received."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_128_digest

from rlvlm.agents.calls import CONTEXT_TOO_LONG, ChatCall, Refusal, Reply, Traffic
from rlvlm.agents.images import ImageCache, ImageFile
from rlvlm.agents.messages import ImageUrl
from rlvlm.agents.responses import Completion, new_head
from rlvlm.errors import TrainingError

#: An agent whose calls are refused so often in a row is stuck in a loop.
MOST_REFUSALS = 100
EXPIRED = (
    "This key is not that of an episode under way. A key works only for its own episode, so "
    "don't keep a client from one episode for the next."
)


@dataclass
class Exchange:
    """A call, which one request or several may wait for."""

    number: int
    head: dict[str, Any]
    #: Held until it is answered, so that a data worker can still read them.
    images: list[ImageFile]
    #: Set once the call is known to be good, though its reply may still take long.
    accepted: asyncio.Event = field(default_factory=asyncio.Event)
    answer: asyncio.Future[Completion | Refusal] = field(default_factory=asyncio.Future)
    waiting_requests: int = 0

    def settle(self, answer: Reply | Refusal) -> None:
        if not self.answer.done():
            result = Completion(answer, self.head) if isinstance(answer, Reply) else answer
            self.answer.set_result(result)
        self.accepted.set()
        self.images = []


class ServedEpisode:
    def __init__(self, images: ImageCache, most_images: int) -> None:
        self._images, self._most_images = images, most_images
        #: For the driver: each call, and a Refusal or an error if the episode can't go on.
        self.events: asyncio.Queue[ChatCall | Exception | None] = asyncio.Queue()
        self.exchanges: list[Exchange] = []
        self.traffic = Traffic()
        #: How many of its requests are having their images fetched or stored.
        self.storing = 0
        self._by_content: dict[bytes, list[Exchange]] = {}
        self._refusals_in_a_row, self._calls_at_refusal, self._is_closed = 0, 0, False

    async def exchange_for(self, call: ChatCall, model: str, is_retry: bool) -> Exchange:
        """That of an equal call, if this repeats it, or else a new one for the driver to answer.

        A client that got its reply and asks again wants another, unless it says that it retries.
        """
        images = await self._load_images(call)
        if self._is_closed:
            raise Refusal(EXPIRED, code="invalid_api_key", status=401)
        equal = self._by_content.setdefault(xxh3_128_digest(ascii(call).encode()), [])
        unanswered = [one for one in equal if one.number not in self.traffic.delivered]
        if abandoned := [one for one in unanswered if not one.waiting_requests]:
            return abandoned[0]
        if is_retry and equal:
            return (unanswered or equal)[-1]
        call.number = len(self.exchanges)
        self.exchanges.append(exchange := Exchange(call.number, new_head(model), images))
        equal.append(exchange)
        self.events.put_nowait(call)
        return exchange

    def note_delivery(self, exchange: Exchange) -> None:
        self.traffic.delivered.add(exchange.number)
        self._refusals_in_a_row = 0
        if exchange.number >= self._calls_at_refusal:  # Not for a subagent's slower, earlier call.
            self.traffic.last_refusal, self.traffic.was_cut_off = None, False

    def note_refusal(self, refusal: Refusal, is_cut_off: bool = False) -> None:
        refusal = Refusal(*refusal.args)  # Its traceback would keep the request's body in memory.
        last = self.traffic.last_refusal
        if not (self.traffic.was_cut_off and last and last.args == refusal.args):  # Its retry.
            self.traffic.refused_calls += 1
        self.traffic.refusals.setdefault(refusal.code, refusal)
        self.traffic.last_refusal, self.traffic.was_cut_off = refusal, is_cut_off
        self._calls_at_refusal = len(self.exchanges)
        self._refusals_in_a_row += 1
        if self._refusals_in_a_row == MOST_REFUSALS:
            self.events.put_nowait(refusal)

    def close(self) -> None:
        self._is_closed = True
        for exchange in self.exchanges:
            exchange.settle(Refusal(EXPIRED, code="invalid_api_key", status=401))
        self.events.put_nowait(None)

    async def _load_images(self, call: ChatCall) -> list[ImageFile]:
        """Puts a `StoredImage` in the place of each of the call's URLs."""
        places = [
            (message["content"], number, item)
            for message in call.messages
            for number, item in enumerate(message["content"])
            if isinstance(item, ImageUrl)
        ]
        if len(places) > self._most_images:
            message = (
                f"The call has {len(places)} images, over the {self._most_images} that "
                "env.max_images and the row's own allow."
            )
            raise Refusal(message, "messages", CONTEXT_TOO_LONG)
        files = []
        self.storing += 1
        try:
            for content, number, image in places:
                files.append(await self._images.get(image.url, image.param))
                content[number] = files[-1].stored
        except TrainingError as error:  # The disk is full, which must stop the run.
            self.events.put_nowait(error)
            raise Refusal(str(error), code="server_error", status=500) from None
        finally:
            self.storing -= 1
        return files
