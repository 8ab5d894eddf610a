"""A host of environments on any node: its Ray actor, and the driver's side of that."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlvlm.errors import UserError
from rlvlm.workers.runtime.client import Call, Client, gather
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.worker import Process
from rlvlm.workers.user_code.env_setup import EnvSetup
from rlvlm.workers.user_code.environments import new_host

#: Ray's own resources, and the options by which an actor asks for them.
_RAY_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
PING_EVERY_S = 5
#: A host runs none of the user's code itself, so one that leaves a ping this long is hung.
LONGEST_SILENCE_S = 120


class RemoteEnvHost:
    def __init__(self, setup: EnvSetup, log: WorkerLog | None) -> None:
        if log:
            log.capture()
        self._host = new_host(setup)

    async def where(self) -> Process:
        node = ray.get_runtime_context().get_node_id()
        return Process(os.getpid(), ray.util.get_node_ip_address(), node)

    async def ping(self) -> None:
        """The answer shows that its event loop runs."""

    async def load(self) -> None:
        await self._host.load()

    async def run_method(self, lease: int, method: Callable[..., Any], args: tuple) -> Any:
        return await self._host.run_method(lease, method, args)

    async def release(self, lease: int, has_ended_well: bool) -> None:
        self._host.release(lease, has_ended_well)

    async def close(self) -> None:
        await self._host.close()


class HostClient(Client[Any]):
    """One host's process. A replacement is a new object, so one that is lost stays lost."""

    def __init__(
        self, number: int, node: str, setup: EnvSetup, log: WorkerLog | None, timeout_s: float
    ) -> None:
        self.number, self.node, self._log = number, node, log
        self._resources = wanted = setup.env.resources
        options: dict[str, Any] = {
            "num_cpus": 0,
            "resources": {name: n for name, n in wanted.items() if name not in _RAY_OPTIONS},
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
            # Each episode may have a long call open, and must still get its short ones through.
            "max_concurrency": 3 * setup.env.concurrency + 1,
        }
        options |= {_RAY_OPTIONS[name]: n for name, n in wanted.items() if name in _RAY_OPTIONS}
        self.actor: Any = ray.remote(RemoteEnvHost).options(**options).remote(setup, log)
        super().__init__("env", [self.actor], timeout_s)
        #: What `DataClient` calls the place of its images' files, once it has started.
        self.place: str | None = None
        #: Gets the cause when it is lost.
        self.loss: asyncio.Future[WorkerLost] = asyncio.get_running_loop().create_future()

    @property
    def is_ready(self) -> bool:
        return self.place is not None and not self.loss.done()

    def label(self, worker: int = 0) -> str:
        process = self.process(worker)
        return f"env host {self.number}" + (f" ({process})" if process else "")

    def log(self, worker: int) -> WorkerLog | None:
        return self._log

    async def load(self, limit_s: float) -> None:
        """Ray has `limit_s` to start the process, which then imports the user's code."""

        async def refuse(_: Any) -> None:
            raise UserError(
                f"Ray did not start {self.label()} in {limit_s:g} s. "
                f"Is env.resources={self._resources} free for each of env.workers?"
            )

        await gather(self.each(lambda actor: actor.where.remote()), limit_s, refuse)
        await gather(self.each(lambda actor: actor.load.remote()))

    async def run_method(self, lease: int, method: Callable[..., Any], args: tuple) -> Any:
        try:
            return await Call(self, 0, self.actor.run_method.remote(lease, method, args)).result()
        except WorkerLost as lost:
            self.lose(lost)
            raise

    async def check_alive(self) -> bool:
        """Pings it. If it is dead or hung, it is lost from then on."""
        limit_s = min(LONGEST_SILENCE_S, self.timeout_s)

        async def give_up(_: Any) -> None:
            raise WorkerLost(self.name, f"{self.label()} gave no answer in {limit_s:g} s.")

        if not self.loss.done():
            try:
                await gather(self.each(lambda actor: actor.ping.remote()), limit_s, give_up)
            except WorkerLost as lost:
                self.lose(lost)
        return not self.loss.done()

    async def watch(self) -> None:
        """Pings it until it is lost, which may happen while no episode calls it."""
        while await self.check_alive():
            await asyncio.wait([self.loss], timeout=PING_EVERY_S)

    def lose(self, cause: WorkerLost) -> None:
        if not self.loss.done():
            self.loss.set_result(cause)
            ray.kill(self.actor)  # A hung one still holds its resources.
