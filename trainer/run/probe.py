"""Measures the mismatch on a few fresh tokens, where a step's own samples are too old to tell."""

from dataclasses import replace

from tensordict import TensorDict

from rlvlm.batch import collate
from rlvlm.episode import Group
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.training.client import TrainingClient

FEWEST_PROMPTS, SAMPLES, TOKENS = 2, 4, 16


def mismatch_of(actor: TrainingClient, batch: TensorDict) -> float:
    gaps = actor.log_probs(batch) - batch["rollout_log_probs"].values()
    return float(gaps[batch["sampled"].values()].abs().mean())


class Probe:
    """Samples with the weights that the rollout holds now, which should be the actor's."""

    def __init__(self, settings: Settings, data: Dataset, roles: Roles) -> None:
        self.data, self.roles, self.seed = data, roles, settings.trainer.seed
        tokens = min(TOKENS, settings.rollout.max_tokens)
        self.sampling = replace(settings.rollout.train_sampling, n=SAMPLES, max_tokens=tokens)
        self._count = 0

    def mismatch(self, groups: list[Group]) -> float:
        """On the first rows of `groups`, with a prompt for each replica."""
        rollout, fresh = self.roles.rollout, self._prompts(groups)
        requests = [
            Request(group.prompt, self.sampling, group.seed, group.row, routes_from=0, urgent=True)
            for group in fresh
        ]
        left = {request.id: group for request, group in zip(requests, fresh, strict=True)}
        try:
            rollout.submit(requests)
            while left:
                rollout.wait()
                for key, episodes in rollout.take(left).items():
                    left.pop(key).episodes = episodes
        finally:
            rollout.abort(set(left))
        return mismatch_of(self.roles.actor, collate(fresh))

    def _prompts(self, groups: list[Group]) -> list[Group]:
        """They are made again, since an environment may have cut a group's own prompt short."""
        count = max(FEWEST_PROMPTS, len(self.roles.rollout.workers))
        order = [(0, groups[index % len(groups)].row) for index in range(count)]
        self._count += 1
        return PromptStream(self.data, order, self.roles, count, self.seed).take(
            "probe", self._count
        )
