"""Engines that sleep for as long as real ones took, so that two cores can show their overlap."""

import json
import os
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from rlvlm.algorithm.objective import SUMS
from rlvlm.packing import Packing, tokens_fed
from rlvlm.workers.rollout.engine import Finished, Request, RolloutEngine
from rlvlm.workers.sync.kept import EVERYTHING, SyncPlan
from rlvlm.workers.training.engine import TrainingSetup

#: It holds the `Times`, as JSON.
VARIABLE = "RLVLM_BENCHMARK_TIMES"
SHORT, LONG = 16, 160


class Times(NamedTuple):
    """In seconds."""

    prefill: float
    #: A decoding step, and what each of its sequences adds.
    step: float
    sequence: float
    #: For each token that is fed.
    reference: float
    update: float
    sync: float

    @classmethod
    def given(cls) -> "Times":
        return cls(*json.loads(os.environ[VARIABLE]))


def lengths(row: int) -> list[int]:
    """One completion in 16 is ten times as long as the rest."""
    return [SHORT if row % 2 else LONG] + [SHORT] * 7


class Rollout(RolloutEngine):
    def submit(self, request: Request) -> None:
        time.sleep(Times.given().prefill)
        self.running[request.id] = [lengths(request.row), 0, self.version]

    def step(self) -> Finished:
        times, finished = Times.given(), {}
        live = sum(length > done for own, done, _ in self.running.values() for length in own)
        time.sleep(times.step + times.sequence * live)
        for key, state in [*self.running.items()]:
            state[1] += 1
            if state[1] == max(state[0]):
                own, _, version = self.running.pop(key)
                finished[key] = [
                    self._episode([9] * n, False, rollout_log_probs=[0.0] * n) for n in own
                ]
                for episode in finished[key]:
                    episode.segments[0].version = version
        return finished

    def abort(self, ids: Collection[int]) -> None:
        self.running = {key: own for key, own in self.running.items() if key not in ids}

    def begin_sync(self, version: int, plan: SyncPlan = EVERYTHING) -> None:
        nothing = SyncPlan(frozenset(self.spec.skeleton.state_dict()), is_first=False)
        super().begin_sync(version, nothing)

    def hold(self, parts: Collection[str]) -> None:
        """It has nothing to offload, to connect or to load."""

    def connect(self, member: Any) -> None: ...

    def _load(self, buckets: Sequence[Any]) -> None: ...


class Training:
    def __init__(self, setup: TrainingSetup) -> None:
        self.times = Times.given()

    def describe(self) -> tuple[int, Packing, list[str]]:
        return 0, Packing(8192), []

    def log_probs(self, batch: TensorDict, *_: Any) -> torch.Tensor:
        time.sleep(self.times.reference * tokens_fed(batch, True))
        return torch.zeros(len(batch["completion_ids"].values()))

    def forward_backward(self, batch: TensorDict, *_: Any) -> dict[str, float]:
        time.sleep(self.times.update * tokens_fed(batch, True))
        return dict.fromkeys((*SUMS, "forward_tokens", "rerouted", "replayed", "images"), 0.0) | {
            "tokens": 1.0
        }

    def optim_step(self, *_: Any) -> dict[str, float]:
        return dict.fromkeys(("grad_norm", "skipped", "memory"), 0.0)

    def begin_export(self, *_: Any) -> None:
        time.sleep(self.times.sync)

    def sync_plan(self) -> SyncPlan:
        return EVERYTHING

    def next_bucket(self) -> tuple[None, bool]:
        return None, False

    def end_export(self) -> None: ...

    def save_model(self, *_: Any) -> None: ...
