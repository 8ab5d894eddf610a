"""`rlvlm train`: checks the inputs, starts the workers, runs the loop and saves the model."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlvlm.errors import UserError
from rlvlm.settings import Settings
from rlvlm.trainer.console import duration, say
from rlvlm.trainer.loop import Loop
from rlvlm.trainer.preflight import open_inputs, require_answers
from rlvlm.trainer.run_folder import (
    claimed_folder,
    read_lines,
    refuse_earlier_run,
    whole_or_absent,
    write_settings,
)
from rlvlm.trainer.team import Team, start_team


def run(
    settings: Settings,
    train_data: Any = None,
    val_data: Any = None,
    rewards: Sequence[Callable[..., Any] | str] | None = None,
) -> Path:
    start = time.monotonic()
    sources = {"data.train": settings.data.train if train_data is None else train_data}
    val_data = settings.data.val if val_data is None else val_data
    if val_data is not None and settings.trainer.val_every:
        sources["data.val"] = val_data
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(claimed_folder(settings, "train"))
        refuse_earlier_run(folder)
        inputs = open_inputs(settings, sources, folder, cleanup, rewards)
        inputs.scan(settings.check.scan_s)
        require_answers(inputs, settings.reward.functions if rewards is None else rewards)
        if note := settings.algorithm.idle_clip():
            say(note)
        team = start_team(settings, inputs, cleanup)
        write_settings(settings, folder)
        say(f"Writing to {folder}")
        loop = Loop(settings, inputs, team, folder)
        try:
            loop.run()
        except UserError:
            # A late bad row or a broken reward says nothing against the steps before it.
            if loop.done:
                _save(team, settings, folder / "stopped")
                say(f"The model after step {loop.done} is in {folder / 'stopped/model'}")
            raise
        _save(team, settings, folder)
    _summarise(folder, time.monotonic() - start)
    return folder


def _save(team: Team, settings: Settings, folder: Path) -> None:
    if settings.model.lora.rank:
        with whole_or_absent(folder / "adapter") as partial:
            team.actor.call("save_adapter", partial)
    with whole_or_absent(folder / "model") as partial:
        team.actor.call("save_model", partial)


def _summarise(folder: Path, seconds: float) -> None:
    say(f"Finished in {duration(seconds)}. The model is in {folder / 'model'}", "bold")
    figures = [line.get("val/reward") for line in read_lines(folder / "metrics.jsonl")]
    if len(known := [figure for figure in figures if figure is not None]) > 1:
        say(f"Validation reward went from {known[0]:.3f} to {known[-1]:.3f}.")
