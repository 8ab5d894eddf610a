"""What every rollout engine does."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from tensordict import TensorDict

from rlvlm.batch import collate
from rlvlm.errors import TrainingError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings, RolloutSettings, Sampling
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket


@dataclass
class RolloutSetup:
    model: ModelSettings
    rollout: RolloutSettings
    dtype: torch.dtype
    #: The most tokens in a prompt and a completion together.
    longest: int
    #: The most images and videos in one prompt.
    media_limits: dict[str, int] = field(default_factory=dict)
    #: Whether it takes turns on its GPUs with the training workers.
    shares_gpu: bool = False


@dataclass
class Completion:
    #: With the end token, if one was sampled.
    ids: list[int]
    log_probs: list[float]
    truncated: bool


class RolloutEngine(ABC):
    """Its weights count as loaded only after the first sync."""

    def __init__(self, setup: RolloutSetup) -> None:
        self.spec = ModelSpec(setup.model)
        self._awaited: set[str] = set()

    def generate(self, batch: TensorDict, sampling: Sampling) -> TensorDict:
        """Only the new fields. Each row of `batch` brings its own `seed`."""
        return collate([_fields(group) for group in self._sample(batch, sampling)])

    def begin_sync(self) -> None:
        self._awaited = set(self.spec.skeleton.state_dict())

    def load_bucket(self, *buckets: Bucket) -> None:
        """One bucket: a bucket for all of this engine's GPUs, or one for each."""
        names = {name for tied, _, _ in buckets[0].labels for name in tied}
        if unknown := sorted(names - self._awaited):
            raise TrainingError(f"The weight sync sent an unknown or repeated name: {unknown[0]}.")
        self._awaited -= names
        self._load(buckets)

    def finish_sync(self) -> None:
        if missing := sorted(self._awaited):
            raise TrainingError(f"The weight sync left out {len(missing)}, such as {missing[0]}.")

    @abstractmethod
    def hold(self, parts: Collection[str]) -> None:
        """Keeps these of `weights` and `cache` on the GPU. Giving up either may lose both."""

    @abstractmethod
    def connect(self, member: Member) -> None:
        """Joins the sync's broadcast. Its GPUs take the ranks from `member.rank` on."""

    @abstractmethod
    def _sample(self, batch: TensorDict, sampling: Sampling) -> list[list[Completion]]: ...

    @abstractmethod
    def _load(self, buckets: Sequence[Bucket]) -> None: ...


def _fields(group: list[Completion]) -> dict[str, torch.Tensor]:
    ids = torch.tensor([token for completion in group for token in completion.ids])
    return {
        "completion_ids": ids,
        "loss_mask": torch.ones_like(ids, dtype=torch.bool),
        "rollout_log_probs": torch.tensor([value for c in group for value in c.log_probs]),
        "completion_lengths": torch.tensor([len(completion.ids) for completion in group]),
        "truncated": torch.tensor([completion.truncated for completion in group]),
    }
