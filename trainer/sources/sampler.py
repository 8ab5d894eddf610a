"""Gives each step its scored groups: dynamic sampling, and the rollout that runs ahead."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from tensordict import TensorDict

from rlvlm.algorithm.updates import constant_groups
from rlvlm.batch import join, take
from rlvlm.data.order import row_order
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.team import Team

Timing = Callable[[str], AbstractContextManager[None]]


class Sampler:
    def __init__(
        self, settings: Settings, inputs: Inputs, team: Team, timing: Timing, position: int
    ) -> None:
        self.settings, self.rewards, self.team, self.timing = settings, inputs.rewards, team, timing
        trainer, self.data = settings.trainer, inputs.data["data.train"]
        epochs = None if trainer.steps else trainer.epochs or 1
        seed = trainer.seed if settings.data.shuffle else None
        order = row_order(len(self.data.rows), epochs, seed)
        size = trainer.prompts_per_step
        self.prompts = PromptStream(self.data, order, team.preparers, size, position)
        #: How far the groups handed out have come in the order of rows.
        self.position = position
        self._running: Callable[[], TensorDict] | None = None
        self._ahead: TensorDict | None = None

    def groups(self, step: int) -> tuple[TensorDict, dict[str, float]]:
        metrics: dict[str, float] = {"rollout/staleness": int(self._ahead is not None)}
        batch = self._scored(step, 0)
        if self.settings.algorithm.dynamic_sampling_rounds:
            batch = self._informative(batch, step, metrics)
        self.position = self.prompts.position
        return batch, metrics | {"data/skipped_rows": len(self.data.bad)}

    def run_ahead(self, step: int) -> None:
        """Starts a later step's rollout on today's weights. `wait` must come before a sync."""
        if not self.prompts.exhausted():
            self._running = self._start(step, 0)

    def wait(self) -> None:
        if self._running:
            with self.timing("rollout"):
                self._ahead, self._running = self._running(), None

    def exhausted(self) -> bool:
        return self._ahead is None and self.prompts.exhausted()

    def _start(self, step: int, attempt: int) -> Callable[[], TensorDict]:
        with self.timing("data"):
            prompts = self.prompts.take(self.settings.trainer.seed, step, attempt)
        with self.timing("rollout"):
            return self.team.start_generating(prompts, self.settings.rollout.train_sampling)

    def _scored(self, step: int, attempt: int) -> TensorDict:
        if self._ahead is None:
            self._running = self._start(step, attempt)
            self.wait()
        batch, self._ahead = self._ahead, None
        with self.timing("reward"):
            return self.rewards.score(batch)

    def _informative(self, batch: TensorDict, step: int, metrics: dict[str, float]) -> TensorDict:
        """DAPO's dynamic sampling. If the rounds run out, constant groups fill the batch."""
        size, rounds = len(batch), self.settings.algorithm.dynamic_sampling_rounds
        # The groups that are kept have a reward near the middle, whatever the model has learnt.
        rewards = [batch["rewards"]]
        while constant_groups(batch).any() and len(rewards) <= rounds and not self.exhausted():
            fresh = self._scored(step, len(rewards))
            rewards.append(fresh["rewards"])
            both = join([batch, fresh])
            batch = take(both, constant_groups(both).argsort(stable=True)[:size].tolist())
        metrics["sampling/extra_rounds"] = len(rewards) - 1
        metrics["sampling/reward_mean"] = float(torch.cat(rewards).nanmean())
        return batch
