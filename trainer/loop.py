"""The GRPO loop."""

import math

from rlvlm.algorithm.updates import learning_rate, with_advantages
from rlvlm.console import progress
from rlvlm.seeds import derive_seed
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.logs.metrics import MetricsLog
from rlvlm.trainer.logs.profiling import profiled
from rlvlm.trainer.run.checkpoints import Checkpoints, Progress
from rlvlm.trainer.run.folder import step_file
from rlvlm.trainer.run.guards import check_step
from rlvlm.trainer.run.signals import Sigterm
from rlvlm.trainer.run.validation import validate
from rlvlm.trainer.sources.sampler import Sampler
from rlvlm.trainer.team import Team


class Loop:
    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        team: Team,
        journal: MetricsLog,
        checkpoints: Checkpoints,
        termination: Sigterm,
    ) -> None:
        self.settings, self.inputs, self.team, self.journal = settings, inputs, team, journal
        self.checkpoints, self.termination = checkpoints, termination
        self.progress = checkpoints.restore(team)
        #: Whether the actor is ahead of `progress`, so that saving it would be wrong.
        self.midway = False
        self.sampler = Sampler(settings, inputs, team, journal.timing, self.progress.position)
        self.steps = self.expected_steps()

    def run(self) -> None:
        journal, done = self.journal, self.progress.step
        if "val/reward" not in journal.rewind(done):
            journal.amend(done, self.validate())
        with progress("Training", self.steps, done) as advance:
            while (step := self.progress.step + 1) <= self.steps:
                with profiled(self.team, step, self.settings.trainer), journal.timing("step"):
                    metrics = self.step(step)
                self.conclude(step, metrics)
                advance(note=f"(reward {metrics['reward/mean']:.3f})", total=self.steps)

    def step(self, step: int) -> dict[str, float]:
        settings, team, timing = self.settings, self.team, self.journal.timing
        max_tokens = settings.rollout.max_tokens
        batch, metrics = self.sampler.groups(step)
        if settings.trainer.max_staleness and step < self.steps:
            self.sampler.run_ahead(step + 1)
        batch = with_advantages(batch, settings.algorithm, max_tokens)
        with timing("reference"):
            batch = team.with_ref_log_probs(batch)
        self.midway = self.termination.deferred = True
        with timing("update"):
            lr = learning_rate(settings.actor, step, self.steps)
            seed = derive_seed(settings.trainer.seed, "mini-batches", step)
            metrics |= team.update(batch, lr, max_tokens, seed)
        self.sampler.wait()
        with timing("sync"):
            team.sync()
        return self.journal.describe(step, batch) | metrics | {"lr": lr}

    def conclude(self, step: int, metrics: dict[str, float]) -> None:
        """Checks, validates, records and saves. A step is recorded even if that is cut short."""
        try:
            check_step(metrics, self.settings, self.team, self.journal.unscored_steps)
            self.progress, self.midway = Progress(step, self.sampler.position), False
            self.team.restarts.reached(step)
            self.steps = self.expected_steps()
            self.termination.allow()
            metrics |= self.validate()
        finally:
            self.termination.deferred = True
            self.journal.write(step, self.steps, metrics)
        if self.due(self.settings.trainer.save_every):
            self.save()
        self.termination.allow()

    def save(self) -> None:
        self.checkpoints.save(self.progress, self.team)

    def validate(self) -> dict[str, float]:
        if "data.val" not in self.inputs.data or not self.due(self.settings.trainer.val_every):
            return {}
        with self.journal.timing("validation"):
            path = step_file(self.journal.folder, "validation", self.progress.step)
            return validate(self.settings, self.inputs, self.team, path)

    def due(self, every: int) -> bool:
        return every > 0 and (self.progress.step % every == 0 or self.progress.step >= self.steps)

    def expected_steps(self) -> int:
        """A run of so many epochs gets shorter as rows are skipped or resampled."""
        trainer, done = self.settings.trainer, self.progress.step
        if trainer.steps:
            return trainer.steps
        if self.sampler.exhausted():
            return done
        rows = (trainer.epochs or 1) * len(self.sampler.data.rows)
        if not done:
            return math.ceil(rows / trainer.prompts_per_step)
        return math.ceil(rows * done / self.progress.position)
