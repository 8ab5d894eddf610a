"""Runs a table of roles, knowing none by name: starts them, shares out the GPUs, and recovers."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import ray

from rlvlm.console import say, warn
from rlvlm.errors import TrainingError
from rlvlm.workers.runtime.client import Call, Client
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.placement import Placement
from rlvlm.workers.runtime.slots import Demand
from rlvlm.workers.runtime.starting import gather_starting


class Offloadable(Protocol):
    def hold(self, parts: Collection[str]) -> None: ...


E = TypeVar("E", bound=Offloadable)
T = TypeVar("T")


@dataclass(frozen=True)
class Role:
    name: str
    #: The class through which the driver calls this role's workers.
    client: type["RoleClient[Any]"]
    #: A key of that client's ENGINES, and the argument that the engine starts with.
    engine: str
    setup: Any
    #: Its size, and what must share a node.
    demand: Demand
    #: Losing one of its workers restarts the run from the last checkpoint.
    stateful: bool = False
    #: On shared GPUs, it starts before the other roles, and is offloaded before the next does.
    starts_alone: bool = False
    #: The role whose weights it runs.
    weights_from: str | None = None
    #: The per-token field that gets its frozen log-probs, and the phase in which that is timed.
    fills: tuple[str, str] | None = None


class WorkLock(asyncio.Lock):
    """Held while a role's workers are at work. Roles that share GPUs share one."""

    def __init__(self) -> None:
        super().__init__()
        #: The roles that its next holder must first replace, if the last was cancelled meanwhile.
        self.broken: list[str] = []


class RoleClient(Client[E], ABC):
    """A role's workers. The object outlives them when they are replaced."""

    def __init__(self, role: Role, supervisor: "Supervisor", workers: Sequence[Any]) -> None:
        super().__init__(role.name, workers, supervisor.placement.settings.timeout_s)
        self.role, self.supervisor = role, supervisor
        #: Which parts of the engine are on the GPU, if that is known.
        self.held: frozenset[str] | None = None
        self.lock = WorkLock()
        if supervisor.placement.shares_gpus and not role.demand.apart:
            self.lock = supervisor.shared_gpus

    @abstractmethod
    async def load(self) -> list[Call[Any]]:
        """Starts an engine in each worker, and gives those calls without waiting for them."""

    async def loaded(self) -> list[str]:
        """Called once the engines are up. Gives notes for the user."""
        return []

    async def run(self, work: Callable[[], Awaitable[T]], parts: Collection[str] = ()) -> T:
        """Does `work` once the workers are free, with those parts of their engine on the GPUs.

        If a worker that keeps no state is lost, it is replaced, and `work` is done again.
        """
        async with self.lock:
            broken = self.lock.broken
            while True:
                try:
                    while broken:
                        await self.supervisor.replace(broken[-1])
                        broken.pop()
                    if parts:
                        await self.supervisor.make_room({self.name: parts})
                    return await work()
                except WorkerLost as lost:
                    if not self.supervisor.can_replace(lost):
                        raise
                    self.supervisor.restarts.spend(lost, f"Replacing the {lost.role} workers.")
                    broken[:] = [*(name for name in broken if name != lost.role), lost.role]

    async def hold(self, parts: Collection[str]) -> None:
        if self.held != (wanted := frozenset(parts)):
            self.held = None
            await self.call(Offloadable.hold, wanted)
            self.held = wanted

    def log(self, worker: int) -> WorkerLog | None:
        return self.supervisor.placement.logs.get((self.name, worker))


@dataclass
class Restarts:
    """Bounds how often a run recovers from lost workers."""

    limit: int
    total = _in_a_row = _furthest = 0
    #: Whether the workers have all come up once.
    started = False
    _losses: list[WorkerLost] = field(default_factory=list)

    def take_losses(self) -> list[WorkerLost]:
        """Those that were recovered from since the last time."""
        losses, self._losses = self._losses, []
        return losses

    def reached(self, step: int) -> None:
        """Only a new step counts, or a fault that returns at one step would repeat for ever."""
        if step > self._furthest:
            self._furthest, self._in_a_row = step, 0

    def spend(self, lost: WorkerLost, remedy: str) -> None:
        if not self.started or (lost.in_setup and not self._furthest):
            again = "A failure at the start is not retried, since it would most likely return."
            raise TrainingError(f"{lost}\n{again}") from lost
        if self._in_a_row >= self.limit:
            raise TrainingError(
                f"{lost}\nGiving up after {self.limit} restarts with no new step "
                "(cluster.max_restarts). The same command resumes from the last checkpoint."
            ) from lost
        self._losses.append(lost.with_traceback(None))
        self.total += 1
        self._in_a_row += 1
        warn(f"{lost}\n{remedy}")


class Supervisor:
    def __init__(self, placement: Placement, restarts: Restarts) -> None:
        self.placement, self.restarts = placement, restarts
        self.clients: dict[str, RoleClient[Any]] = {}
        self.shared_gpus = WorkLock()

    async def start(self, table: Sequence[Role]) -> None:
        """Starts the processes. `load` then starts their engines."""
        workers = await self.placement.start(*(role.name for role in table))
        self.clients = {role.name: role.client(role, self, workers[role.name]) for role in table}

    async def add(self, role: Role, beside: str) -> None:
        """Starts one more role, in the slots of another that has as many workers."""
        async with self.clients[beside].lock:
            await self.make_room({})
            self.placement.plan[role.name] = self.placement.plan[beside]
            workers = (await self.placement.start(role.name))[role.name]
            self.clients[role.name] = role.client(role, self, workers)
            try:
                await self.load(role.name)
            except BaseException:
                del self.clients[role.name]
                for worker in workers:
                    ray.kill(worker)
                raise

    async def load(self, *names: str, beside: Sequence[Call[Any]] = ()) -> None:
        """Roles load side by side, after those that must start alone. `beside` is awaited too."""
        clients, loading = [self.clients[name] for name in names], []
        limit_s = self.placement.settings.start_timeout_s
        for client in sorted(clients, key=lambda client: not client.role.starts_alone):
            loading += await client.load()
            if client.role.starts_alone and self.placement.shares_gpus:
                await gather_starting(loading, limit_s)
                await client.hold(())
        await gather_starting([*loading, *beside], limit_s)
        notes = [note for client in clients for note in await client.loaded()]
        for note in dict.fromkeys(notes):
            say(note)

    async def make_room(self, needs: Mapping[str, Collection[str]]) -> None:
        """On shared GPUs, leaves only these parts of each role's engine there."""
        if not self.placement.shares_gpus:
            return
        for name, client in self.clients.items():  # Every role offloads before any loads.
            if not client.role.demand.apart:
                await client.hold(set(needs.get(name, ())) & (client.held or frozenset()))
        for name, parts in needs.items():
            await self.clients[name].hold(parts)

    def can_replace(self, lost: WorkerLost) -> bool:
        client = self.clients.get(lost.role)
        return bool(client and not client.role.stateful and self.placement.intact())

    async def replace(self, name: str) -> None:
        """Replaces all of a role's workers, since the others may be stuck in the same call."""
        client = self.clients[name]
        for worker in client.workers:
            ray.kill(worker)
        client.held = frozenset()
        if not client.role.demand.apart:  # The others may be at work, and needn't make room.
            await self.make_room({})
        client.attach((await self.placement.start(name))[name])
        client.held = None
        await self.load(name)
