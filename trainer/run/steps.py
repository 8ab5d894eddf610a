"""What surrounds each training step: its guards, its records, validation and checkpoints."""

import itertools
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensordict import TensorDict

from rlvlm.algorithm.updates import learning_rates
from rlvlm.console import progress, say, warn
from rlvlm.episode import Episode, Group
from rlvlm.errors import TrainingError, UserError
from rlvlm.rewards.extras import Clock, TrainerState
from rlvlm.trainer.logs.metrics import MetricsLog, TrainedGroup, trained_groups
from rlvlm.trainer.logs.profiling import profiled
from rlvlm.trainer.playing.player import Player
from rlvlm.trainer.run.best import Best
from rlvlm.trainer.run.checkpoints import Checkpoints
from rlvlm.trainer.run.guards import Guards, Tally, may_be_ruined, no_update_error
from rlvlm.trainer.run.probe import probe_mismatch
from rlvlm.trainer.run.signals import StopSignals, mute_closed_output
from rlvlm.trainer.run.validation import validate
from rlvlm.trainer.sources.batches import Batches
from rlvlm.trainer.sources.mixture import Mark
from rlvlm.trainer.storage.checkpoint_format import Progress
from rlvlm.trainer.storage.folder import step_file
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.timer import Timer

#: The actor's `optim_step` or `update`, which has yet to get the learning rates and `accepts`.
ActorStep = Callable[..., Coroutine[Any, Any, dict[str, float]]]


