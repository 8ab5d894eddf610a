"""Writes torch profiler traces of `trainer.profile_step`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlvlm.console import say
from rlvlm.workers.runtime.client import Call, Client
from rlvlm.workers.runtime.event_loop import wait


@contextmanager
def profiled(roles: Collection[Client], step: int, folder: Path) -> Iterator[None]:
    for role in roles:
        wait(Call(role, 0, role.workers[0].start_profile.remote()).result())
    yield
    folder.mkdir(exist_ok=True)
    for role in roles:
        if trace := wait(Call[bytes](role, 0, role.workers[0].stop_profile.remote()).result()):
            (folder / f"step_{step:06d}_{role.name}.json.gz").write_bytes(trace)
    say(f"The traces of step {step} are in {folder}")
