"""The rollout workers, as the driver sees them."""

from collections.abc import Callable, Sequence
from typing import Any

from tensordict import TensorDict

from rlvlm.batch import join, prompt_lengths, take
from rlvlm.packing import balance
from rlvlm.settings import Sampling
from rlvlm.workers.rollout.engine import RolloutSetup
from rlvlm.workers.runtime.group import START_TIMEOUT_S, WorkerGroup
from rlvlm.workers.sync.stream import WeightSync

# Each engine, and the fields that it reads.
ENGINES = {
    "vllm": ("rlvlm.workers.rollout.vllm_engine:VllmEngine", ["raw_inputs"]),
    "transformers": (
        "rlvlm.workers.rollout.transformers_engine:TransformersEngine",
        ["position_ids", "multi_modal_inputs"],
    ),
}


class RolloutGroup(WorkerGroup):
    def __init__(
        self,
        hosts: Sequence[Any],
        engine: str,
        setup: RolloutSetup,
        timeout_s: float = START_TIMEOUT_S,
        route: str = "host",
        neighbours: list[list[int]] | None = None,
    ) -> None:
        """Returns at once, so that groups load side by side. `ready` waits."""
        super().__init__("rollout", hosts, timeout_s)
        engine_class, fields = ENGINES[engine]
        self.fields = ["row", "seed", "prompt_ids", *fields]
        self.sync = WeightSync(self, setup.rollout, route, neighbours)
        self._starting = [host.start.remote(engine_class, setup) for host in hosts]

    def ready(self) -> None:
        self.results(self._starting, START_TIMEOUT_S)

    def generate(self, batch: TensorDict, sampling: Sampling) -> TensorDict:
        """Adds `sampling.n` completions to each row."""
        return self.start_generating(batch, sampling)()

    def start_generating(self, batch: TensorDict, sampling: Sampling) -> Callable[[], TensorDict]:
        """Returns at once. Call the result to wait for the batch."""
        sampled_tokens = sampling.n * (sampling.max_tokens or 0)
        costs = [length + sampled_tokens for length in prompt_lengths(batch)]
        shares = [share for share in balance(costs, len(self.hosts)) if share]
        needed = batch.select(*self.fields)
        calls = [
            host.call.remote("generate", take(needed, share), sampling)
            for host, share in zip(self.hosts, shares, strict=False)
        ]

        def finish() -> TensorDict:
            order = [row for share in shares for row in share]
            restored = sorted(range(len(order)), key=order.__getitem__)
            sampled = take(join(self.results(calls)), restored)
            return batch.exclude(*sampled.keys()).update(sampled)

        return finish

    def load_weights(self, actor: WorkerGroup) -> None:
        self.sync.run(actor)
