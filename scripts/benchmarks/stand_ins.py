"""Workers that answer at once with data of a real size, and two ways to call them."""

import pickle
from collections import defaultdict, deque
from collections.abc import Generator
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlvlm.algorithm.objective import SUMS
from rlvlm.episode import Episode, Group, Segment
from rlvlm.packing import Packing
from rlvlm.workers.rollout.replica import NewRequests
from rlvlm.workers.sync.kept import EVERYTHING, SyncPlan
from rlvlm.workers.training.client import RankRows

N, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 512, 2000


class StandIn:
    """Plays every worker of every role."""

    def __init__(self) -> None:
        self.requests: dict[int, deque[int]] = defaultdict(deque)
        rng = np.random.default_rng(0)

        def segment(tokens: int, **fields: Any) -> Segment:
            return Segment(rng.integers(150_000, size=tokens, dtype="i"), "the " * tokens, **fields)

        def episode() -> Episode:
            values = {"rollout_log_probs": np.zeros(COMPLETION_TOKENS, np.float32)}
            return Episode([segment(COMPLETION_TOKENS, sampled=True, values=values)])

        self.prompt = segment(PROMPT_TOKENS, positions=np.arange(PROMPT_TOKENS)[:, None])
        self.episodes = [episode() for _ in range(N)]

    def answer(self, address: tuple[int, str], *args: Any) -> Any:
        worker, name = address
        return getattr(self, name)(worker, *args) if hasattr(self, name) else True

    def describe(self, worker: int) -> tuple[int, Packing, list[str]]:
        return worker, Packing(16384), []

    def prepare(self, worker: int, row: Any) -> tuple[Group, None]:
        return Group(row.index, self.prompt, row.prompt, row.columns), None

    def advance(self, worker: int, new: NewRequests) -> dict[int, Any]:
        """One request ends in each call, which is the most work for the driver."""
        (waiting := self.requests[worker]).extend(fields["id"] for fields, _ in new.requests)
        return {waiting.popleft(): self.episodes} if waiting else {}

    def log_probs(self, worker: int, part: RankRows, *_: Any) -> np.ndarray:
        return np.zeros(sum(len(row["completion_ids"]) for row in part.rows), np.float32)

    def forward_backward(self, *_: Any) -> dict[str, float]:
        return dict.fromkeys((*SUMS, "forward_tokens", "replayed", "images"), 0.0) | {"tokens": 1.0}

    def optim_step(self, *_: Any) -> dict[str, float]:
        return dict.fromkeys(("grad_norm", "skipped", "memory"), 0.0)

    def sync_plan(self, worker: int) -> SyncPlan:
        return EVERYTHING

    def next_bucket(self, worker: int) -> tuple[None, bool]:
        return None, False


class Pickled:
    """A result that the driver has yet to fetch."""

    def __init__(self, value: Any) -> None:
        self.data = pickle.dumps(value, 5)

    def __await__(self) -> Generator[None, None, Any]:
        yield  # The loop's other tasks go first, as they would while a worker answers.
        return pickle.loads(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()  # Like Ray's references, it travels without its data.


class InProcess:
    """Stands in for the StandIn's Ray actor. Arguments and results are still pickled."""

    def __init__(self, stand_in: StandIn, num_returns: int = 1) -> None:
        self.answer, self.stand_in, self.count = self, stand_in, num_returns

    def options(self, num_returns: int) -> "InProcess":
        return InProcess(self.stand_in, num_returns)

    def remote(self, *args: Any) -> Any:
        pickle.dumps(args, 5)
        result = self.stand_in.answer(*args)
        return Pickled(result) if self.count == 1 else [*map(Pickled, result)]


class Handle:
    """One worker's Ray handle."""

    def __init__(self, actor: Any, worker: int) -> None:
        self.actor, self.worker = actor, worker

    def __getattr__(self, name: str) -> Any:
        def bound(method: Any) -> SimpleNamespace:
            def remote(*args: Any) -> Any:
                """With as many arguments as a real call, since Ray pickles each by itself."""
                its_name, *rest = args if name == "call" else (name, *args)
                return method.remote((self.worker, its_name), *rest)

            return SimpleNamespace(remote=remote)

        method = bound(self.actor.answer)
        method.options = lambda **options: bound(self.actor.answer.options(**options))
        return method
