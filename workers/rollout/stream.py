"""Keeps the rollout workers full from a supply of requests that is too long to hold at once."""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterator

from rlvlm.episode import Episode, Segment
from rlvlm.settings import Sampling
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.engine import MAX_SEQUENCES, Finished, Request, RolloutEngine
from rlvlm.workers.runtime.client import Call, gather

#: The sequences that are open for each replica. On a GPU it is twice what vLLM runs at once, so
#: that one which ends is replaced from vLLM's own queue.
GPU_SEQUENCES, CPU_SEQUENCES = 2 * MAX_SEQUENCES, 32
#: The prompt tokens that are open for each replica, which bounds the media.
PROMPT_TOKENS = 2**17
#: The engine steps in a tick.
STEPS = 16
#: The ticks that wait in line, so that an engine waits neither for the driver nor for the others.
AHEAD = 2


def room_for(sampling: Sampling, prompt: Segment, has_gpus: bool) -> float:
    """The share of a replica that a prompt takes. Any replica has room for four."""
    sequences = GPU_SEQUENCES if has_gpus else CPU_SEQUENCES
    return min(max(sampling.n / sequences, len(prompt.ids) / PROMPT_TOKENS), 1 / 4)


class RequestStream:
    """Replaces requests as they end.

    Engines advance in ticks of a fixed number of steps. What ended in one tick decides what joins a
    later one, and where, so timing can't change an engine's batches, nor with them its rounding.
    """

    def __init__(self, rollout: RolloutClient, requests: Iterator[Request]) -> None:
        self.rollout, self.requests, self.supervisor = rollout, requests, rollout.supervisor
        self._open: dict[int, Request] = {}
        self._begin()

    def finished(self) -> Generator[tuple[int, list[Episode]], None, None]:
        """Each request's id and episodes, as it ends. Closing it early aborts the rest."""
        self.rollout.drain()
        try:
            while self._admit():
                with self.supervisor.timer.phase(self.rollout.name):
                    finished = self.supervisor.run(self._tick)
                yield from sorted(finished.items())
        finally:
            for worker in set(self._places.values()):
                self.rollout.send(worker, RolloutEngine.abort, set(self._places))

    def _begin(self) -> None:
        self._workers = self.rollout.workers
        #: The worker of each open request that has been sent.
        self._places: dict[int, int] = {}
        self._ticks: deque[list[Call[Finished]]] = deque()
        self._quiet_s = 0.0

    def _admit(self) -> bool:
        """Takes requests while there is room, and says whether any are open."""
        used = sum(map(self._room, self._open.values()))
        # Half at a time, so that engines start while the data workers prepare the rest.
        limit = min(len(self._workers), used + len(self._workers) / 2)
        while used < limit and (request := next(self.requests, None)):
            self._open[request.id] = request
            used += self._room(request)
        return bool(self._open)

    def _room(self, request: Request) -> float:
        return room_for(request.sampling, request.prompt, self.supervisor.placement.has_gpus)

    def _tick(self) -> Finished:
        if self._workers is not self.rollout.workers:  # They were replaced, and start again.
            self._begin()
        self.rollout.wake()
        send, shares = self.rollout.send, enumerate(self._place())
        self._ticks.append([send(i, RolloutEngine.advance_by, new, STEPS) for i, new in shares])
        if len(self._ticks) <= AHEAD:
            return {}
        start = time.monotonic()
        finished = {key: part[key] for part in gather(self._ticks.popleft()) for key in part}
        self._quiet_s = 0 if finished else self._quiet_s + time.monotonic() - start
        if self._quiet_s > self.rollout.timeout_s:
            raise self.rollout.hung()
        for key in finished:
            del self._open[key], self._places[key]
        return finished

    def _place(self) -> list[list[Request]]:
        """Each worker's new requests. One goes to the worker that has the fewest."""
        shares: list[list[Request]] = [[] for _ in self._workers]
        loads = Counter(self._places.values())
        for key, request in self._open.items():
            if key not in self._places:
                worker = self._places[key] = min(range(len(shares)), key=loads.__getitem__)
                loads[worker] += 1
                shares[worker].append(self.rollout.trimmed(request))
        return shares
