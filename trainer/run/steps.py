"""What surrounds each training step: its guards, its records, validation and checkpoints."""

import itertools
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensordict import TensorDict

from rlvlm.algorithm.updates import learning_rates
from rlvlm.console import duration, say, warn
from rlvlm.episode import Episode, Group
from rlvlm.errors import TrainingError, UserError
from rlvlm.progress import doing, headline
from rlvlm.rewards.extras import StepInfo, TrainerState
from rlvlm.trainer.logs.metrics import MetricsLog, TrainedGroup, is_validated, trained_groups
from rlvlm.trainer.logs.profiling import profiled
from rlvlm.trainer.playing.player import Player
from rlvlm.trainer.run.best import Best
from rlvlm.trainer.run.callbacks import CallbackRunner
from rlvlm.trainer.run.checkpoints import Checkpoints
from rlvlm.trainer.run.guards import Guards, Tally, may_be_ruined, no_update_error
from rlvlm.trainer.run.probe import probe_mismatch
from rlvlm.trainer.run.signals import StopSignals, mute_closed_output
from rlvlm.trainer.run.validation import validate, validation_loss
from rlvlm.trainer.sources.mixture import DataPosition
from rlvlm.trainer.sources.row_source import RowSource
from rlvlm.trainer.storage.checkpoint_format import LoopState, Progress
from rlvlm.trainer.storage.failures import Incident
from rlvlm.trainer.storage.folder import step_file
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.timer import Timer

#: The actor's `optim_step` or `update`, still to get the rates and `accepts_mismatch`.
ActorStep = Callable[..., Coroutine[Any, Any, dict[str, float]]]


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It would hide the cause of the stop.
        warn(f"{what} could not be saved: {error}")


