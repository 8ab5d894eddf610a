"""The actor's or the reference's ranks, as the driver sees them."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict

from rlvlm.algorithm.objective import summarise
from rlvlm.algorithm.updates import groups_to_compute, mini_batches, with_loss_weights
from rlvlm.batch import keep_completions, merge_tokens, set_tokens
from rlvlm.packing import rank_shares
from rlvlm.workers.runtime.group import START_TIMEOUT_S, WorkerGroup
from rlvlm.workers.training.engine import TrainingSetup

ENGINES = {
    "fsdp": "rlvlm.workers.training.fsdp:FsdpEngine",
    "megatron": "rlvlm.workers.training.megatron.engine:MegatronEngine",
}
MODEL_FIELDS = (
    "prompt_ids",
    "position_ids",
    "multi_modal_inputs",
    "completion_ids",
    "completion_lengths",
)
LOSS_FIELDS = (
    "loss_mask",
    "rollout_log_probs",
    "old_log_probs",
    "ref_log_probs",
    "advantages",
    "loss_weights",
)


class TrainingGroup(WorkerGroup):
    def __init__(
        self,
        name: str,
        hosts: Sequence[Any],
        setup: TrainingSetup,
        timeout_s: float = START_TIMEOUT_S,
    ) -> None:
        """Returns at once, so that groups load side by side. `ready` waits."""
        super().__init__(name, hosts, timeout_s)
        self.setup = setup
        address = hosts[0].listen.remote()
        # Later than the driver's deadline, which names the workers.
        members = [(address, i, len(hosts), timeout_s + START_TIMEOUT_S) for i in range(len(hosts))]
        self._joining = [
            host.join.remote(*member) for host, member in zip(hosts, members, strict=True)
        ]
        self._starting = [host.start.remote(ENGINES[setup.actor.engine], setup) for host in hosts]
        self.data_ranks: list[int] = []
        self.skipped_in_a_row = self.most_skipped_in_a_row = 0

    def ready(self) -> list[str]:
        """Gives the engine's notes on how it runs this model."""
        self.results(self._joining, START_TIMEOUT_S)
        self.results(self._starting, START_TIMEOUT_S)
        described = self.call("describe")
        self.data_ranks = [data_rank for data_rank, _ in described]
        return described[0][1]

    def log_probs(
        self, batch: TensorDict, rows: Sequence[int] | None = None, method: str = "log_probs"
    ) -> torch.Tensor:
        """Flat, a value per completion token; 0 outside `rows`."""
        shares, results = self._run(method, batch.select(*MODEL_FIELDS), rows)
        pairs = zip(self.data_ranks, results, strict=True)
        found = {rank: values for rank, values in pairs if values is not None}
        return merge_tokens(batch, [(s, found[rank]) for rank, s in enumerate(shares) if s.any()])

    def update(self, batch: TensorDict, lr: float, max_tokens: int, seed: int) -> dict[str, float]:
        """All the optimizer steps of one rollout, and their metrics."""
        algorithm = self.setup.algorithm
        batch = batch.select(*MODEL_FIELDS, *LOSS_FIELDS, strict=False)
        batch["computed"] = groups_to_compute(batch, algorithm)
        if algorithm.mini_batches * algorithm.epochs > 1:
            set_tokens(batch, "old_log_probs", self.log_probs(batch, _computed(batch)))
        totals = []
        for part in mini_batches(batch, algorithm, seed):
            part = with_loss_weights(part, algorithm.aggregation, max_tokens)
            totals.append(self._run("update", part, _computed(part), lr)[1][0])
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if totals[-1]["skipped"] else 0
            self.most_skipped_in_a_row = max(self.most_skipped_in_a_row, self.skipped_in_a_row)
        skipped_groups = 1 - float(batch["computed"].float().mean())
        return summarise(totals) | {"groups/not_computed": skipped_groups}

    def _run(
        self, method: str, batch: TensorDict, rows: Sequence[int] | None, *args: Any
    ) -> tuple[list[torch.Tensor], list[Any]]:
        shares = rank_shares(batch, max(self.data_ranks) + 1, rows)
        parts = [keep_completions(batch, share) if share.any() else None for share in shares]
        pairs = zip(self.hosts, self.data_ranks, strict=True)
        return shares, self.results([h.call.remote(method, parts[r], *args) for h, r in pairs])


def _computed(batch: TensorDict) -> list[int]:
    return batch["computed"].nonzero().flatten().tolist()
