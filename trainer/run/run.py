"""What surrounds the loop: the count of steps, records, validation, checkpoints and stopping."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tensordict import TensorDict

from rlvlm.console import progress, warn
from rlvlm.episode import Group
from rlvlm.errors import TrainingError, require
from rlvlm.rewards.extras import Clock, TrainerState
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.logs.metrics import MetricsLog
from rlvlm.trainer.logs.profiling import profiled
from rlvlm.trainer.run.best import Best
from rlvlm.trainer.run.checkpoint_format import Progress
from rlvlm.trainer.run.checkpoints import Checkpoints
from rlvlm.trainer.run.folder import step_file
from rlvlm.trainer.run.guards import Guards
from rlvlm.trainer.run.signals import Sigterm
from rlvlm.trainer.run.validation import validate
from rlvlm.trainer.sources.source import GroupSource, Step
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.group import WorkerLost


@dataclass
class Run:
    settings: Settings
    inputs: Inputs
    roles: Roles
    source: GroupSource
    logs: MetricsLog
    checkpoints: Checkpoints
    sigterm: Sigterm

    def __post_init__(self) -> None:
        fits = not self.source.max_staleness or self.settings.algorithm.rollout_correction != "none"
        require("algorithm.rollout_correction", "none", fits, "token or sequence, for old samples")
        self.guards = Guards(self.settings.trainer, self.roles.actor)
        #: What a checkpoint would hold. Inside `atomic` there is nothing that could be saved.
        self._saveable: Progress | None = self.checkpoints.progress
        self.done = self.checkpoints.progress.step
        self.total = self._expected_steps()
        #: The current step's metrics, from `log` until they are written.
        self._line: dict[str, float] = {}
        best = self.settings.trainer.best
        self._best = Best(self.logs.folder, best, resumed=self.done > 0) if best else None

    def steps(self) -> Iterator[Step]:
        """Yields each step that is left. After each, it validates, records and saves."""
        trainer, logs = self.settings.trainer, self.logs
        if "val/reward" not in logs.rewind(self.done):
            logs.amend(self.done, self._validate())
        with progress("Training", self.total, self.done) as advance:
            while self.done < self.total:
                self._step = step = Step(self.done + 1, self.total)
                self._tell_rewards(step.number)
                trace = profiled(self.roles.groups.values(), step.number, logs.folder / "profile")
                with trace if step.number == trainer.profile_step else nullcontext():
                    self._started = time.perf_counter()
                    yield step
                self._check(step)
                self.total = self._expected_steps()
                self._line |= self._validate()
                advance(note=f"({logs.headline(self._line)})", total=self.total)
                self._record(save=self._due(trainer.save_every))

    @contextmanager
    def atomic(self, step: Step) -> Iterator[None]:
        """SIGTERM waits for this section. The step is done, and can be saved, only if it ends."""
        with self.sigterm.held():
            self._saveable = None
            yield
            self.done = step.number
            self._saveable = Progress(self.done, self.source.position, self.source.state)
            self.roles.restarts.reached(step.number)

    def log(self, groups: list[Group], batch: TensorDict, metrics: dict[str, float]) -> None:
        line = self.logs.write_rollouts(
            self._step.number, groups, batch, self.source.metrics | metrics
        )
        line |= {"time/reference": 0.0} | self.roles.timer.take()
        self._line = line | {"time/step": time.perf_counter() - self._started}

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Saves the last whole step, unless the stop is Ctrl-C or the loss of the actor."""
        try:
            yield
        except BaseException as cause:
            at_once = isinstance(cause, KeyboardInterrupt) and not self.sigterm.received
            gone = isinstance(cause, WorkerLost) and cause.group == self.roles.actor.name
            try:
                self._record(not (at_once or gone), then_stop=False)
            except Exception as error:  # It would hide the cause of the stop.
                warn(f"Step {self.done} could not be saved: {error}")
            raise

    def _check(self, step: Step) -> None:
        """Raises if the metrics show that the step went wrong. It is recorded even then."""
        try:
            self.guards.check_update(self._line, self.source.max_staleness)
        except TrainingError:
            if step.number == self.checkpoints.progress.step + 1:
                self._saveable = None  # A checkpoint would add nothing but the faulty step.
            raise
        if self.settings.algorithm.uses_rewards:
            self.guards.check_rewards(step.number, self._line["reward/mean"])

    def _tell_rewards(self, step: int) -> None:
        epoch = self.source.position / len(self.inputs.data["data.train"].rows)
        self.inputs.scorer.clock = Clock(step, TrainerState(self.done, self.total, epoch))

    def _record(self, save: bool, then_stop: bool = True) -> None:
        with self.sigterm.held(then_stop):
            line, self._line = self._line, {}
            if line:
                self.logs.write(self._step.number, self.total, line)
            if save and self._saveable:
                self.checkpoints.save(self._saveable, self.roles.actor)

    def _validate(self) -> dict[str, float]:
        if "data.val" not in self.inputs.data or not self._due(self.settings.trainer.val_every):
            return {}
        self._tell_rewards(self.done)
        with self.roles.timer.phase("validation"):
            path = step_file(self.logs.folder, "validation", self.done)
            metrics = validate(self.settings, self.inputs, self.roles, path)
            if self._best:
                self._best.consider(self.done, metrics, self.roles.actor.save_model)
        return metrics | self.roles.timer.take()

    def _due(self, every: int) -> bool:
        return every > 0 and (self.done % every == 0 or self.done >= self.total)

    def _expected_steps(self) -> int:
        """A run of so many epochs gets shorter as rows are skipped or resampled."""
        trainer, position = self.settings.trainer, self.source.position
        if trainer.steps:
            return trainer.steps
        if self.source.exhausted():
            return self.done
        rows = (trainer.epochs or 1) * len(self.inputs.data["data.train"].rows)
        steps, used = (self.done, position) if position else (1, trainer.prompts_per_step)
        return max(math.ceil(rows * steps / used), self.done + 1)
