"""The hosts of a run's environments, as its episodes see them: in the driver, or on other nodes."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager
from typing import Any

from rlvlm.episode import Group
from rlvlm.errors import TrainingError
from rlvlm.workers.data.client import DRIVERS_NODE
from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.user_code.environments import Environments
from rlvlm.workers.user_code.hosts import SHUTDOWN_AFTER_DEATH_S, SHUTDOWN_S, Hosts
from rlvlm.workers.user_code.process import DIED
from rlvlm.workers.user_code.remote import HostClient

#: Calls a method of `EnvRunner`, which may give a Failure, or one of `RunningAgent`.
CallEnv = Callable[..., Awaitable[Any]]
#: Gives a group its episodes, under the number that it is called with.
PlayGroup = Callable[[int], Coroutine[Any, Any, None]]
_leases = itertools.count()


class EnvClient:
    """A group's episodes all run on one host. If that is lost, they all start again on another."""

    def __init__(self, environments: Environments, hosts: Hosts | None, most_replays: int) -> None:
        """Without `hosts`, the driver is the only one."""
        self.environments, self._hosts, self._most_replays = environments, hosts, most_replays
        self._lease_slots = asyncio.Semaphore(environments.settings.concurrency)
        #: The host of each group that is playing, by the group's number.
        self._host_of: dict[int, HostClient] = {}
        self._replays = 0

    async def play(self, group: Group, numbers: Iterator[int], play_group: PlayGroup) -> None:
        """Calls `play_group`, and again each time that its host is lost.

        Each try has a new number, so that it is not mixed up with what is left of the last.
        """
        if not (hosts := self._hosts):
            await play_group(next(numbers))
            return
        prompt = group.prompt
        for replays in itertools.count():
            number = next(numbers)
            host = await hosts.host_for(number)
            # The lost host's neighbours may be dead too, and trying one isn't a replay.
            while replays and not await host.check_alive():
                host = await hosts.host_for(number)
            if await self._play_on(host, group, number, play_group):
                return
            if replays == self._most_replays:
                raise TrainingError(
                    f"{host.loss.result()}\nGiving up on row {group.row}, whose episodes lost "
                    f"their host, after {replays} replays (cluster.max_restarts). An "
                    "environment may be killing its host, or using up its node's memory."
                )
            self._replays += 1
            group.prompt, group.episodes = prompt, []

    def take_metrics(self) -> dict[str, float]:
        """The counts since the last time. There are none for a host that is in the driver."""
        if not self._hosts:
            return {}
        counts = {"env/lost_hosts": self._hosts.lost, "env/replayed_groups": self._replays}
        self._hosts.lost = self._replays = 0
        return {**counts}

    def node_of(self, group_number: int) -> str:
        """Where a playing group's images are, as `DataClient` names it."""
        place = self._host_of[group_number].place if self._hosts else DRIVERS_NODE
        assert place
        return place

    @asynccontextmanager
    async def lease_process(self, group_number: int) -> AsyncIterator[CallEnv]:
        """Holds a process, once `env.concurrency` allows, and gives the function that calls it."""
        lease, local = next(_leases), self.environments.local_host
        remote = self._host_of[group_number] if self._hosts else None

        async def call(method: Callable[..., Any], *args: Any) -> Any:
            return await (remote or local).run_method(lease, method, args)

        async with self._lease_slots:
            has_ended_well = False
            try:
                yield call
                has_ended_well = True
            finally:
                if remote is None:
                    local.release(lease, has_ended_well)
                else:
                    remote.actor.release.remote(lease, has_ended_well)

    async def _play_on(
        self, host: HostClient, group: Group, number: int, play_group: PlayGroup
    ) -> bool:
        """False if the host's loss has cut the episodes short, or may have failed one."""
        assert self._hosts
        self._host_of[number] = host
        playing = asyncio.create_task(play_group(number))
        try:
            either: list[asyncio.Future[Any]] = [playing, host.loss]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel([playing])
            del self._host_of[number]
        if playing.cancelled():
            return False
        if error := playing.exception():
            if await self._hosts.check_lost_after(host, error):
                return False
            raise error
        failures = [episode.env_failure for episode in group.episodes if episode.env_failure]
        if failures:
            has_died = any(DIED in failure for failure in failures)
            wait_s = SHUTDOWN_AFTER_DEATH_S if has_died else SHUTDOWN_S
            await asyncio.wait([host.loss], timeout=wait_s)
        return not failures or await host.check_alive()
