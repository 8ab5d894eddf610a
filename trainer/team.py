"""The running worker groups: whose turn it is on the GPUs, and replacing one that is lost."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from tensordict import TensorDict

from rlvlm.batch import set_tokens
from rlvlm.console import say
from rlvlm.errors import UserError
from rlvlm.settings import Sampling, Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.staffing import Staffing
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.group import WorkerGroup, WorkerLost
from rlvlm.workers.runtime.placement import Cluster
from rlvlm.workers.runtime.restarts import Restarts
from rlvlm.workers.training.group import TrainingGroup

T = TypeVar("T")

# Where groups share GPUs: what each keeps in their memory during each phase.
TURNS = {
    "rollout": {"rollout": {"weights", "cache"}},
    "reference": {"reference": {"weights"}},
    "actor": {"actor": {"weights"}},
    "update": {"actor": {"weights", "optimizer"}},
    "sync": {"actor": {"weights"}, "rollout": {"weights"}},
    "nobody": {},
}


class Team:
    """`cleanup` ends the workers. A lost actor or node is the caller's to deal with."""

    def __init__(
        self,
        staffing: Staffing,
        cleanup: ExitStack,
        restarts: Restarts | None = None,
        shared_folder: Path | None = None,
    ) -> None:
        self.staffing, self.dtype = staffing, staffing.dtype
        self.restarts = restarts or Restarts(staffing.settings.cluster.max_restarts)
        self.placement = staffing.place(cleanup, restarted=self.restarts.total > 0)
        #: Whether the rollout engines hold the actor's weights.
        self.synced = False
        hosts = self.placement.start(*self.placement.plan)
        if shared_folder:
            require_shared(shared_folder, WorkerGroup("actor", hosts["actor"]))
        say("Loading the model. A Hub model is downloaded the first time, which can take minutes.")
        self.rollout = staffing.rollout(hosts["rollout"], self.placement)
        if self.placement.takes_turns:  # vLLM measures the GPU as it starts, and wants it empty.
            self.rollout.ready()
            self.rollout.hold(())
        self.actor = staffing.training("actor", hosts["actor"])
        #: None if there is no KL term, or if a LoRA actor serves as the reference.
        self.reference: TrainingGroup | None = None
        if "reference" in hosts:
            self.reference = staffing.training("reference", hosts["reference"])
        self.preparers = staffing.preparers(cleanup)
        for note in self.actor.ready():
            say(note)
        if self.reference:
            self.reference.ready()
        self.rollout.ready()

    @property
    def groups(self) -> list[WorkerGroup]:
        return [group for group in (self.rollout, self.actor, self.reference) if group]

    def generate(self, prompts: TensorDict, sampling: Sampling) -> TensorDict:
        return self.start_generating(prompts, sampling)()

    def start_generating(self, prompts: TensorDict, sampling: Sampling) -> Callable[[], TensorDict]:
        """Returns once the work is sent. Call the result to wait for the batch."""

        def start() -> Callable[[], TensorDict]:
            if not self.synced:
                self._sync()
            self._turn("rollout")
            return self.rollout.start_generating(prompts, sampling)

        started = [self._surviving(start)]
        return lambda: self._surviving(lambda: (started.pop() if started else start())())

    def with_ref_log_probs(self, batch: TensorDict) -> TensorDict:
        def log_probs() -> Any:
            if not self.reference:
                return self.actor_for("actor").log_probs(batch, method="base_log_probs")
            self._turn("reference")
            return self.reference.log_probs(batch)

        if self.actor.setup.algorithm.kl_coef:
            set_tokens(batch, "ref_log_probs", self._surviving(log_probs))
        return batch

    def update(self, batch: TensorDict, lr: float, max_tokens: int, seed: int) -> dict[str, float]:
        actor, self.synced = self.actor_for("update"), False
        return actor.update(batch, lr, max_tokens, seed)

    def sync(self) -> None:
        self._surviving(self._sync)

    def actor_for(self, phase: str) -> TrainingGroup:
        """The actor, with what the phase needs on its GPUs."""
        self._surviving(lambda: self._turn(phase))
        return self.actor

    def _sync(self) -> None:
        self._turn("sync")
        self.rollout.load_weights(self.actor)
        self.synced = True

    def _turn(self, phase: str) -> None:
        """All make room before any takes it."""
        if not self.placement.takes_turns:
            return
        wanted = {group: TURNS[phase].get(group.name, set()) for group in self.groups}
        if self.rollout.held is None or self.rollout.held - wanted[self.rollout]:
            self.synced = False
        for group, parts in wanted.items():
            group.hold(parts & (group.held or frozenset()))
        for group, parts in wanted.items():
            group.hold(parts)

    def _surviving(self, work: Callable[[], T]) -> T:
        """Does the work again if a rollout or reference worker is lost: they keep no state."""
        broken: list[str] = []
        while True:
            try:
                while broken:
                    self._replace(broken[-1])
                    broken.pop()
                return work()
            except WorkerLost as lost:
                if lost.group not in ("rollout", "reference") or not self.placement.intact():
                    raise
                self.restarts.spend(lost, f"Replacing the {lost.group} workers.")
                broken = [*(name for name in broken if name != lost.group), lost.group]

    def _replace(self, name: str) -> None:
        """The whole group: its other workers may be stuck halfway through the same call."""
        old = getattr(self, name)
        old.stop()
        old.held = frozenset()
        self._turn("nobody")
        hosts = self.placement.start(name)[name]
        if name == "rollout":
            self.rollout, self.synced = self.staffing.rollout(hosts, self.placement), False
        else:
            self.reference = self.staffing.training(name, hosts)
        getattr(self, name).ready()


def start_team(settings: Settings, inputs: Inputs, cleanup: ExitStack, trains: bool = True) -> Team:
    """For a command that has no checkpoint to restart from."""
    cleanup.enter_context(connected())
    return Team(
        Staffing(settings, inputs, Cluster.survey(settings.cluster.wait_s), trains), cleanup
    )


def require_shared(folder: Path, actor: WorkerGroup) -> None:
    """Each rank writes its own part of a checkpoint."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
        seen = actor.results([host.sees.remote(Path(probe.name)) for host in actor.hosts])
    if not all(seen):
        raise UserError(
            f"trainer.output_dir={folder} is not shared with {actor.label(seen.index(False))}. "
            "Choose a folder that every node mounts at the same path."
        )
