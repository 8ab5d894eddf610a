"""`rlvlm train`: checks the inputs, then runs the loop on workers until the model is saved."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlvlm.console import duration, say, warn
from rlvlm.env.loading import FromPython
from rlvlm.errors import TrainingError, UserError
from rlvlm.rewards.loading import Functions
from rlvlm.settings import Settings
from rlvlm.trainer import loop
from rlvlm.trainer.inputs.preflight import open_inputs
from rlvlm.trainer.logs.metrics import MetricsLog
from rlvlm.trainer.logs.trackers import require_installed
from rlvlm.trainer.run import resume
from rlvlm.trainer.run.best import Best, require_room
from rlvlm.trainer.run.checkpoints import Checkpoints
from rlvlm.trainer.run.conditions import Conditions
from rlvlm.trainer.run.run import Run
from rlvlm.trainer.run.signals import StopSignals
from rlvlm.trainer.sources import open_source
from rlvlm.trainer.storage.folder import (
    BEST,
    claimed_folder,
    read_best,
    read_lines,
    whole_or_absent,
    write_settings,
)
from rlvlm.trainer.storage.origin import write_origin
from rlvlm.trainer.storage.paths import local_path
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.client import WorkerLost
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.supervisor import Restarts
from rlvlm.workers.runtime.survey import Cluster
from rlvlm.workers.table import role_table


def sweep(jobs: Sequence[Settings]) -> None:
    """The jobs of a `--multirun`. Those that an earlier try finished are skipped."""
    unnamed = [settings for settings in jobs if not settings.trainer.output_dir]
    for settings, folder in zip(unnamed, unnamed and resume.default_folders(unnamed), strict=True):
        settings.trainer.output_dir = str(folder)
    for settings in jobs:
        folder = local_path(str(settings.trainer.output_dir), "trainer.output_dir")
        if resume.is_finished(folder, settings):
            say(f"Skipping {folder}, which has finished.")
        else:
            run(settings)


def run(
    settings: Settings,
    train_data: Any = None,
    val_data: Any = None,
    rewards: Functions = None,
    env: FromPython | None = None,
) -> Path:
    start, env = time.monotonic(), env or FromPython()
    env.name_in(settings.env)
    # Settings alone can't tell whether data or rewards from Python are those of an earlier run.
    given = {"data.train": train_data, "data.val": val_data, "reward.functions": rewards}
    given |= {"env.tools": env.tools, "env.factory": env.factory}
    from_python = [key for key, value in given.items() if value is not None]
    if not settings.trainer.output_dir and not from_python:
        settings.trainer.output_dir = str(resume.default_folders([settings])[0])
    sources = {"data.train": settings.data.train if train_data is None else train_data}
    val_data = settings.data.val if val_data is None else val_data
    if val_data is not None and settings.trainer.val_every:
        sources["data.val"] = val_data
    require_installed(settings.trainer.trackers)
    resume.require_secrets(settings)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(claimed_folder(settings, "train"))
        resume.require_resumable(folder, settings)
        resume.keep_revisions(folder, settings)
        if settings.trainer.best is not None:
            require_room(folder, "data.val" in sources)
        inputs = open_inputs(settings, sources, folder, cleanup, rewards, env)
        inputs.scan(settings.check.scan_s)
        inputs.require_answers(settings.algorithm.uses_rewards)
        if note := settings.algorithm.idle_clip():
            say(note)
        checkpoints = Checkpoints(folder, settings, inputs)
        best = None
        if settings.trainer.best is not None:
            best = Best(folder, settings, Conditions.of(settings, inputs))
        logs = cleanup.enter_context(MetricsLog(folder, settings, inputs.data))
        cleanup.enter_context(connected())
        cluster = Cluster.survey(settings.cluster.wait_s)
        samples = "data.val" in sources or not settings.algorithm.supervised
        media, judges = inputs.most_media(), inputs.scorer.served
        table = role_table(settings, inputs.spec, media, cluster, True, samples, judges)
        restarts, signals = Restarts(settings.cluster.max_restarts), StopSignals()

        def attempt() -> None:
            with ExitStack() as ending, ExitStack() as workers:
                roles = Roles(table, cluster, settings, workers, restarts, folder, True, inputs.env)
                inputs.scorer.use_servers(roles.judges)
                resume.keep_finished_model(folder)
                write_settings(settings, folder)
                write_origin(folder, from_python)
                say(f"Writing to {folder}")
                checkpoints.restore(roles.actor)
                source = open_source(settings, inputs, roles, checkpoints.progress)
                run = Run(settings, inputs, roles, source, logs, checkpoints, best, signals)
                with run.saving_on_stop():
                    loop.train(run, source, roles, settings)
                ending.enter_context(signals.held(then_stop=False))  # The run is ending anyway.
                for name in ("adapter", "model") if settings.model.lora.rank else ("model",):
                    with whole_or_absent(folder / name) as partial:
                        roles.actor.save_model(partial, adapter_only=name == "adapter")

        with signals.listening():
            try:
                _until_done(attempt, restarts, signals)
            except (UserError, TrainingError, KeyboardInterrupt, SystemExit):
                if checkpoints.last:  # Other settings, or inputs from Python, mean another folder.
                    step = checkpoints.progress.step
                    say(f"With trainer.output_dir={folder}, the run resumes after step {step}.")
                raise
    _summarise(folder, time.monotonic() - start)
    return folder


def _summarise(folder: Path, seconds: float) -> None:
    say(f"Finished in {duration(seconds)}.", "bold")
    figures = [line.get("val/reward") for line in read_lines(folder / "metrics.jsonl")]
    if len(known := [figure for figure in figures if figure is not None]) > 1:
        say(f"Validation reward went from {known[0]:.3f} to {known[-1]:.3f}.")
    if kept := read_best(folder):
        say(f"Best:   {folder / BEST} (step {kept['step']})")
    say(f"Model:  {folder / 'model'}\nReport: {folder / 'report.html'}")


def _until_done(attempt: Callable[[], None], restarts: Restarts, signals: StopSignals) -> None:
    while True:
        try:
            return attempt()
        except WorkerLost as lost:
            if signals.received:
                warn(str(lost))
                break
            restarts.spend(lost, "Starting all workers again, from the last checkpoint.")
        except KeyboardInterrupt:
            if not signals.received:
                raise
            break
    if signals.received == signal.SIGINT:
        raise KeyboardInterrupt  # A notebook's cell stops, and its kernel goes on.
    say(f"Stopped by {signals.received.name}.", "bold")
    raise SystemExit(128 + signals.received)
