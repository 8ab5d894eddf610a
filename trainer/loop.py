"""The GRPO loop."""

import math
from pathlib import Path

import torch
from tensordict import TensorDict

from rlvlm.algorithm.updates import constant_groups, learning_rate, with_advantages
from rlvlm.batch import join, take
from rlvlm.data.order import row_order
from rlvlm.seeds import derive_seed
from rlvlm.settings import Settings
from rlvlm.trainer.console import progress
from rlvlm.trainer.guards import check_mismatch, check_scored, check_skipped_updates
from rlvlm.trainer.journal import Journal
from rlvlm.trainer.preflight import Inputs
from rlvlm.trainer.prompts import PromptStream
from rlvlm.trainer.run_folder import step_file
from rlvlm.trainer.team import Team
from rlvlm.trainer.validation import validate


class Loop:
    def __init__(self, settings: Settings, inputs: Inputs, team: Team, folder: Path) -> None:
        self.settings, self.inputs, self.team, self.folder = settings, inputs, team, folder
        trainer, data = settings.trainer, inputs.data["data.train"]
        epochs = None if trainer.steps else trainer.epochs or 1
        order = row_order(len(data.rows), epochs, trainer.seed if settings.data.shuffle else None)
        self.prompts = PromptStream(data, order, team.preparers, trainer.prompts_per_step)
        self.journal = Journal(folder)
        self.done = 0
        self.steps = self.expected_steps()

    def run(self) -> None:
        settings, journal = self.settings, self.journal
        if metrics := self.validate():
            journal.write(0, self.steps, metrics)
        with progress("Training", self.steps) as advance:
            while self.done < self.steps:
                with journal.timing("step"):
                    metrics = self.step(self.done + 1)
                self.done += 1
                try:
                    check_mismatch(metrics["mismatch/mean_abs"], settings, self.team.dtype)
                    in_a_row = self.team.actor.most_skipped_in_a_row
                    check_skipped_updates(in_a_row, settings.trainer.max_skipped_updates)
                    check_scored(journal.unscored_steps)
                    self.steps = self.expected_steps()
                    metrics |= self.validate()
                finally:
                    journal.write(self.done, self.steps, metrics)
                advance(note=f"(reward {metrics['reward/mean']:.3f})", total=self.steps)

    def step(self, step: int) -> dict[str, float]:
        settings, team, timing = self.settings, self.team, self.journal.timing
        max_tokens = settings.rollout.max_tokens
        batch, metrics = self.sample_informative(step)
        batch = with_advantages(batch, settings.algorithm, max_tokens)
        with timing("reference"):
            batch = team.with_ref_log_probs(batch)
        with timing("update"):
            lr = learning_rate(settings.actor, step, self.steps)
            seed = derive_seed(settings.trainer.seed, "mini-batches", step)
            metrics |= team.actor.update(batch, lr, max_tokens, seed)
        with timing("sync"):
            team.rollout.load_weights(team.actor)
        return self.journal.describe(step, batch) | metrics | {"lr": lr}

    def sample(self, step: int, attempt: int) -> TensorDict:
        """The next prompts, with completions and rewards."""
        with self.journal.timing("data"):
            batch = self.prompts.take(self.settings.trainer.seed, step, attempt)
        with self.journal.timing("rollout"):
            batch = self.team.rollout.generate(batch, self.settings.rollout.train_sampling)
        with self.journal.timing("reward"):
            return self.inputs.rewards.score(batch)

    def sample_informative(self, step: int) -> tuple[TensorDict, dict[str, float]]:
        """DAPO's dynamic sampling. If the rounds run out, constant groups fill the batch."""
        batch = self.sample(step, 0)
        size, rounds = len(batch), self.settings.algorithm.dynamic_sampling_rounds
        metrics: dict[str, float] = {"data/skipped_rows": len(self.prompts.data.bad)}
        if not rounds:
            return batch, metrics
        # The groups that are kept have a reward near the middle, whatever the model has learnt.
        rewards = [batch["rewards"]]
        while constant_groups(batch).any() and len(rewards) <= rounds:
            if self.prompts.exhausted():
                break
            fresh = self.sample(step, len(rewards))
            rewards.append(fresh["rewards"])
            both = join([batch, fresh])
            batch = take(both, constant_groups(both).argsort(stable=True)[:size].tolist())
        metrics["sampling/extra_rounds"] = len(rewards) - 1
        metrics["sampling/reward_mean"] = float(torch.cat(rewards).nanmean())
        return batch, metrics

    def expected_steps(self) -> int:
        """A run of so many epochs gets shorter as rows are skipped or resampled."""
        trainer, prompts = self.settings.trainer, self.prompts
        if trainer.steps:
            return trainer.steps
        if prompts.exhausted():
            return self.done
        rows = (trainer.epochs or 1) * len(prompts.data.rows)
        if not self.done:
            return math.ceil(rows / trainer.prompts_per_step)
        return math.ceil(rows * self.done / prompts.position)

    def validate(self) -> dict[str, float]:
        if "data.val" not in self.inputs.data:
            return {}
        if self.done % self.settings.trainer.val_every and self.done < self.steps:
            return {}
        with self.journal.timing("validation"):
            path = step_file(self.folder, "validation", self.done)
            return validate(self.settings, self.inputs, self.team, path)
