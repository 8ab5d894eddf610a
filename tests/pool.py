"""Ray workers that stay up between tests, since each takes seconds to import torch."""

import time
from contextlib import suppress
from pathlib import Path

import psutil
import ray
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rlvlm.workers.runtime.activity import dump_stacks
from rlvlm.workers.runtime.placement import start_local_workers

# The processes that each role takes, in order. No test needs both roles that share a number.
PLACES = {"actor": [0, 1, 2, 3], "reference": [3, 2], "rollout": [4, 2], "data": [5]}
PLACES["teacher"] = PLACES["reference"]


class Pool:
    def __init__(self, cleanup):
        self.cleanup, self.workers, self.worlds, self.processes = cleanup, {}, {}, {}

    def __call__(self, role, count):
        places = PLACES[role][:count]
        new = [place for place in places if not self._alive(place)]
        self.workers |= dict(zip(new, start_local_workers(len(new), self.cleanup), strict=True))
        ray.get([self.workers[place].__ray_call__.remote(_share_gloo) for place in new])
        for place in new:
            self.processes[place] = psutil.Process(ray.get(self.workers[place].where.remote()).pid)
        workers = [self.workers[place] for place in places]
        trains = role in ("actor", "reference", "teacher")
        if trains and any(self.worlds.get(place) != workers for place in places):
            ray.get([worker.__ray_call__.remote(_leave_world) for worker in workers])
            self.worlds |= dict.fromkeys(places, workers)
        return workers

    def stacks(self):
        """What each worker is doing. It is asked by a signal, since it may answer no call."""
        found = []
        for place, process in self.processes.items():
            with suppress(psutil.Error, OSError), Path(f"/proc/{process.pid}/fd/2").open() as log:
                log.read()  # Skips its earlier output.
                dump_stacks(process.pid)
                time.sleep(0.5)
                found.append(f"Worker {place}, {process.status()}:\n{log.read()}")
        return "\n".join(found)

    def _alive(self, place):
        try:
            return ray.get(self.workers[place].where.remote())
        except (KeyError, ray.exceptions.RayActorError):
            return False


def _leave_world(worker):
    worker.engine = None
    if dist.is_initialized():
        c10d.destroy_process_group()


def _share_gloo(worker):
    """Each gloo device polls in a thread until the process ends, and dozens would take the CPU."""
    device = dist.ProcessGroupGloo.create_device(interface="lo")

    class OnOneDevice(dist.ProcessGroupGloo):
        def __init__(self, store, rank, size, timeout):
            options = self._Options()
            options._devices, options._timeout = [device], timeout
            super().__init__(store, rank, size, options)

    c10d.ProcessGroupGloo = OnOneDevice
