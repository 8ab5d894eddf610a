"""A run from its folder's lock to its saved model. It outlives its workers, and restarts them."""

import gc
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rlvlm.console import duration, say, warn
from rlvlm.env.loading import FromPython
from rlvlm.errors import TrainingError, UserError
from rlvlm.progress import doing, headline
from rlvlm.rewards.loading import Functions
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Outline, open_inputs
from rlvlm.trainer.logs.metrics import MetricsLog
from rlvlm.trainer.logs.trackers import require_installed
from rlvlm.trainer.playing.player import Player
from rlvlm.trainer.run import resume
from rlvlm.trainer.run.best import Best, require_known_metric, require_room
from rlvlm.trainer.run.callbacks import KEY as CALLBACKS
from rlvlm.trainer.run.callbacks import Callback, CallbackRunner, load_callbacks, name_callbacks
from rlvlm.trainer.run.checkpoints import Checkpoints
from rlvlm.trainer.run.conditions import Conditions
from rlvlm.trainer.run.signals import StopSignals
from rlvlm.trainer.run.steps import Steps
from rlvlm.trainer.run.storage import Storage
from rlvlm.trainer.sources.row_source import RowSource
from rlvlm.trainer.storage.failures import Incident
from rlvlm.trainer.storage.folder import (
    BEST,
    claimed_folder,
    read_best,
    read_lines,
    whole_or_absent,
    write_settings,
)
from rlvlm.trainer.storage.origin import write_origin
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.hardware import on_half_the_threads
from rlvlm.workers.runtime.supervisor import Restarts, Role
from rlvlm.workers.runtime.survey import Cluster, has_idle_gpus_only
from rlvlm.workers.table import role_table

#: A user's loop may bring any row, so vLLM makes room for a prompt with this much media.
SPARE_MEDIA = {"image": 8, "video": 1}
#: With Python's own, collecting takes an eighth of a large step, whose objects all last through it.
GC_THRESHOLD = 50_000
#: A scan of fewer rows ends too soon for workers to gain by starting beside it.
EARLY_START_ROWS = 256


@dataclass
class Given:
    """What came from Python, in place of the settings that name it."""

    train_data: Any = None
    val_data: Any = None
    rewards: Functions = None
    env: FromPython = field(default_factory=FromPython)
    callbacks: Sequence[Callback | str] | None = None

    @property
    def keys(self) -> list[str]:
        values = {"data.train": self.train_data, "data.val": self.val_data}
        values |= {"reward.functions": self.rewards, CALLBACKS: self.callbacks}
        values |= self.env.by_key
        return [key for key, value in values.items() if value is not None]


