"""Writes torch profiler traces of `trainer.profile_step`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlvlm.console import say
from rlvlm.workers.runtime.client import Call, Client


@contextmanager
def profiled(groups: Collection[Client], step: int, folder: Path) -> Iterator[None]:
    for group in groups:
        Call(group, 0, group.workers[0].start_profile.remote()).result()
    yield
    folder.mkdir(exist_ok=True)
    for group in groups:
        if trace := Call[bytes](group, 0, group.workers[0].stop_profile.remote()).result():
            (folder / f"step_{step:06d}_{group.name}.json.gz").write_bytes(trace)
    say(f"The traces of step {step} are in {folder}")
