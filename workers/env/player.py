"""Keeps many episodes going at once, between the rollout, the data workers and environments."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rlvlm.chat.observations import Encoded, ObservationEncoder
from rlvlm.episode import Episode
from rlvlm.settings import Settings
from rlvlm.workers.data.client import DataClient
from rlvlm.workers.data.engine import attach_media
from rlvlm.workers.env.pool import Environments
from rlvlm.workers.env.tasks import Slots, Tasks, until
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.runtime.client import Call, answered, give_up

#: How long one kind of news may go unnoticed while the driver waits for another.
POLL_S = 0.01


class Player:
    def __init__(
        self,
        env: Environments,
        rollout: RolloutClient,
        data: DataClient,
        settings: Settings,
    ) -> None:
        self.env, self.rollout, self.settings = env, rollout, settings
        self.supervisor = rollout.supervisor
        self.tasks, self.slots = Tasks(), Slots(settings.env.concurrency)
        self.numbers = itertools.count()
        self._data = data
        self._new: list[Request] = []
        self._turns: dict[int, Future[Episode]] = {}
        self._encodings: dict[Call[Any], Future[Any]] = {}
        self._oldest: Call[Any] | None = None
        self._waited_s = self._show_at = 0.0

    async def sample(self, request: Request) -> Episode:
        self._new.append(request)
        self._turns[request.id] = future = Future[Episode]()
        try:
            return await until(future)
        finally:
            if self._turns.pop(request.id, None):  # Its episode was abandoned.
                self._new = [other for other in self._new if other is not request]
                self.rollout.abort({request.id})

    async def encode(self, method: Callable[..., Any], *args: Any) -> Any:
        """A method of `ObservationEncoder`, in a data worker. The media stays in Ray's store."""
        reads_files = method is not ObservationEncoder.following
        made, *media = self._data.observe(reads_files, method, *args)
        self._encodings[made] = future = Future[Any]()
        if isinstance(result := await until(future), Encoded) and (
            result.segment.positions is not None
        ):
            attach_media(result.segment, [call.ref for call in media])
        return result

    def advance(self) -> None:
        """Moves on each episode that can, after a moment's wait for one."""
        self.tasks.run()
        new, self._new = self._new, []
        for key, (turn,) in self.rollout.exchange(new, self._turns, POLL_S).items():
            self._turns.pop(key).set_result(turn)
        self._collect()
        if time.monotonic() > self._show_at:
            self._show_at = time.monotonic() + 1
            self.env.show_printed()

    def close(self) -> None:
        self._turns.clear()  # The workers may be gone.
        for task in [*self.tasks.live]:
            self.tasks.cancel(task)

    def _collect(self) -> None:
        sampling = len(self._turns) > len(self._new)
        for call in answered([*self._encodings], 0 if sampling else POLL_S):
            result = call.result()  # If it fails as side work, it must be there to fail again.
            self._encodings.pop(call).set_result(result)
        self.tasks.run(0 if sampling or self._encodings else POLL_S)
        for call in self._encodings:  # Only the oldest.
            self._waited_s = (self._waited_s + POLL_S) * (call is self._oldest)
            self._oldest = call
            if self._waited_s > self._data.timeout_s:
                give_up([call])
            break
