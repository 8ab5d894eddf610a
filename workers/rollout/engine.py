"""What every rollout engine does."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rlvlm.batch import TOKEN_FIELDS, require_declared
from rlvlm.episode import Episode, Routes, Segment
from rlvlm.errors import TrainingError
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import ngram_tables, table_parts
from rlvlm.settings import ModelSettings, RolloutSettings, Sampling
from rlvlm.workers.runtime.allocator import keep_freed_memory
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket
from rlvlm.workers.sync.kept import ADAPTER, EVERYTHING, SyncPlan

#: The most decoding steps in one call. The next call may bring a request, an abort or new weights.
STEPS_PER_CALL = 16
#: The same, where an episode's next turn or new weights may come at any moment.
FEW_STEPS_PER_CALL = 4
#: The most that vLLM runs at once, as by its own defaults: on a large GPU, and on any other.
MAX_SEQUENCES, FEWER_SEQUENCES = 1024, 256
#: The tokens in a block of vLLM's cache on a CPU. Samples share their prompt in whole blocks.
CPU_BLOCK = 32


@dataclass
class RolloutSetup:
    model: ModelSettings
    rollout: RolloutSettings
    dtype: torch.dtype
    #: The most tokens in a prompt and a completion together.
    longest: int
    #: The most images and videos in one sequence.
    media_limits: dict[str, int] = field(default_factory=dict)
    #: Whether it takes turns on its GPUs with the training workers.
    shares_gpu: bool = False
    #: Whether episodes have several turns, so that their media comes again.
    multi_turn: bool = False
    #: Whether it reports the experts that each token went to, for the actor to replay.
    keeps_routes: bool = False
    #: Whether it samples during the updates, and takes new weights between two of its steps.
    runs_ahead: bool = False
    #: Whether its tower is frozen, so that training can use the features that it made.
    keeps_features: bool = False
    #: The most tokens that training's requests hold at once.
    open_tokens: int = 2**31

    @property
    def gpu_memory_share(self) -> float:
        return self.rollout.gpu_memory_share or (0.7 if self.shares_gpu else 0.9)

    @property
    def feature_cache_bytes(self) -> int:
        """Only an episode's turns bring an image again."""
        return int(self.rollout.feature_cache_gib * 2**30) if self.multi_turn else 0


@dataclass
class SamplingWithStops(Sampling):
    #: More stop strings, in which a backslash and an n are not a line break.
    exact_stops: tuple[str, ...] = ()

    @property
    def stop_strings(self) -> list[str]:
        return [*super().stop_strings, *self.exact_stops]


class EpisodeKey(NamedTuple):
    """Numbers that name an episode."""

    group: int
    episode: int


@dataclass
class Request:
    """Asks for `sampling.n` continuations of a prompt."""

    prompt: Segment
    sampling: Sampling
    seed: int
    #: The data's row, for error messages.
    row: int
    #: What a turn of an episode sees after the prompt.
    earlier: Sequence[Segment] = ()
    #: Set for a turn of an episode. An engine's cache holds what an episode's turns share.
    episode: EpisodeKey | None = None
    #: Whether its episodes may be trained on, so that their routes and features are wanted.
    for_training: bool = False
    #: The first token of the context whose routes are wanted, from an engine that keeps them.
    routes_from: int = 0
    #: The segments of the context whose features are wanted, by their places in it.
    features_of: tuple[int, ...] = ()
    #: Whether it goes before the requests that wait for room, since the actor waits for it.
    urgent: bool = False
    #: The replica that must run it, modulo their number. None is the one with the least work.
    replica: int | None = None
    id: int = field(default_factory=itertools.count().__next__)

    @property
    def context(self) -> list[Segment]:
        return [self.prompt, *self.earlier]


#: The episodes of requests that have ended, by their ids.
Finished = dict[int, list[Episode]]
#: A request's id, and the place of a segment in its context.
FeatureKey = tuple[int, int]


