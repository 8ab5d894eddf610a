"""`rlvlm train`: runs a built-in loop on a session."""

from collections.abc import Sequence
from pathlib import Path

from rlvlm.console import say
from rlvlm.progress import doing
from rlvlm.settings import Settings
from rlvlm.trainer.loops import grpo, sft
from rlvlm.trainer.run import resume
from rlvlm.trainer.run.run import Given
from rlvlm.trainer.run.storage import Storage
from rlvlm.trainer.session.session import Session
from rlvlm.trainer.storage.folder import claimed_folder
from rlvlm.trainer.storage.paths import local_path


def sweep(jobs: Sequence[Settings]) -> None:
    """The jobs of a `--multirun`. Those that an earlier try finished are skipped."""
    unnamed = [settings for settings in jobs if not settings.trainer.output_dir]
    for settings, folder in zip(unnamed, unnamed and resume.default_folders(unnamed), strict=True):
        settings.trainer.output_dir = str(folder)
    for settings in jobs:
        folder = local_path(str(settings.trainer.output_dir), "trainer.output_dir")
        if settings.trainer.storage:  # Another machine may have finished it.
            with claimed_folder(settings, "train") as folder:
                Storage(folder, settings, may_differ=not any(settings is job for job in unnamed))
        if resume.is_finished(folder, settings):
            say(f"Skipping {folder}, which has finished.")
        else:
            run(settings)


def run(settings: Settings, given: Given | None = None) -> Path:
    with doing("training"), Session.for_built_in_loop(settings, given or Given()) as session:
        session.run(sft.train if settings.algorithm.supervised else grpo.train)
    return session.folder
