"""The Ray actor that puts a host of environments on another node."""

import os
from collections.abc import Callable
from typing import Any

import ray

from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.worker import Process
from rlvlm.workers.user_code.environments import EnvHost, EnvSetup


class RemoteEnvHost:
    def __init__(self, setup: EnvSetup, log: WorkerLog | None) -> None:
        if log:
            log.capture()
        self._host = EnvHost(setup)

    async def where(self) -> Process:
        node = ray.get_runtime_context().get_node_id()
        return Process(os.getpid(), ray.util.get_node_ip_address(), node)

    async def load(self) -> None:
        """Imports the user's code now, so that a library that this node lacks shows early."""
        (await self._host.pool.take()).stop()

    async def run_method(self, lease: int, method: Callable[..., Any], args: tuple) -> Any:
        return await self._host.run_method(lease, method, args)

    async def release(self, lease: int, has_ended_well: bool) -> None:
        self._host.release(lease, has_ended_well)

    async def close(self) -> None:
        await self._host.close()
