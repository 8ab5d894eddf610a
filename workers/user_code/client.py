"""The hosts of a run's environments, as its episodes see them: in the driver, or on other nodes."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlvlm.errors import UserError
from rlvlm.workers.data.client import DRIVERS_NODE
from rlvlm.workers.runtime.client import Call, Client, gather
from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.runtime.placement import Placement
from rlvlm.workers.user_code.environments import Environments
from rlvlm.workers.user_code.remote import RemoteEnvHost

#: Calls a method of `EnvRunner` with its arguments, and gives its result or a Failure.
CallEnv = Callable[..., Awaitable[Any]]
#: Ray's own resources, and the options by which an actor asks for them.
_RAY_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
CLOSE_TIMEOUT_S = 20
_leases = itertools.count()


class EnvClient:
    """A group's episodes all run on one host, which its number chooses."""

    def __init__(self, environments: Environments) -> None:
        self.environments = environments
        #: The node of each host. Its observations' images are in files there.
        self.nodes = [DRIVERS_NODE]
        self._remote: Client[Any] | None = None
        self._lease_slots = asyncio.Semaphore(environments.settings.concurrency)

    async def start_hosts(self, placement: Placement, cleanup: ExitStack) -> None:
        """Starts those that `env.workers` and `env.resources` ask for, if any."""
        settings, setup = self.environments.settings, self.environments.setup
        if not (settings.workers or settings.resources):
            return
        nodes = _spread(settings.workers or 1, settings.resources)
        options: dict[str, Any] = {"num_cpus": 0}
        options["max_concurrency"] = 2 * settings.concurrency + 1  # A call and a release each.
        options["resources"] = {
            k: n for k, n in settings.resources.items() if k not in _RAY_OPTIONS
        }
        options |= {_RAY_OPTIONS[k]: n for k, n in settings.resources.items() if k in _RAY_OPTIONS}
        setup, hosts = replace(setup, code=setup.code.with_absolute_paths()), []
        for number, node in enumerate(nodes):
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
            log = placement.new_log("env", number)
            hosts.append(ray.remote(RemoteEnvHost).options(**options).remote(setup, log))
            cleanup.callback(ray.kill, hosts[-1])
        self._remote = remote = Client[Any]("env", hosts, placement.settings.timeout_s)
        limit_s = placement.settings.wait_s + placement.settings.start_timeout_s

        async def refuse(late: Any) -> None:
            raise UserError(
                f"Ray did not start {len(late)} of env.workers={len(hosts)} hosts in "
                f"{limit_s:g} s. Is env.resources={settings.resources} free for each?"
            )

        processes = await gather(remote.each(lambda host: host.where.remote()), limit_s, refuse)
        await gather(remote.each(lambda host: host.load.remote()))
        here = ray.get_runtime_context().get_node_id()
        self.nodes = [
            DRIVERS_NODE if process.node == here else process.node for process in processes
        ]

    async def close(self) -> None:
        """Returns once the environments on other nodes have been closed, or their host is lost."""
        if self._remote:
            calls = self._remote.each(lambda host: host.close.remote())
            closing = [asyncio.ensure_future(call.result_however_late()) for call in calls]
            await asyncio.wait(closing, timeout=CLOSE_TIMEOUT_S)
            await cancel(closing)

    def node_of(self, group_number: int) -> str:
        return self.nodes[group_number % len(self.nodes)]

    @asynccontextmanager
    async def lease_process(self, group_number: int) -> AsyncIterator[CallEnv]:
        """Holds a process, once `env.concurrency` allows, and gives the function that calls it."""
        lease, host_index = next(_leases), group_number % len(self.nodes)
        local, remote = self.environments.local_host, self._remote

        async def call(method: Callable[..., Any], *args: Any) -> Any:
            if remote is None:
                return await local.run_method(lease, method, args)
            answer = remote.workers[host_index].run_method.remote(lease, method, args)
            return await Call(remote, host_index, answer).result()

        async with self._lease_slots:
            has_ended_well = False
            try:
                yield call
                has_ended_well = True
            finally:
                if remote is None:
                    local.release(lease, has_ended_well)
                else:
                    remote.workers[host_index].release.remote(lease, has_ended_well)


def _spread(hosts: int, resources: dict[str, float]) -> list[str]:
    """A node for each host, in turn. Ray puts an actor that asks for nothing anywhere."""
    # A head with no CPUs is one that is meant to be left alone.
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    totals = {node: total for node, total in totals.items() if resources or total.get("CPU")}
    chosen = [
        node
        for count in range(1, hosts + 1)
        for node, total in totals.items()
        if all(total.get(name, 0) >= count * amount for name, amount in resources.items())
    ]
    if len(chosen) < hosts:
        raise UserError(
            f"The Ray cluster's nodes have room for {len(chosen)} hosts with "
            f"env.resources={resources}, and env.workers asks for {hosts}."
        )
    return chosen[:hosts]
