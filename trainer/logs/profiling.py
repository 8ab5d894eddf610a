"""Writes torch profiler traces of `trainer.profile_step`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlvlm.console import say
from rlvlm.settings import TrainerSettings
from rlvlm.trainer.team import Team


@contextmanager
def profiled(team: Team, step: int, settings: TrainerSettings) -> Iterator[None]:
    if step != settings.profile_step:
        yield
        return
    for group in team.groups:
        group.result(group.hosts[0].start_profile.remote(), 0)
    yield
    folder = Path(str(settings.output_dir), "profile")
    folder.mkdir(exist_ok=True)
    for group in team.groups:
        if trace := group.result(group.hosts[0].stop_profile.remote(), 0):
            (folder / f"step_{step:06d}_{group.name}.json.gz").write_bytes(trace)
    say(f"The traces of step {step} are in {folder}")