@dataclass
class Steps:
    """It lasts as long as one set of workers does. A step goes `begin`, `take`, and then `log`."""

    player: Player
    #: None without `data.train`.
    batches: Batches | None
    logs: MetricsLog
    checkpoints: Checkpoints
    best: Best | None
    signals: StopSignals

    def __post_init__(self) -> None:
        self.settings, self.roles = self.player.settings, self.player.roles
        self.actor = self.roles.actor
        self.guards, self.timer = Guards(self.settings.trainer, self.actor), Timer()
        #: How many steps the run is expected to have, if that is known.
        self.total = self._expected_total()
        #: False for a loop with a state of its own, which alone knows when that is whole.
        self.saves_by_itself = True
        #: The groups whose gradients wait for the optimizer.
        self.trained: list[TrainedGroup] = []
        self._has_stray_gradients = False
        #: The last step that changed the weights, and the last of all. None if they are in doubt.
        self._saveable: Progress | None = self.checkpoints.progress
        self._reached: Progress | None = self._saveable
        #: The last step's metrics, from `take` until they are written.
        self._line: dict[str, float] = {}
        self._started_at: float | None = None
        self._profile = ExitStack()
        self._episodes_sampled, self._without_reward = 0, list[Episode]()
        self._tally = Tally(0, 0)
        self._validated_step: int | None = None
        self._advance_bar: Callable[..., None] = lambda **_: None

    @property
    def done(self) -> int:
        return self.actor.version

    def open(self, cleanup: ExitStack) -> None:
        """Forgets the records that are newer than the checkpoint, and validates if that is due."""
        if "val/reward" in self.logs.rewind(self.done):
            self._validated_step = self.done
        elif self._is_due(self.settings.trainer.val_every):
            self.logs.amend(self.done, self._validate())
        self._advance_bar = cleanup.enter_context(progress("Training", self.total, self.done))

    def clock(self, step: int) -> Clock:
        """What reward functions are told, for a group that this step will train on."""
        epoch = self.batches.epochs_used if self.batches else 0.0
        done = max(step - 1, self.done)
        return Clock(step, TrainerState(done, max(self.total or 1, step), epoch))

    def begin(self) -> None:
        """Called before any work for the next step. It starts that step's clock once."""
        if self._line:  # The loop has not logged the last step.
            self.log({})
        if self._started_at is None:
            self._start(self.done + 1)

    def note_used(self, mark: Mark | None) -> None:
        """The loop has got groups of the rows up to there, so the next checkpoint counts them."""
        if mark and self.batches:
            self.batches.use(mark)

    def note_sampled(self, groups: list[Group], are_drawn: list[bool]) -> None:
        """`are_drawn` marks those whose rows are `data.train`'s."""
        if self.batches and any(are_drawn):
            self.batches.note_rewards([*itertools.compress(groups, are_drawn)])
        episodes = [episode for group in groups for episode in group.episodes]
        self._episodes_sampled += len(episodes)
        if self.player.inputs.has_rewards:
            self._without_reward += [episode for episode in episodes if episode.reward is None]

    @contextmanager
    def adding_gradients(self) -> Iterator[None]:
        """After an error or an interrupt inside, none of the step's gradients is ever applied."""
        if self._has_stray_gradients:
            wait(self.actor.discard_gradients())
            self._has_stray_gradients = False
        try:
            yield
        except BaseException:
            self._drop_gradients()
            raise

    def note_trained(self, groups: list[Group], batch: TensorDict) -> None:
        self.trained += trained_groups(groups, batch)

    def rates(self, lr: float | None) -> dict[str, float]:
        """The next step's: `lr`, or else the schedule's. A tower's rate keeps its proportion."""
        actor, step = self.settings.actor, self.done + 1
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

    def take(self, actor_step: ActorStep, rates: dict[str, float]) -> dict[str, float]:
        """Steps the optimizer, and passes the weights on. Gives the step's metrics.

        A stop waits until the step is logged, so no checkpoint holds half of one.
        """
        step, applied_before = self.done + 1, self.actor.applied
        with self._changing_weights():
            accepts = partial(self.guards.accepts, self._probe_if_stale())
            with self.timer.phase("update"):
                metrics = wait(actor_step(**rates, accepts=accepts)) | rates
            if not self.actor.refused:
                will_sample = self._episodes_sampled > 0
                wait(self.roles.pass_on_weights(will_sample, self.timer))
            line = self._describe(step, metrics)
            if self.actor.refused:
                self.logs.write(step, self.total, line)
                raise self.guards.refusal()
        self._line = line
        self._reached = self.batches.progress(step) if self.batches else Progress(step, 0)
        if self.actor.applied > applied_before:
            self._saveable = self._reached
        self.total = self._expected_total()  # Last, since it reads a row and so may raise.
        if self.actor.skipped_in_a_row:
            self._after_skipping()
        self.guards.check_skipped()
        self.roles.restarts.reached(step)
        return dict(line)

    def log(self, metrics: dict[str, float]) -> None:
        """Writes the last step's line with these too, and validates and saves if that is due."""
        if not self._line:
            self.signals.check()
            self.logs.amend(self.done, metrics)
            return
        self._line |= metrics
        self.signals.check()
        if self._tally.episodes:
            self.guards.check_rewards(self.done, self._tally, self.done == self.total)
        if self._is_due(self.settings.trainer.val_every):
            self._line |= self._validate()
        self._advance_bar(note=f"({self.logs.headline(self._line)})", total=self.total)
        self._record(save=self._is_due(self.settings.trainer.save_every))

    def save(self, loop_state: bytes) -> None:
        """A checkpoint that the loop has asked for, perhaps because it is being stopped."""
        is_stopping = self.signals.has_interrupted
        if is_stopping:
            self._record(save=False, then_stop=False)
        elif self._line:
            self.log({})
        if self._reached is None:
            raise TrainingError(f"Step {self.done} can't be saved, since its update went wrong.")
        with self.signals.held(then_stop=not is_stopping):
            self.checkpoints.save(self._reached, self.actor, loop_state)

    def finish(self) -> None:
        """After the loop's last step, which only the loop may have known to be the last."""
        if self._line:
            self.log({})
        if self.trained:
            warn("The last gradients were not applied, since no optim_step followed them.")
        if self.settings.trainer.val_every and self._validated_step != self.done:
            self.logs.amend(self.done, self._validate())
        self._saveable = self._reached
        self._record(save=self.settings.trainer.save_every > 0)

    def save_on_stop(self, cause: BaseException) -> None:
        """Saves the last good step, unless the stop is a second Ctrl-C or the loss of the actor."""
        is_impatient = isinstance(cause, KeyboardInterrupt) and not self.signals.wants_save
        is_actor_lost = isinstance(cause, WorkerLost) and cause.role == self.actor.name
        mute_closed_output()
        try:
            self._record(save=not (is_impatient or is_actor_lost), then_stop=False)
        except Exception as error:  # It would hide the cause of the stop.
            warn(f"Step {self.done} could not be saved: {error}")

    def _start(self, step: int) -> None:
        if step == self.settings.trainer.profile_step:
            clients, folder = self.roles.clients.values(), self.logs.folder / "profile"
            self._profile.enter_context(profiled(clients, step, folder))
        self._started_at = time.perf_counter()

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        """After an error inside, the step before can be saved only if the weights are still its."""
        saveable, reached, applied = self._saveable, self._reached, self.actor.applied
        self.signals.defer()
        self._saveable = self._reached = None
        try:
            yield
        except BaseException:
            self._drop_gradients()
            if self.actor.applied > applied:
                wait(self.roles.mark_weights_outdated())
            raise
        finally:
            if self.actor.applied == applied:
                self._saveable, self._reached = saveable, reached

    def _drop_gradients(self) -> None:
        """The ranks may still be busy, so they drop theirs before the next pass."""
        self.trained, self._has_stray_gradients = [], True

    def _probe_if_stale(self) -> Callable[[], Coroutine[Any, Any, float]] | None:
        sampled = [trained.group for trained in self.trained if trained.group.sampling]
        versions = (episode.version for group in sampled for episode in group.episodes)
        is_stale = any(version is not None and version < self.done for version in versions)
        return partial(probe_mismatch, self.settings, self.roles, sampled) if is_stale else None

    def _describe(self, step: int, metrics: dict[str, float]) -> dict[str, float]:
        """Writes the step's episodes, gives its line of metrics, and clears its counts."""
        assert self._started_at is not None
        of_the_rows = self.batches.metrics if self.batches else {}
        line = self.logs.write_rollouts(step, self.trained, of_the_rows | metrics)
        line |= {"time/reference": 0.0} | self.timer.take()
        line["time/step"] = time.perf_counter() - self._started_at
        self._profile.close()
        self._tally = Tally(0, 0)
        if self.settings.algorithm.uses_rewards and self.player.inputs.has_rewards:
            # A loop may have given them a reward or an advantage by now.
            unscored = sum(e.reward is None and e.advantage is None for e in self._without_reward)
            self._tally = Tally(self._episodes_sampled, unscored)
        self.trained, self._started_at = [], None
        self._episodes_sampled, self._without_reward = 0, []
        return line

    def _after_skipping(self) -> None:
        """For a step whose last update was not finite."""
        reached = self._reached
        if may_be_ruined(self._line):
            self._saveable = self._reached = None
        self.guards.check_skipped()
        if self.done == self.total:
            if not self.actor.applied and not self.checkpoints.last:
                raise no_update_error()
            self._saveable = self._reached = (
                reached  # A finished run has its last step's checkpoint.
            )

    def _record(self, save: bool, then_stop: bool = True) -> None:
        with self.signals.held(then_stop):
            line, self._line = self._line, {}
            if line:
                self.logs.write(self.done, self.total, line)
            if (
                not (save and self._saveable)
                or self._saveable.step == self.checkpoints.progress.step
            ):
                return
            if self.saves_by_itself:
                self.checkpoints.save(self._saveable, self.actor)
            elif not self.checkpoints.last:
                say("This loop uses session.state, so only session.save() writes a checkpoint.")

    def _validate(self) -> dict[str, float]:
        if "data.val" not in self.player.inputs.data:
            return {}
        timer = Timer()
        with timer.phase("validation"):
            path = step_file(self.logs.folder, "validation", self.done)
            metrics = validate(self.player, path, self.clock(self.done))
            if self.best and self._saveable and self._saveable.step == self.done:
                with self.signals.held():  # The ranks must finish this save before a stop's.
                    self.best.consider(
                        self.done, metrics, lambda to: wait(self.actor.save_model(to))
                    )
        self._validated_step = self.done
        return metrics | timer.take()

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.done % every == 0 or self.done == self.total)

    def _expected_total(self) -> int | None:
        if self.settings.trainer.steps or not self.batches:
            return self.settings.trainer.steps
        return wait(self.batches.expected_steps(self.done))