class Run:
    def __init__(self, settings: Settings, given: Given, own_loop: bool) -> None:
        """Checks the inputs and starts the workers. `own_loop` is a user's, not a built-in one."""
        self.settings, self.given, self.own_loop = settings, given, own_loop
        self.signals, self.restarts = StopSignals(), Restarts(settings.cluster.max_restarts)
        #: None while there are no workers.
        self.steps: Steps | None = None
        self._began = time.monotonic()
        self._cleanup, self._workers = ExitStack(), ExitStack()
        self._checkpoints: Checkpoints | None = None
        self.storage: Storage | None = None
        self._has_checked_inputs = self._has_claimed_outputs = self._has_tried_early = False
        #: The roles whose processes have started beside the checks.
        self._early: Roles | None = None
        try:
            with headline(lambda: f"starting ({duration(time.monotonic() - self._began)})"):
                with doing("checking the inputs"):
                    self._open_inputs()
                    rows = sum(len(data.rows) for data in self.inputs.data.values())
                    if rows >= EARLY_START_ROWS:
                        self._start_processes_early(self.inputs)
                    with on_half_the_threads() if self._early else nullcontext():
                        self._check_inputs()
                with doing("looking at the cluster"):
                    self._connect()
                try:
                    self._start_workers()
                except WorkerLost as lost:
                    self.restart(lost)
            self.signals.has_started = True
        except BaseException as error:
            self.stop(error)
            raise

    @property
    def checkpoints(self) -> Checkpoints:
        assert self._checkpoints
        return self._checkpoints

    def restart(self, lost: WorkerLost) -> None:
        """Saves what can be saved, and starts all workers again from the last checkpoint."""
        while True:
            self._end_workers(lost)
            if self.signals.received:
                warn(str(lost))
                raise KeyboardInterrupt
            self.restarts.spend(lost, "Starting all workers again, from the last checkpoint.")
            try:
                self._start_workers()
                return
            except WorkerLost as lost_again:
                lost = lost_again

    def claim_outputs(self) -> None:
        """Before the run changes its folder. A model that it had finished with is moved aside."""
        if not self._has_claimed_outputs:
            resume.keep_finished_model(self.folder)
            write_settings(self.settings, self.folder)
            write_origin(self.folder, self.given.keys)
            self._has_claimed_outputs = True
            if self.storage:
                self.storage.on_failure = self._log_failed_upload
                self.storage.start()

    def finish(self) -> None:
        """Saves the model, ends the workers, and says where the results are."""
        steps = self.steps
        assert steps
        has_trained = self._has_claimed_outputs and steps.steps_done > 0
        if has_trained:
            steps.finish()
            if self.settings.algorithm.uses_rewards and not self.own_loop:
                steps.guards.require_a_reward(read_lines(self.logs.metrics))
            self.signals.defer()  # The run is ending anyway.
            if steps.is_stopped and steps.steps_done != steps.total:
                (self.folder / resume.STOPPED).write_text(str(steps.steps_done))
            for name in ("adapter", "model") if self.settings.model.lora.rank else ("model",):
                with doing(f"saving the {name}"), whole_or_absent(self.folder / name) as partial:
                    wait(steps.actor.save_model(partial, adapter_only=name == "adapter"))
        self.steps = None
        with doing("ending the run"):
            self._cleanup.close()
        if has_trained:
            self._summarise()

    def stop(self, cause: BaseException) -> None:
        """Saves the last good step, and ends everything. After SIGTERM it raises SystemExit."""
        try:
            self._end_workers(cause)
            is_expected = isinstance(cause, UserError | TrainingError | KeyboardInterrupt)
            if is_expected and self._checkpoints and self._checkpoints.last:
                # The folder is named, since other settings or inputs from Python mean another.
                step = self._checkpoints.progress.step
                say(f"With trainer.output_dir={self.folder}, the run resumes after step {step}.")
        finally:
            with doing("ending the run"):
                self._cleanup.__exit__(type(cause), cause, cause.__traceback__)
        received = self.signals.received
        # Ctrl-C stays a KeyboardInterrupt, so that a notebook's cell stops and its kernel goes on.
        if isinstance(cause, KeyboardInterrupt) and received and received != signal.SIGINT:
            say(f"Stopped by {received.name}.", "bold")
            raise SystemExit(128 + received) from None

    def _open_inputs(self) -> None:
        settings, given, trainer = self.settings, self.given, self.settings.trainer
        given.env.name_in(settings.env)
        name_callbacks(trainer, given.callbacks)
        if not (is_named := bool(trainer.output_dir)):
            trainer.output_dir = self._default_folder()
        sources = self._data_sources()
        require_installed(trainer.trackers)
        resume.require_secrets(settings)
        self.folder = folder = self._cleanup.enter_context(claimed_folder(settings, "train"))
        if trainer.storage:
            self.storage = Storage(folder, settings, may_differ=is_named)
            self._cleanup.push(self._finish_uploads)  # After the logs have written the report.
        resume.require_resumable(folder, settings, self.own_loop, is_named)
        resume.keep_revisions(folder, settings)
        if trainer.best is not None:
            require_room(folder, "data.val" in sources)
        self.inputs = open_inputs(
            settings,
            sources,
            folder,
            self._cleanup,
            given.rewards,
            given.env,
            self.own_loop,
            meanwhile=self._start_processes_early,
        )
        self._callbacks = load_callbacks(trainer, given.callbacks)

    def _start_processes_early(self, outline: Outline) -> None:
        """Beside a long scan or slow imports. A fault in the inputs never waits for a busy GPU."""
        if self._has_tried_early:
            return
        self._has_tried_early = True
        self._cleanup.callback(self._remove_idle_logs)
        self._cleanup.enter_context(connected())
        self._cleanup.enter_context(self.signals.listening())
        if has_idle_gpus_only():
            self._early = self._new_roles(self._role_table(outline, {}))

    def _remove_idle_logs(self) -> None:
        """So that a run whose inputs are refused leaves no folder behind."""
        names = {path.name for path in self.folder.iterdir()}
        if names <= {".lock", "logs"} and not self._has_checked_inputs:
            shutil.rmtree(self.folder / "logs", ignore_errors=True)

    def _check_inputs(self) -> None:
        settings, inputs, folder = self.settings, self.inputs, self.folder
        inputs.scan(settings.check.scan_s)
        inputs.require_answers(settings.algorithm.uses_rewards and not self.own_loop)
        inputs.settle_rewards()
        if (note := settings.algorithm.idle_clip()) and not self.own_loop:
            say(note)
        self._checkpoints = Checkpoints(folder, settings, inputs, self.own_loop, self.storage)
        self._best = None
        if settings.trainer.best is not None:
            require_known_metric(settings, inputs)
            self._best = Best(folder, settings, Conditions.of(settings, inputs))
        self.logs = self._cleanup.enter_context(MetricsLog(folder, settings, inputs.data))
        self._has_checked_inputs = True

    def _log_failed_upload(self, cause: str) -> None:
        steps = self.steps
        step = steps.steps_done if steps else self.checkpoints.progress.step
        incident = Incident(f"trainer.storage: an upload failed: {cause}", "It was tried again")
        self.logs.failures.add(step, [incident])

    def _finish_uploads(self, kind: object, cause: BaseException | None, traceback: object) -> None:
        """Also after a stop, which is a spot machine's last chance. A second Ctrl-C skips it."""
        assert self.storage
        is_impatient = self.signals.received and not self.signals.wants_save
        try:
            with self.signals.listening():
                self.storage.finish(waits=not is_impatient)
        except TrainingError as error:
            if cause is None:
                raise
            if error is not cause:  # It would hide the cause of the stop.
                warn(str(error))
        if self._checkpoints and self._has_claimed_outputs:
            self._checkpoints.prune()

    def _default_folder(self) -> str | None:
        """One that the same command finds again. None is a new one."""
        if not self.own_loop:
            # Settings alone can't tell whether what came from Python is that of an earlier run.
            return None if self.given.keys else str(resume.default_folders([self.settings])[0])
        script = getattr(sys.modules["__main__"], "__file__", None)  # A notebook has none.
        return script and str(resume.default_folders([self.settings], Path(script))[0])

    def _data_sources(self) -> dict[str, Any]:
        data, given = self.settings.data, self.given
        train = data.train if given.train_data is None else given.train_data
        val = data.val if given.val_data is None else given.val_data
        sources = {}
        env = self.settings.env
        makes_prompts = env.has_agent or isinstance(env.factory, str)
        if (
            train is not None
            or not self.own_loop
            or (makes_prompts and self.settings.trainer.steps)
        ):
            sources["data.train"] = train
        if val is not None and self.settings.trainer.val_every:
            sources["data.val"] = val
        return sources

    def _connect(self) -> None:
        self._cleanup.enter_context(connected())
        self._table = self._role_table(self.inputs, self._media_limits())
        self._cleanup.enter_context(self.signals.listening())
        self._cleanup.callback(self._workers.close)
        self._cleanup.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(GC_THRESHOLD)

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster.survey(self.settings.cluster.wait_s)

    def _role_table(self, inputs: Outline, media_limits: dict[str, int]) -> list[Role]:
        settings, validation = self.settings, inputs.data.get("data.val")
        return role_table(
            settings,
            inputs.spec,
            media_limits,
            self._cluster,
            samples=not settings.algorithm.supervised
            or bool(validation and not validation.supervised),
            judges=inputs.scorer.served,
            loss_sources=inputs.algorithm_sources,
        )

    def _media_limits(self) -> dict[str, int]:
        """The most images and videos in one sequence."""
        limits, hardware = self.inputs.most_media(), self._cluster.hardware
        if not self.own_loop:
            return limits
        dtype = hardware.compute_dtype(self.settings.model.dtype)
        from_env = self.settings.env.max_images if self.inputs.env else 0
        for kind in [*limits]:
            least = SPARE_MEDIA[kind] + (from_env if kind == "image" else 0)
            more = limits | {kind: max(limits[kind], least)}
            used = {name: most for name, most in more.items() if most}
            if not self.inputs.spec.adapter.vllm_obstacle(used, hardware.device, dtype):
                limits = more
        return limits

    def _start_workers(self) -> None:
        with doing("placing the workers"):
            roles, self._early = self._early or self._new_roles(self._table), None
            roles.open(self._table, self.folder, self.inputs.env)
        with doing("preparing the first step"):
            self._start_steps(roles)

    def _new_roles(self, table: list[Role]) -> Roles:
        return Roles(table, self._cluster, self.settings, self._workers, self.restarts, self.folder)

    def _start_steps(self, roles: Roles) -> None:
        settings, inputs, checkpoints = self.settings, self.inputs, self.checkpoints
        wait(inputs.scorer.use_servers(roles.judges))
        checkpoints.verify(roles.actor)
        # A user's loop may open a finished run only to look at it.
        if not (self.own_loop and resume.ends_at(self.folder, checkpoints.progress.step)):
            self.claim_outputs()
        say(f"Writing to {self.folder}")
        checkpoints.restore(roles.actor)
        row_source = None
        if "data.train" in inputs.data:
            start = checkpoints.progress, checkpoints.loop_state.weights
            row_source = RowSource(settings, inputs, roles.data, *start)
        player, callbacks = Player(settings, inputs, roles), CallbackRunner(self._callbacks)
        self.steps = Steps(
            player, row_source, self.logs, checkpoints, self._best, self.signals, callbacks
        )
        self.steps.open(self._workers)

    def _end_workers(self, cause: BaseException) -> None:
        steps, self.steps = self.steps, None
        with self._workers:
            if steps:
                steps.save_on_stop(cause)

    def _summarise(self) -> None:
        folder = self.folder
        say(f"Finished in {duration(time.monotonic() - self._began)}.", "bold")
        for name in ("reward", "loss"):
            figures = [line.get(f"val/{name}") for line in read_lines(folder / "metrics.jsonl")]
            if len(known := [figure for figure in figures if figure is not None]) > 1:
                say(f"Validation {name} went from {known[0]:.3f} to {known[-1]:.3f}.")
        if kept := read_best(folder):
            say(f"Best:   {folder / BEST} (step {kept['step']})")
        say(f"Model:  {folder / 'model'}\nReport: {folder / 'report.html'}")
