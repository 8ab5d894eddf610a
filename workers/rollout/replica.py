"""One rollout worker, as the driver sees it: its requests, and those that wait for it."""

import asyncio
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from rlvlm.episode import Episode, Segment, VisionFeatures
from rlvlm.workers.data.media import fetch_media
from rlvlm.workers.rollout.engine import MAX_SEQUENCES, EpisodeKey, Request, RolloutEngine
from rlvlm.workers.runtime.client import Call
from rlvlm.workers.runtime.supervisor import RoleClient
from rlvlm.workers.runtime.worker import Parcel

#: A second call waits in line at the worker, so that its engine never waits for the driver.
CALLS_IN_FLIGHT = 2
#: The sequences of a stream that a replica has at once. On a GPU it is twice what vLLM runs, so
#: that one which ends is replaced from vLLM's own queue.
GPU_SEQUENCES, CPU_SEQUENCES = 2 * MAX_SEQUENCES, 32
#: The same for their prompts' tokens, which bounds the media.
PROMPT_TOKENS = 2**17
#: A call brings at most this fraction of a replica, so it starts while the rest is prepared.
FRACTION_PER_CALL = 0.5


def fraction_of_replica(samples: int, prompt: Segment, has_gpus: bool) -> float:
    """How much of a replica one prompt of a stream takes. Any replica has room for four."""
    sequences = GPU_SEQUENCES if has_gpus else CPU_SEQUENCES
    return min(max(samples / sequences, len(prompt.ids) / PROMPT_TOKENS), 1 / 4)


class OpenRequest(NamedTuple):
    request: Request
    answer: asyncio.Future[list[Episode]]
    #: How much of a replica it takes up. Only single-turn validation and `eval` set it. With 0, it
    #: never waits for room.
    replica_fraction: float


class _Advance(NamedTuple):
    """A call of `advance` that has not been answered."""

    call: Call[Any]
    new_requests: int
    #: The Ray reference to its features, if the engine keeps them.
    features: Any = None


@dataclass
class NewRequests(Parcel):
    """A worker keeps each episode's last context, so a turn brings only new segments."""

    #: Each request without its context, and that context. A number there is a place in the last.
    requests: list[tuple[dict[str, Any], list[Segment | int]]]
    ended_episodes: list[EpisodeKey]

    def unpack(self, kept: dict[EpisodeKey, list[Segment]]) -> list[Request]:
        for key in self.ended_episodes:
            kept.pop(key, None)
        requests = []
        for fields, sent in self.requests:
            key = fields["episode"]
            context = [kept[key][item] if isinstance(item, int) else item for item in sent]
            if key:
                kept[key] = context
            prompt, *earlier = map(copy, context)  # What is kept holds only references to media.
            requests.append(Request(prompt=prompt, earlier=earlier, **fields))
        fetch_media(vars(segment) for request in requests for segment in request.context)
        return requests


