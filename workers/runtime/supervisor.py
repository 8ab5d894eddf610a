"""Runs a table of roles, knowing none by name: starts them, shares out the GPUs, and recovers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import ray

from rlvlm.console import say, warn
from rlvlm.errors import TrainingError
from rlvlm.workers.runtime.client import Call, Client, WorkerLost
from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.placement import Placement
from rlvlm.workers.runtime.side_work import SideWork
from rlvlm.workers.runtime.slots import Demand
from rlvlm.workers.runtime.starting import gather_starting
from rlvlm.workers.runtime.timer import Timer


class Offloadable(Protocol):
    def hold(self, parts: Collection[str]) -> None: ...


E = TypeVar("E", bound=Offloadable)
T = TypeVar("T")
#: By role, the parts of its engine that must be on the GPUs.
Needs = Mapping[str, Collection[str]]


@dataclass(frozen=True)
class Role:
    name: str
    #: The class through which the driver calls this role's workers.
    group: type["RoleClient[Any]"]
    #: A key of that group's ENGINES, and the argument that the engine starts with.
    engine: str
    setup: Any
    #: Its size, and what must share a node.
    demand: Demand
    #: Losing one of its workers restarts the run from the actor's last checkpoint.
    stateful: bool = False
    #: On shared GPUs, it starts before the other roles, and is offloaded before the next does.
    starts_alone: bool = False
    #: The role whose weights it runs.
    weights_from: str | None = None
    #: The per-token field that gets its frozen log-probs, and the phase in which that is timed.
    fills: tuple[str, str] | None = None


class RoleClient(Client[E], ABC):
    """A role's workers. The object outlives them when they are replaced."""

    def __init__(self, role: Role, supervisor: "Supervisor", workers: Sequence[Any]) -> None:
        super().__init__(role.name, workers, supervisor.placement.settings.timeout_s)
        self.role, self.supervisor = role, supervisor
        #: Which parts of the engine are on the GPU, if that is known.
        self.held: frozenset[str] | None = None

    @abstractmethod
    def load(self) -> list[Call[Any]]:
        """Starts an engine in each worker, without waiting."""

    def loaded(self) -> list[str]:
        """Called once the engines are up. Gives notes for the user."""
        return []

    def log(self, worker: int) -> WorkerLog | None:
        return self.supervisor.placement.logs.get((self.name, worker))

    def hold(self, parts: Collection[str]) -> None:
        if self.held != (wanted := frozenset(parts)):
            self.held = None
            self.call(Offloadable.hold, wanted)
            self.held = wanted


@dataclass
class Restarts:
    """Bounds how often a run recovers from lost workers."""

    limit: int
    total = _in_a_row = _furthest = 0
    #: Whether the workers have all come up once.
    started = False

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
        self.total += 1
        self._in_a_row += 1
        warn(f"{lost}\n{remedy}")


class Supervisor:
    def __init__(self, table: Sequence[Role], placement: Placement, restarts: Restarts) -> None:
        """Starts the processes. `load` then starts their engines."""
        self.placement, self.restarts, self.timer = placement, restarts, Timer()
        self.side_work = SideWork()
        workers = placement.start(*(role.name for role in table))
        self.groups = {role.name: role.group(role, self, workers[role.name]) for role in table}

    def load(self, *names: str, beside: Sequence[Call[Any]] = ()) -> None:
        """Roles load side by side, after those that must start alone. `beside` is awaited too."""
        groups, loading = [self.groups[name] for name in names], []
        limit_s = self.placement.settings.start_timeout_s
        for group in sorted(groups, key=lambda group: not group.role.starts_alone):
            loading += group.load()
            if group.role.starts_alone and self.placement.takes_turns:
                gather_starting(loading, limit_s)
                group.hold(())
        gather_starting([*loading, *beside], limit_s)
        for note in dict.fromkeys(note for group in groups for note in group.loaded()):
            say(note)
        self.restarts.started = True

    def turn(self, needs: Needs) -> None:
        """On shared GPUs, offloads all else. Every role makes room before any takes it."""
        if self.placement.takes_turns:
            for name, group in self.groups.items():
                group.hold(set(needs.get(name, ())) & (group.held or frozenset()))
            for name, parts in needs.items():
                self.groups[name].hold(parts)

    def run(self, work: Callable[[], T], needs: Needs | None = None) -> T:
        """Does the work again if it loses a worker that keeps no state."""
        if self.side_work.is_running:  # A new worker would get the weights of half an update.
            return work()
        broken: list[str] = []
        while True:
            try:
                while broken:
                    self._replace(broken[-1])
                    broken.pop()
                if needs is not None:
                    self.turn(needs)
                return work()
            except WorkerLost as lost:
                if not self.can_replace(lost):
                    raise
                self.restarts.spend(lost, f"Replacing the {lost.group} workers.")
                broken = [*(name for name in broken if name != lost.group), lost.group]

    def can_replace(self, lost: Exception) -> bool:
        group = self.groups.get(lost.group) if isinstance(lost, WorkerLost) else None
        return bool(group and not group.role.stateful and self.placement.intact())

    def _replace(self, name: str) -> None:
        """Replaces the whole group, since its other workers may be stuck in the same call."""
        group = self.groups[name]
        for worker in group.workers:
            ray.kill(worker)
        group.held = frozenset()
        if not group.role.demand.apart:  # The others may be at work, and needn't make room.
            self.turn({})
        group.attach(self.placement.start(name)[name])
        group.held = None
        self.load(name)
