"""Keeps the requests to one server within what it accepts."""

import asyncio
import heapq
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

#: The pause after a refusal that names none. It triples while the refusals go on, so that six
#: pauses outlast a limit per minute. A pause that the server names doubles.
_PAUSE_S = 0.25
_LONGEST_GROWN_S = 32.0
#: A server that asks for a longer pause has run out of quota.
_LONGEST_PAUSE_S = 300.0
#: Each answer allows this many more requests in flight.
_GROWTH = 0.25


class Throttle:
    """There is no limit until the server refuses a request for being one too many.

    Then all requests pause, and afterwards only as many are in flight as the server had accepted.
    """

    def __init__(self) -> None:
        self._allowed, self._in_flight = math.inf, 0
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._answered_at = self._paused_at = self._paused_until = -math.inf
        #: The pauses since the last answer.
        self._pauses = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def busy_until(self) -> float:
        """Up to this time, the server was answering other requests or had asked for a pause."""
        return max(self._answered_at, self._paused_until)

    @asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        """Lower numbers go first, so a refused request keeps its place."""
        admitted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (number, admitted))
        self._admit()
        try:
            await admitted
            yield
        finally:
            if not admitted.cancelled():
                self._in_flight -= 1
            # Not at once: the caller may be about to ask again with the same number.
            asyncio.get_running_loop().call_soon(self._admit)

    def answered(self) -> None:
        self._answered_at, self._pauses = time.monotonic(), 0
        self._allowed += _GROWTH

    def refused(self, sent_at: float, retry_after: float | None, most_pauses: int) -> bool:
        """Takes a refusal, during that request's turn. Gives whether to ask again.

        Once `most_pauses` in a row have not helped, each request gets one try and no pause, so a
        server that never relents fails the whole queue in bounded time.
        """
        now, pause = time.monotonic(), retry_after or _PAUSE_S
        if pause > _LONGEST_PAUSE_S:
            return False
        is_first_of_its_wave = sent_at >= self._paused_at
        if is_first_of_its_wave:
            if self._pauses >= most_pauses:
                return False
            grown = pause * (2 if retry_after else 3) ** self._pauses
            pause = max(pause, min(grown, _LONGEST_GROWN_S))
            self._paused_at = now
            self._pauses += 1
        self._allowed = max(1, min(self._allowed, self._in_flight - 1))
        self._paused_until = max(self._paused_until, now + pause)
        return True

    def _admit(self) -> None:
        if self._waiting and (left := self._paused_until - time.monotonic()) > 0:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(left, self._admit)
            return
        while self._waiting and self._in_flight + 1 <= self._allowed:
            _, admitted = heapq.heappop(self._waiting)
            if not admitted.cancelled():
                self._in_flight += 1
                admitted.set_result(None)