class Replica:
    def __init__(self, client: RoleClient[RolloutEngine], worker: int) -> None:
        self.client, self.worker = client, worker
        #: Whether a stream is under way, which has more requests for it.
        self.expects_more = False
        #: The tokens that its requests may come to.
        self.work = 0
        self._waiting: dict[int, OpenRequest] = {}
        self._running: dict[int, OpenRequest] = {}
        self._calls: deque[_Advance] = deque()
        #: Whether the last call that was answered left a request running.
        self._had_unfinished_requests = False
        #: The last context of each episode, which the worker has too.
        self._contexts_sent: dict[EpisodeKey, list[Segment]] = {}
        self._ended_episodes: list[EpisodeKey] = []
        self._changed = asyncio.Event()

    def add(self, pending: OpenRequest) -> None:
        self._waiting[pending.request.id] = pending
        self.work += work_of(pending.request)
        self._changed.set()

    def abort(self, request: Request) -> None:
        """Does nothing for a request that has ended."""
        if request.id in self._running:
            self.client.send(self.worker, RolloutEngine.abort, {request.id})
        if self._waiting.pop(request.id, None) or self._running.pop(request.id, None):
            self.work -= work_of(request)

    def end_episode(self, key: EpisodeKey) -> None:
        if self._contexts_sent.pop(key, None):
            self._ended_episodes.append(key)

    def expect_more(self, expected: bool) -> None:
        self.expects_more = expected
        self._changed.set()

    def restart(self) -> None:
        """For a new worker, which gets the open requests again."""
        self._waiting, self._running = self._running | self._waiting, {}
        self._calls.clear()
        self._contexts_sent.clear()

    async def drive(self, on_progress: Callable[[], None]) -> None:
        """Keeps the engine stepping, until it is cancelled."""
        while True:
            has_requests = bool(self._waiting or self._running)
            if self._awaits_the_stream() or not (has_requests or self._calls):
                self._changed.clear()
                await self._changed.wait()
            elif has_requests and self._needs_a_call():
                self._send(self._admit())
            elif await self._receive():
                on_progress()

    def _needs_a_call(self) -> bool:
        """Whether to send another `advance` before the next answer.

        A second is queued only if requests wait to be sent, or the last answer left some running.
        """
        has_work_for_a_second = bool(self._waiting) or self._had_unfinished_requests
        return len(self._calls) < (CALLS_IN_FLIGHT if has_work_for_a_second else 1)

    def _awaits_the_stream(self) -> bool:
        """A replica that has room waits for the stream's next requests, and doesn't step without.

        So a request always joins at the same step, and timing can't change an engine's batches,
        nor with them its rounding.
        """
        if not self.expects_more:
            return False
        ready = sum(pending.replica_fraction for pending in self._waiting.values())
        return ready < self._room()

    def _room(self) -> float:
        taken = sum(pending.replica_fraction for pending in self._running.values())
        return min(1 - taken, FRACTION_PER_CALL)

    def _admit(self) -> list[Request]:
        admitted, room = [], self._room() if self._waiting else 0
        for key, pending in [*self._waiting.items()]:
            if room > 0 or not pending.replica_fraction:
                room -= pending.replica_fraction
                self._running[key] = self._waiting.pop(key)
                admitted.append(pending.request)
        return admitted

    def _send(self, requests: list[Request]) -> None:
        parcel = NewRequests([*map(self._packed, requests)], self._ended_episodes)
        self._ended_episodes = []
        if self.client.role.setup.keeps_features:
            method = RolloutEngine.advance_with_features
            call, features = self.client.send_split(self.worker, 2, method, parcel)
            self._calls.append(_Advance(call, len(requests), features.ref))
        else:
            call = self.client.send(self.worker, RolloutEngine.advance, cast(Any, parcel))
            self._calls.append(_Advance(call, len(requests)))

    def _packed(self, request: Request) -> tuple[dict[str, Any], list[Segment | int]]:
        context, places = request.context, {}
        if request.episode:
            last = self._contexts_sent.get(request.episode, ())
            places = {id(segment): place for place, segment in enumerate(last)}
            self._contexts_sent[request.episode] = context
        unused_fields: dict[str, Any] = {"features": None, "for_teacher": None}
        if self.client.role.engine == "vllm":
            unused_fields["media"] = None  # It reads `raw_media`.
        fields = {k: value for k, value in vars(request).items() if k not in ("prompt", "earlier")}
        return fields, [
            places[id(s)] if id(s) in places else replace(s, **unused_fields) for s in context
        ]

    async def _receive(self) -> bool:
        """Takes the oldest call's answer. Gives whether it has ended a request."""
        call, _, features = self._calls[0]
        try:
            finished = await call.result()
        except Exception:
            self._calls.popleft()
            raise
        self._calls.popleft()  # Not before, so that a wait that is cancelled loses nothing.
        if features is not None:
            finished, keys = finished
            for request_id, place in keys:
                if pending := self._running.get(request_id):
                    segment = pending.request.context[place]
                    segment.features = VisionFeatures(features, (request_id, place))
        for request_id, episodes in finished.items():
            if pending := self._running.pop(request_id, None):
                self.work -= work_of(pending.request)
                if not pending.answer.done():
                    pending.answer.set_result(episodes)
        self._had_unfinished_requests = len(self._running) > sum(
            call.new_requests for call in self._calls
        )
        return bool(finished)


def work_of(request: Request) -> int:
    return len(request.prompt.ids) + request.sampling.n * (request.sampling.max_tokens or 0)