@dataclass
class Steps:
    """It lasts as long as one set of workers. Each step is `begin`, `run_step` and `log`."""

    player: Player
    #: None without `data.train`.
    row_source: RowSource | None
    logs: MetricsLog
    checkpoints: Checkpoints
    best: Best | None
    signals: StopSignals
    callbacks: CallbackRunner

    def __post_init__(self) -> None:
        self.settings, self.roles = self.player.settings, self.player.roles
        self.actor = self.roles.actor
        self.guards, self.timer = Guards(self.settings.trainer, self.actor), Timer()
        #: How many steps the run is expected to have, if that is known.
        self.total = self._expected_total()
        #: False if the loop uses `session.state`. Then only `save` writes checkpoints.
        self.saves_by_itself = True
        #: The groups that the current step trains on.
        self.step_groups: list[TrainedGroup] = []
        self._has_stray_gradients = False
        #: The last step that changed the weights. A stop saves it. None while they are in doubt.
        self._last_applied: Progress | None = self.checkpoints.progress
        #: The last step of all, even if its update was skipped. `save` and `finish` save it.
        self._last_finished: Progress | None = self._last_applied
        #: The last step's metrics, from `run_step` until they are written.
        self._unlogged_metrics: dict[str, float] = {}
        self._started_at: float | None = None
        self._profile = ExitStack()
        self._episodes_sampled = 0
        self._without_reward: list[Episode] = []
        self._tally = Tally(0, 0)
        self._validated_step: int | None = None
        #: During the sync it is still the step that `steps_done` already counts.
        self._step_begun = 0
        self._has_named_rows_without_loss = False
        #: The last step's reward or loss, in words.
        self._last_result = ""
        #: What goes into a checkpoint of the last step, and of the last that changed the weights.
        self._loop_states = {self.checkpoints.progress.step: self.checkpoints.loop_state}
        self._pickled_state = self.checkpoints.loop_state.pickled
        #: Whether `session.stop()` has made the last step the run's last.
        self.is_stopped = self.checkpoints.loop_state.is_stopped
        self.player.on_failures = self.logs.failures.add

    @property
    def steps_done(self) -> int:
        return self.actor.version

    def open(self, cleanup: ExitStack) -> None:
        """Forgets the records that are newer than the checkpoint, and validates if that is due."""
        cleanup.enter_context(headline(self._headline))
        line = self.logs.rewind(self.steps_done)
        for lost in self.roles.restarts.take_losses():  # The rewind would have dropped them.
            self._log_loss(self.steps_done, lost)
        if is_validated(line):
            self._validated_step = self.steps_done
        elif self._is_due(self.settings.trainer.val_every):
            self.logs.amend(self.steps_done, validation := self._validate())
            line |= validation
        if line and (self.checkpoints.loop_state.callbacks_due or not self.checkpoints.last):
            # JSON has null for NaN.
            self._owe_callbacks({name: math.nan if v is None else v for name, v in line.items()})

    def step_info(self, step: int) -> StepInfo:
        """What reward functions are told, for a group that this step will train on."""
        epoch = self.row_source.epochs_used if self.row_source else 0.0
        done = max(step - 1, self.steps_done)
        return StepInfo(step, TrainerState(done, max(self.total or 1, step), epoch))

    def begin(self) -> None:
        """Called before any work for the next step. It starts that step's timer once."""
        if self._unlogged_metrics:  # The loop has not logged the last step.
            self.log({})
        self.run_callbacks()
        if self._started_at is None:
            self._start(self.steps_done + 1)

    def note_used(self, data_position: DataPosition | None) -> None:
        """The loop has got groups of the rows up to there, so the next checkpoint counts them."""
        if data_position and self.row_source:
            self.row_source.use(data_position)

    def note_sampled(self, groups: list[Group], are_drawn: list[bool]) -> None:
        """`are_drawn` marks those whose rows are `data.train`'s."""
        if self.row_source and any(are_drawn):
            self.row_source.note_rewards([*itertools.compress(groups, are_drawn)])
        episodes = [episode for group in groups for episode in group.episodes]
        self._episodes_sampled += len(episodes)
        if self.player.inputs.has_rewards:
            self._without_reward += [episode for episode in episodes if episode.reward is None]

    @contextmanager
    def adding_gradients(self) -> Iterator[None]:
        """After an error or an interrupt inside, none of the step's gradients is ever applied."""
        if self.callbacks.are_running:
            raise UserError("A callback can't train. Write a loop of your own, on rlvlm.Session.")
        if self._has_stray_gradients:
            wait(self.actor.discard_gradients())
            self._has_stray_gradients = False
        try:
            yield
        except BaseException:
            self._drop_gradients()
            raise

    def note_trained(self, groups: list[Group], batch: TensorDict) -> None:
        self.step_groups += trained_groups(groups, batch)

    def rates(self, lr: float | None) -> dict[str, float]:
        """The next step's learning rates: `lr`, or else the schedule's. The tower's follows."""
        actor, step = self.settings.actor, self.steps_done + 1
        if lr is not None:
            if actor.vision_lr is None:
                return {"lr": lr}
            return {"lr": lr, "vision_lr": actor.vision_lr * (lr / actor.lr if actor.lr else 1)}
        if actor.lr_schedule == "constant":
            return learning_rates(actor, step, step)
        if self.total is None or step > self.total:
            raise UserError(
                f"actor.lr_schedule={actor.lr_schedule} has no rate for step {step}. "
                "Set trainer.steps to the loop's length, or give the step its own lr."
            )
        return learning_rates(actor, step, self.total)

    def run_step(self, actor_step: ActorStep, rates: dict[str, float]) -> dict[str, float]:
        """Runs a whole update or only the optimizer, syncs the weights, and returns the metrics.

        A stop waits until the step is logged, so no checkpoint holds half of one.
        """
        step, applied_before = self.steps_done + 1, self.actor.optimizer_steps
        with self._changing_weights():
            accepts_mismatch = partial(self.guards.accepts, self._probe_if_stale())
            with self.timer.phase("update"):
                metrics = wait(actor_step(**rates, accepts_mismatch=accepts_mismatch)) | rates
            if not self.actor.refused:
                will_sample = self._episodes_sampled > 0
                wait(self.roles.pass_on_weights(will_sample, self.timer))
            line = self._close_step(step, metrics)
            if self.actor.refused:
                self.logs.write(step, self.total, line)
                raise self.guards.refusal()
        self._unlogged_metrics = line
        self._last_finished = (
            self.row_source.progress(step) if self.row_source else Progress(step, 0)
        )
        if self.actor.optimizer_steps > applied_before:
            self._last_applied = self._last_finished
        self._owe_callbacks(line)
        self.total = self._expected_total()  # Last, since it reads a row and so may raise.
        if self.actor.skipped_in_a_row:
            self._after_skipping()
        self.guards.check_skipped()
        self.roles.restarts.reached(step)
        return dict(line)

    def log(self, metrics: dict[str, float]) -> None:
        """Writes the last step's line with these too. It validates, calls back and saves as due."""
        if not self._unlogged_metrics:
            self.signals.check()
            self.logs.amend(self.steps_done, metrics)
            return
        self._unlogged_metrics |= metrics
        self.signals.check()
        if self._tally.episodes:
            self.guards.check_rewards(self.steps_done, self._tally, self.steps_done == self.total)
        if self._is_due(self.settings.trainer.val_every):
            self._unlogged_metrics |= self._validate()
        self._record(save=False)
        self.run_callbacks()
        self.checkpoints.settle(waits=False)
        self._record(save=self._is_due(self.settings.trainer.save_every))

    def run_callbacks(self) -> None:
        """If they have yet to see the last step."""
        if not self._unlogged_metrics and (pickled := self.callbacks.run()) is not None:
            self._pickled_state = pickled
            self.keep_decisions()

    def keep_decisions(self) -> None:
        """Puts what the loop or the callbacks have decided into the last step's checkpoint."""
        if not self.callbacks.are_running:
            self._note_loop_state()
            if self._last_finished and self.checkpoints.has_step(self.steps_done):
                self._save(self._last_finished)

    def save(self, pickled_state: bytes) -> None:
        """A checkpoint that the loop has asked for, perhaps because it is being stopped.

        One that a callback asks for gets the state only once all callbacks have returned.
        """
        is_stopping = self.signals.has_interrupted
        if is_stopping:
            self._record(save=False, then_stop=False)
        elif self._unlogged_metrics:
            self.log({})
        if self._last_finished is None:
            raise TrainingError(
                f"Step {self.steps_done} can't be saved, since its update went wrong."
            )
        if not self.callbacks.are_running:
            self._pickled_state = pickled_state
            self._note_loop_state()
        with self.signals.held(then_stop=not is_stopping):
            self._save(self._last_finished)
            self.checkpoints.settle()

    def finish(self) -> None:
        """After the loop's last step, which only the loop may have known to be the last."""
        if self._unlogged_metrics:
            self.log({})
        self.run_callbacks()
        if self.step_groups:
            warn("The last gradients were not applied, since no optim_step followed them.")
        if self.settings.trainer.val_every and self._validated_step != self.steps_done:
            self.logs.amend(self.steps_done, validation := self._validate())
            if validation:
                self._owe_callbacks(validation)
                self.run_callbacks()
        self.logs.warn_if_nothing_was_learnt(self.steps_done)
        self._last_applied = self._last_finished
        self._record(save=self.settings.trainer.save_every > 0)
        with self.signals.held():
            self.checkpoints.settle()

    def save_on_stop(self, cause: BaseException) -> None:
        """Saves the last good step, unless the stop is a second Ctrl-C or the loss of the actor."""
        is_impatient = isinstance(cause, KeyboardInterrupt) and not self.signals.wants_save
        is_actor_lost = isinstance(cause, WorkerLost) and cause.role == self.actor.name
        mute_closed_output()
        can_save = not (is_impatient or is_actor_lost)
        with self.signals.held(then_stop=False), ExitStack() as ending:
            ending.callback(self.checkpoints.abandon)
            with _only_warning("The last checkpoint"):
                try:
                    self.checkpoints.settle(waits=can_save)
                except WorkerLost:
                    can_save = False
                    raise
            with _only_warning(f"Step {self.steps_done}"):
                self._record(save=can_save, then_stop=False)
                self.checkpoints.settle(waits=can_save)

    def _headline(self) -> str:
        done = self.steps_done if self._started_at is None else self._step_begun - 1
        text = f"step {done + 1}"
        if self._started_at is None:
            text = f"after step {done}" if done else "before step 1"
        facts = [self._last_result] if self._last_result else []
        if self.total:
            text += f"/{self.total}"
            if seconds := self.logs.seconds_for(max(self.total - done, 0)):
                spent = time.perf_counter() - (self._started_at or time.perf_counter())
                spent = min(spent, self.logs.seconds_for(1) or 0)
                facts.append(f"{duration(seconds - spent)} left")
        return f"{text} ({', '.join(facts)})" if facts else text

    def _owe_callbacks(self, metrics: dict[str, float]) -> None:
        self.callbacks.owe({"step": self.steps_done} | metrics)
        self._note_loop_state()

    def _note_loop_state(self) -> None:
        weights = self.row_source.mixture.weight_changes if self.row_source else ()
        applied = self._last_applied and self._last_applied.step
        self._loop_states = {step: s for step, s in self._loop_states.items() if step == applied}
        state = LoopState(self._pickled_state, weights, self.callbacks.are_due, self.is_stopped)
        self._loop_states[self.steps_done] = state

    def _save(self, progress: Progress) -> None:
        self.checkpoints.save(progress, self.actor, self._loop_states[progress.step])

    def _log_loss(self, step: int, lost: WorkerLost) -> None:
        incident = Incident(f"{lost.role}: a worker was lost", "It was replaced", None, str(lost))
        self.logs.failures.add(step, [incident])

    def _start(self, step: int) -> None:
        if step == self.settings.trainer.profile_step:
            clients, folder = self.roles.clients.values(), self.logs.folder / "profile"
            self._profile.enter_context(profiled(clients, step, folder))
        self._step_begun, self._started_at = step, time.perf_counter()

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        """After an error inside, the step before can be saved only if the weights are unchanged."""
        last_applied, last_finished, applied = (
            self._last_applied,
            self._last_finished,
            self.actor.optimizer_steps,
        )
        self.signals.defer()
        self._last_applied = self._last_finished = None
        try:
            yield
        except BaseException:
            self._drop_gradients()
            if self.actor.optimizer_steps > applied:
                wait(self.roles.mark_weights_outdated())
            raise
        finally:
            if self.actor.optimizer_steps == applied:
                self._last_applied, self._last_finished = last_applied, last_finished

    def _drop_gradients(self) -> None:
        """The ranks may still be busy, so they drop theirs before the next pass."""
        self.step_groups, self._has_stray_gradients = [], True

    def _probe_if_stale(self) -> Callable[[], Coroutine[Any, Any, float]] | None:
        sampled = [trained.group for trained in self.step_groups if trained.group.sampling]
        versions = (episode.version for group in sampled for episode in group.episodes)
        is_stale = any(version is not None and version < self.steps_done for version in versions)
        return partial(probe_mismatch, self.settings, self.roles, sampled) if is_stale else None

    def _close_step(self, step: int, metrics: dict[str, float]) -> dict[str, float]:
        """Writes the step's episodes, gives its line of metrics, and clears its counts."""
        assert self._started_at is not None
        of_the_rows = self.row_source.metrics if self.row_source else {}
        line = self.logs.write_rollouts(step, self.step_groups, of_the_rows | metrics)
        if self.roles.env:
            line |= self.roles.env.take_metrics()
        line |= {"time/reference": 0.0} | self.timer.take()
        line["time/step"] = time.perf_counter() - self._started_at
        self._profile.close()
        for lost in self.roles.restarts.take_losses():
            self._log_loss(step, lost)
        self._tally = Tally(0, 0)
        if self.settings.algorithm.uses_rewards and self.player.inputs.has_rewards:
            # A loop may have given them a reward or an advantage by now.
            unscored = sum(e.reward is None and e.advantage is None for e in self._without_reward)
            self._tally = Tally(self._episodes_sampled, unscored)
        self.step_groups, self._started_at = [], None
        self._episodes_sampled, self._without_reward = 0, []
        return line

    def _after_skipping(self) -> None:
        """For a step whose last update was not finite."""
        last_finished = self._last_finished
        if may_be_ruined(self._unlogged_metrics):
            self._last_applied = self._last_finished = None
        self.guards.check_skipped()
        if self.steps_done == self.total:
            if not self.actor.optimizer_steps and not self.checkpoints.last:
                raise no_update_error()
            # A finished run has its last step's checkpoint.
            self._last_applied = self._last_finished = last_finished

    def _record(self, save: bool, then_stop: bool = True) -> None:
        with self.signals.held(then_stop):
            line, self._unlogged_metrics = self._unlogged_metrics, {}
            if line:
                self._last_result = self.logs.headline(line).replace("  ", ", ")
                self._owe_callbacks(self.logs.write(self.steps_done, self.total, line))
            if (
                not (save and self._last_applied)
                or self._last_applied.step == self.checkpoints.progress.step
                or self.checkpoints.has_step(self._last_applied.step)
            ):
                return
            if self.saves_by_itself:
                self._save(self._last_applied)
            elif not self.checkpoints.last:
                note = "This loop uses session.state, so only session.save() writes a checkpoint."
                if self.settings.trainer.callbacks:
                    warn(f"{note} If the state is a callback's, use it only in that callback.")
                else:
                    say(note)

    def _validate(self) -> dict[str, float]:
        if "data.val" not in self.player.inputs.data:
            return {}
        timer = Timer()
        with timer.phase("validation"):
            metrics = self._validation_loss() if self.settings.algorithm.supervised else {}
            if self.roles.has_rollout:
                path = step_file(self.logs.folder, "validation", self.steps_done)
                metrics |= validate(self.player, path, self.step_info(self.steps_done))
            if self.best and self._last_applied and self._last_applied.step == self.steps_done:
                # The ranks must finish this save before a stop's.
                with self.signals.held(), doing("saving the best model"):
                    self.best.consider(
                        self.steps_done, metrics, lambda to: wait(self.actor.save_model(to))
                    )
        self._validated_step = self.steps_done
        return metrics | timer.take()

    def _validation_loss(self) -> dict[str, float]:
        metrics, left_out = validation_loss(self.player)
        if left_out and not self._has_named_rows_without_loss:
            self._has_named_rows_without_loss = True
            row, cause = next(iter(left_out.items()))
            say(
                f"val/loss leaves out {len(left_out)} rows of data.val, which can't be read as "
                f"demonstrations. Row {row}: {cause}"
            )
        return metrics

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.steps_done % every == 0 or self.steps_done == self.total)

    def _expected_total(self) -> int | None:
        if self.settings.trainer.steps or not self.row_source:
            return self.settings.trainer.steps
        return wait(self.row_source.expected_steps(self.steps_done))
