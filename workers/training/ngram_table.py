"""An n-gram table whose rows are dealt out between the ranks, and never gathered.

FSDP would gather all of it for each pass: 95 GiB, for Qwen3.8-Flash-Next. Here a rank asks the
others for just the rows that its tokens need.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from rlvlm.models.forward.sharing.context_parallel import Exchange
from rlvlm.models.structure import table_parts
from rlvlm.weights import Weight
from rlvlm.workers.runtime.offload import local
from rlvlm.workers.training.fsdp_loading import LazyModel


class ShardedTable:
    """It takes over an `nn.Embedding`. All ranks make the same calls, in step."""

    def __init__(
        self,
        layer: Any,
        source: LazyModel,
        mesh: DeviceMesh,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is the one to compute in. A trained table keeps its own, for master weights."""
        self.layer, self.mesh, self.dtype = layer, mesh, dtype
        self.group, whole = mesh.get_group("shard"), layer.weight
        self.rows_each = math.ceil(len(whole) / self.group.size())
        self.rows = self._rows_of(self.group.rank())
        part = torch.empty(len(self.rows), whole.shape[1], dtype=whole.dtype, device=device)
        source.fill_rows(whole, self.rows.start, part)
        placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
        table = DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())
        layer.weight = nn.Parameter(table, whole.requires_grad)
        layer.forward = self._look_up

    def reduce_gradient(self) -> None:
        """Averages over all ranks, as FSDP does. The lookups have summed over a shard group."""
        if (gradient := self.layer.weight.grad) is not None:
            local(gradient).div_(self.mesh.size())
            if self.mesh.ndim > 1:
                dist.all_reduce(local(gradient), group=self.mesh.get_group("replicate"))

    def parts(self, name: str, config: Any) -> Iterator[Weight]:
        """Each of the parts that its files have, whole, on every rank."""
        own = local(self.layer.weight).detach()
        for part_name, rows in table_parts(name, len(self.layer.weight), config).items():
            part = own.new_empty(len(rows), own.shape[1], dtype=self.dtype)
            for rank in range(rows[0] // self.rows_each, rows[-1] // self.rows_each + 1):
                held = self._rows_of(rank)
                start, end = max(held.start, rows.start), min(held.stop, rows.stop)
                piece = part[start - rows.start : end - rows.start]
                if rank == self.group.rank():
                    piece.copy_(own[start - held.start : end - held.start])
                dist.broadcast(piece, group=self.group, group_src=rank)
            yield Weight((part_name,), part)

    def _rows_of(self, rank: int) -> range:
        return range(len(self.layer.weight))[rank * self.rows_each :][: self.rows_each]

    def _look_up(self, ids: Tensor) -> Tensor:
        wanted, places = ids.unique(return_inverse=True)  # Sorted, and so by rank.
        asked = (wanted // self.rows_each).bincount(minlength=self.group.size())
        dist.all_to_all_single(asking := torch.zeros_like(asked), asked, group=self.group)
        to, back = torch.stack([asked, asking]).tolist()
        rows = Exchange.apply(wanted, to, back, self.group) - self.rows.start
        found = self.layer.weight.to_local().index_select(0, rows).to(self.dtype)
        return nn.functional.embedding(places, Exchange.apply(found, back, to, self.group))
