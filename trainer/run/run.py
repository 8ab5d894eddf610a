"""What surrounds the loop: the count of steps, records, validation, checkpoints and stopping."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tensordict import TensorDict

from rlvlm.console import progress, warn
from rlvlm.episode import Group
from rlvlm.errors import require
from rlvlm.rewards.extras import Clock, TrainerState
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.logs.metrics import MetricsLog
from rlvlm.trainer.logs.profiling import profiled
from rlvlm.trainer.run.best import Best
from rlvlm.trainer.run.checkpoints import Checkpoints
from rlvlm.trainer.run.guards import Guards, may_be_ruined, no_update_error
from rlvlm.trainer.run.probe import Probe
from rlvlm.trainer.run.signals import StopSignals, mute_closed_output
from rlvlm.trainer.run.validation import validate
from rlvlm.trainer.sources.source import GroupSource, Step
from rlvlm.trainer.sources.tally import Tally
from rlvlm.trainer.storage.checkpoint_format import Progress
from rlvlm.trainer.storage.folder import read_lines, step_file
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.client import WorkerLost


@dataclass
class Run:
    settings: Settings
    inputs: Inputs
    roles: Roles
    source: GroupSource
    logs: MetricsLog
    checkpoints: Checkpoints
    best: Best | None
    signals: StopSignals

    def __post_init__(self) -> None:
        fits = not self.source.max_staleness or self.settings.algorithm.rollout_correction != "none"
        require("algorithm.rollout_correction", "none", fits, "token or sequence, for old samples")
        self.guards = Guards(self.settings.trainer, self.roles.actor)
        self._probe = Probe(self.settings, self.inputs.data["data.train"], self.roles)
        #: The step whose weights the actor holds, or None if they must not be saved.
        self._saveable: Progress | None = self.checkpoints.progress
        self.done = self.checkpoints.progress.step
        self.total = self._expected_steps()
        #: The current step's metrics, from `log` until they are written.
        self._line: dict[str, float] = {}
        self._tally = Tally()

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
                self.total = self._expected_steps()
                if self.settings.algorithm.uses_rewards:
                    self.guards.check_rewards(step.number, self._tally, self._is_last(step))
                self._line |= self._validate()
                advance(note=f"({logs.headline(self._line)})", total=self.total)
                self._record(save=self._due(trainer.save_every))
        if self.settings.algorithm.uses_rewards:
            self.guards.require_a_reward(read_lines(logs.metrics))

    @contextmanager
    def atomic(self, step: Step) -> Iterator[None]:
        """A stop waits for this section. The step is done only if it ends, and the engines agree.

        A step that leaves the weights as they were leaves the step before it to be saved.
        """
        actor = self.roles.actor
        with self.signals.held():
            before, applied = self._saveable, actor.applied
            self._saveable = None
            try:
                yield
                self.guards.check_agreement(self._line, self.source.max_staleness)
            finally:
                if actor.applied == applied:
                    self._saveable = before
            self.done = step.number
            reached = Progress(self.done, self.source.position, self.source.state)
            if actor.applied > applied:
                self._saveable = reached
            if actor.skipped_in_a_row:
                self._after_skipping(step, reached)
            self.guards.check_skipped()
            self.roles.restarts.reached(step.number)

    def update(
        self, groups: list[Group], batch: TensorDict, rates: dict[str, float]
    ) -> dict[str, float]:
        """The actor's update, which reaches its weights only if the engines agree."""
        versions = {s.version for g in groups for e in g.episodes for s in e.segments}
        age = max((self.done - version for version in versions if version is not None), default=0)
        is_stale = 0 < age <= self.source.max_staleness
        return self.guards.update(groups, batch, rates, self._probe if is_stale else None)

    def log(self, groups: list[Group], batch: TensorDict, metrics: dict[str, float]) -> None:
        if self.source.tally:
            self._tally = self.source.tally.take()
        else:
            self._tally = Tally()
            self._tally.add(groups)
        line = self.logs.write_rollouts(
            self._step.number, groups, batch, self.source.metrics | metrics
        )
        line |= {"time/reference": 0.0} | self.roles.timer.take()
        self._line = line | {"time/step": time.perf_counter() - self._started}

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Saves the last good step, unless the stop is a second Ctrl-C or the loss of the actor."""
        try:
            yield
        except BaseException as cause:
            at_once = isinstance(cause, KeyboardInterrupt) and not self.signals.wants_save
            gone = isinstance(cause, WorkerLost) and cause.group == self.roles.actor.name
            mute_closed_output()
            try:
                self._record(not (at_once or gone), then_stop=False)
            except Exception as error:  # It would hide the cause of the stop.
                warn(f"Step {self.done} could not be saved: {error}")
            raise

    def _after_skipping(self, step: Step, reached: Progress) -> None:
        """For a step whose last update was not finite."""
        if may_be_ruined(self._line):
            self._saveable = None
        self.guards.check_skipped()
        if self._is_last(step):
            if not self.roles.actor.applied and not self.checkpoints.last:
                raise no_update_error()
            self._saveable = reached  # A finished run has the checkpoint of its last step.

    def _is_last(self, step: Step) -> bool:
        if self.settings.trainer.steps:
            return step.number >= self.settings.trainer.steps
        return self.source.exhausted()

    def _tell_rewards(self, step: int) -> None:
        epoch = self.source.position / len(self.inputs.data["data.train"].rows)
        self.inputs.scorer.clock = Clock(step, TrainerState(self.done, self.total, epoch))

    def _record(self, save: bool, then_stop: bool = True) -> None:
        with self.signals.held(then_stop):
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
            if self.best and self._saveable and self._saveable.step == self.done:
                with self.signals.held():  # The ranks must finish this save before a stop's.
                    self.best.consider(self.done, metrics, self.roles.actor.save_model)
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