class RolloutEngine(ABC):
    """Requests start and end independently. The first must come after a weight sync."""

    def __init__(self, setup: RolloutSetup) -> None:
        self.spec = ModelSpec(setup.model)
        if local_device().type == "cpu":
            keep_freed_memory()
        self.version = 0
        is_interrupted_often = setup.runs_ahead or setup.multi_turn
        self._steps_per_call = FEW_STEPS_PER_CALL if is_interrupted_often else STEPS_PER_CALL
        #: What the engine keeps for each request that has not ended, by its id.
        self.running: dict[int, Any] = {}
        #: The weights that a sync has yet to bring. None between syncs.
        self._awaited: set[str] | None = None
        self._keeps_routes = setup.keeps_routes
        #: For requests that have ended. An engine may leave any out: the actor has a tower too.
        self._features: dict[FeatureKey, np.ndarray] = {}

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    @abstractmethod
    def step(self) -> Finished:
        """Runs the model once."""

    @abstractmethod
    def abort(self, ids: Collection[int]) -> None:
        """Ids that are not running are ignored."""

    def advance(self, new: Sequence[Request] = ()) -> Finished:
        """Takes the new requests, and steps until one ends or a few steps are done.

        It counts steps, not seconds, so that no clock decides which requests share a batch.
        """
        for request in new:
            self.submit(request)
        for _ in range(self._steps_per_call):
            if self.running and (finished := self.step()):
                return finished
        return {}

    def advance_with_features(
        self, new: Sequence[Request] = ()
    ) -> tuple[tuple[Finished, list[FeatureKey]], dict[FeatureKey, np.ndarray]]:
        """The second result is apart, so that the driver can pass it on without fetching it."""
        finished = self.advance(new)
        features, self._features = self._features, {}
        return (finished, [*features]), features

    def begin_sync(self, version: int, plan: SyncPlan = EVERYTHING) -> None:
        """Running requests keep their caches."""
        self.version, skeleton = version, self.spec.skeleton
        names = set(skeleton.state_dict()) - plan.skipped
        for name, table in ngram_tables(skeleton).items():
            if name in names:
                names = names - {name} | {*table_parts(name, len(table.weight), self.spec.config)}
        self._awaited = names | {name + ADAPTER for name in plan.adapted}

    def load_bucket(self, *buckets: Bucket) -> None:
        """The same weights, in one bucket for all of this engine's GPUs or in one for each."""
        assert self._awaited is not None
        names = {name for tied, _, _ in buckets[0].labels for name in tied}
        if unknown := sorted(names - self._awaited):
            raise TrainingError(f"The weight sync sent an unknown or repeated name: {unknown[0]}.")
        self._awaited -= names
        self._load(buckets)

    def finish_sync(self) -> None:
        if missing := sorted(self._awaited or ()):
            raise TrainingError(f"The weight sync left out {len(missing)}, such as {missing[0]}.")
        self._awaited = None

    @abstractmethod
    def hold(self, parts: Collection[str]) -> None:
        """Keeps these of `weights` and `cache` on the GPU. vLLM offloads both or neither."""

    @abstractmethod
    def connect(self, member: Member) -> None:
        """Joins the sync's broadcast. This engine's GPUs take the ranks from `member.rank` on."""

    @abstractmethod
    def _load(self, buckets: Sequence[Bucket]) -> None: ...

    def _episode(self, ids: list[int], truncated: bool, **values: list[float]) -> Episode:
        """`ids` include the end token, if one was sampled. `values` are per-token fields."""
        require_declared(values)
        arrays = {k: torch.tensor(values[k], dtype=TOKEN_FIELDS[k].dtype).numpy() for k in values}
        turn = Segment(np.array(ids, np.int32), self.spec.decode(ids), True, arrays, self.version)
        return Episode([turn], truncated)

    def _wants_routes(self, request: Request) -> bool:
        return self._keeps_routes and request.for_training

    def _add_routes(
        self, request: Request, episodes: list[Episode], fed: Iterable[np.ndarray]
    ) -> None:
        """`fed` has each sample's experts (tokens, MoE layers, k), up to its last token but one.

        They may begin before `routes_from`. Only the first sample keeps the context's.
        """
        wanted, context = request.routes_from, sum(len(s.ids) for s in request.context)
        for episode, experts in zip(episodes, fed, strict=True):
            start = context + len(episode.id_array) - 1 - len(experts)
            if not 0 <= start <= wanted:
                raise TrainingError(f"The rollout lacks the routes of some of row {request.row}.")
            episode.routes = [Routes(start, experts.astype(np.int16, copy=False)).since(wanted)]
            wanted = context
