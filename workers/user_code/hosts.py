"""Keeps `env.workers` hosts of environments running: one that is lost is started again."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

import ray

from rlvlm.console import say, warn
from rlvlm.errors import TrainingError, UserError
from rlvlm.workers.data.client import DataClient
from rlvlm.workers.runtime.event_loop import cancel, together
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.placement import Placement
from rlvlm.workers.runtime.starting import Reminder
from rlvlm.workers.runtime.survey import POLL_S
from rlvlm.workers.user_code.env_setup import EnvSetup
from rlvlm.workers.user_code.host_nodes import Node, answers, living_nodes, spread, with_room
from rlvlm.workers.user_code.process import DIED
from rlvlm.workers.user_code.remote import LONGEST_SILENCE_S, HostClient

CLOSE_TIMEOUT_S = 20
WAIT_POLL_S = 0.25
#: The pause after a replacement has failed to start doubles up to this.
LONGEST_PAUSE_S = 60
#: A node that shuts down may fail an episode this long before it ends the host: by ending what the
#: environment talks to, or its very process. Each such failure makes its group wait as long.
SHUTDOWN_S, SHUTDOWN_AFTER_DEATH_S = 1.0, 5.0


class Hosts:
    def __init__(
        self,
        setup: EnvSetup,
        placement: Placement,
        data: DataClient,
        add_place: Callable[[str], Awaitable[str]],
        is_restart: bool,
    ) -> None:
        """Chooses their nodes. `add_place` gets data workers ready for a new host on a node.

        After a restart, those that have no room yet are treated as lost, and not refused.
        """
        self._setup = replace(setup, code=setup.code.with_absolute_paths())
        self._placement, self._data, self._add_place = placement, data, add_place
        self._count, self._resources = setup.env.workers or 1, setup.env.resources
        self._first_nodes = spread(self._count, self._nodes(), self._resources)
        if len(self._first_nodes) < self._count and not is_restart:
            raise UserError(
                f"The Ray cluster's nodes have room for {len(self._first_nodes)} hosts with "
                f"env.resources={self._resources}, and env.workers asks for {self._count}."
            )
        #: By their numbers, those that are ready, starting, or about to be replaced.
        self._hosts: dict[int, HostClient] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._failed_starts, self._last_error = Counter[str](), ""
        #: One group waits for a host, and the others wait for that group.
        self._waiting = asyncio.Lock()
        #: How many have been lost since the last step's metrics.
        self.lost = 0

    async def start(self) -> None:
        await together(self._start_first(*pair) for pair in enumerate(self._first_nodes))
        self._watchers = [asyncio.create_task(self._watch(number)) for number in range(self._count)]

    async def close(self) -> None:
        """Returns once their environments have been closed, or their host is lost."""
        try:
            await cancel(self._watchers)
            calls = [c for host in self._ready() for c in host.each(lambda a: a.close.remote())]
            if closing := [asyncio.ensure_future(call.result_however_late()) for call in calls]:
                await asyncio.wait(closing, timeout=CLOSE_TIMEOUT_S)
                await cancel(closing)
        finally:
            for host in self._hosts.values():
                ray.kill(host.actor)

    async def host_for(self, group_number: int) -> HostClient:
        """Groups go round the hosts that are ready. If none is, this waits for one."""
        settings, reminder = self._placement.settings, Reminder()
        wait_s = settings.wait_s
        async with self._waiting:
            while not (ready := self._ready()):
                if not self._placement.intact():
                    raise WorkerLost("cluster", "A node died that had a part of a model.")
                # A start that is under way may finish, but later ones can't prolong the wait.
                limit_s = wait_s + (settings.start_timeout_s if self._hosts else 0)
                if time.monotonic() - reminder.began > limit_s:
                    raise TrainingError(
                        "Every host of environments is lost, and no node could start one with "
                        f"env.resources={self._resources} in {wait_s:g} s (cluster.wait_s). "
                        f"{self._last_error}".strip()
                    )
                reminder.waiting_for("a host of environments")
                await asyncio.sleep(WAIT_POLL_S)
        return ready[group_number % len(ready)]

    async def check_lost_after(self, host: HostClient, error: BaseException) -> bool:
        """Whether the error of a group on this host comes from the host's loss.

        It may be of any kind: a data worker can miss a dead host's files before Ray reports it.
        """
        if isinstance(error, WorkerLost) and (node := self._data.drop_node_of(error)):
            for other in self._hosts.values():
                if other.node == node:  # Nothing is left there to read their images.
                    other.lose(error)
        return not await host.check_alive()

    def _ready(self) -> list[HostClient]:
        return [host for _, host in sorted(self._hosts.items()) if host.is_ready]

    def _nodes(self) -> list[Node]:
        return living_nodes({node for node, _ in self._placement.slots})

    async def _start_first(self, number: int, node: str) -> None:
        """A failure here would most likely return, unless the node has gone."""
        settings = self._placement.settings
        try:
            await self._start(number, node, settings.wait_s + settings.start_timeout_s)
        except (WorkerLost, UserError) as error:
            if isinstance(error, UserError) and DIED not in str(error):
                raise
            await asyncio.sleep(SHUTDOWN_AFTER_DEATH_S)
            if await answers(node, LONGEST_SILENCE_S):
                raise
            self.lost += 1
            warn(f"{error}\nThe node of env host {number} has gone. Replacing the host.")

    async def _start(self, number: int, node: str, limit_s: float) -> None:
        log, timeout_s = self._placement.new_log("env", number), self._placement.settings.timeout_s
        host = self._hosts[number] = HostClient(number, node, self._setup, log, timeout_s)
        try:
            _, host.place = await together([host.load(limit_s), self._add_place(node)])
        except BaseException:
            ray.kill(self._hosts.pop(number).actor)
            raise

    async def _watch(self, number: int) -> None:
        while True:
            old_node = None
            if host := self._hosts.get(number):
                await host.watch()
                self.lost, old_node = self.lost + 1, host.node
                warn(f"{host.loss.result()}\nReplacing the host. Its groups are played again.")
                if self._resources:  # Ray takes a moment to show them as free.
                    await asyncio.sleep(POLL_S)
            await self._replace(number, old_node)

    async def _replace(self, number: int, old_node: str | None) -> None:
        """It looks for as long as the run lasts, while the other hosts play the groups."""
        self._hosts.pop(number, None)
        pause_s = float(POLL_S)
        while True:
            node = None
            try:
                if node := self._node_for_replacement(old_node):
                    await self._start(number, node, self._placement.settings.start_timeout_s)
                    del self._failed_starts[node]
                    self._last_error = ""
                    say(f"Started {self._hosts[number].label()}.")
                    return
            except Exception as error:
                self._failed_starts.update([node] if node else [])
                self._last_error = f"A replacement for env host {number} did not start: {error}"
                warn(self._last_error)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s)

    def _node_for_replacement(self, old_node: str | None) -> str | None:
        taken = [host.node for host in self._hosts.values() if not host.loss.done()]
        usable = [
            node.id
            for node in with_room(self._nodes(), self._resources, taken)
            if node.has_free(self._resources)
        ]
        return min(usable, key=lambda n: (self._failed_starts[n], n != old_node), default=None)
