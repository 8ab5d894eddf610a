"""The rollout workers, as the driver sees them."""

from collections.abc import Sequence
from typing import Any

from tensordict import TensorDict

from rlvlm.batch import join, prompt_lengths, take
from rlvlm.packing import balance
from rlvlm.settings import Sampling
from rlvlm.workers.group import WorkerGroup
from rlvlm.workers.rollout.engine import RolloutSetup
from rlvlm.workers.training_group import TrainingGroup

# Each engine, and the fields that it reads.
ENGINES = {
    "vllm": ("rlvlm.workers.rollout.vllm_engine:VllmEngine", ["raw_inputs"]),
    "transformers": (
        "rlvlm.workers.rollout.transformers_engine:TransformersEngine",
        ["position_ids", "multi_modal_inputs"],
    ),
}


class RolloutGroup(WorkerGroup):
    def __init__(self, hosts: Sequence[Any], engine: str, setup: RolloutSetup) -> None:
        """Returns at once, so that groups load side by side. `ready` waits."""
        super().__init__("rollout", hosts)
        engine_class, fields = ENGINES[engine]
        self.fields = ["row", "seed", "prompt_ids", *fields]
        self.bucket_bytes = setup.rollout.bucket_mb * 2**20
        self._starting = [host.start.remote(engine_class, setup) for host in hosts]

    def ready(self) -> None:
        self.results(self._starting)

    def generate(self, batch: TensorDict, sampling: Sampling) -> TensorDict:
        """Adds `sampling.n` completions to each row."""
        shares = [share for share in balance(prompt_lengths(batch), len(self.hosts)) if share]
        needed = batch.select(*self.fields)
        calls = [
            host.call.remote("generate", take(needed, share), sampling)
            for host, share in zip(self.hosts, shares, strict=False)
        ]
        order = [row for share in shares for row in share]
        sampled = take(join(self.results(calls)), sorted(range(len(order)), key=order.__getitem__))
        return batch.exclude(*sampled.keys()).update(sampled)

    def load_weights(self, source: TrainingGroup) -> None:
        """Buckets go from worker to worker. One is gathered while the one before is loaded."""
        self.call("begin_sync")
        loading: list[Any] = []
        for bucket in source.weight_buckets(self.bucket_bytes):
            self.results(loading)
            loading = [host.call.remote("load_bucket", bucket) for host in self.hosts]
        self.results(loading)
        self.call("finish_sync")
