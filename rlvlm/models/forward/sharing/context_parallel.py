"""Context parallelism, as in DeepSpeed-Ulysses: ranks split the tokens, but in attention the heads.

A rank's tokens need not be consecutive, so each gets those of the pictures that its tower runs.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlvlm.to_device import to_device


class Unsplit:
    """One rank has the whole sequence."""

    def own_heads(self, values: Tensor) -> Tensor:
        """From (this rank's tokens, heads, ...) to (all tokens, this rank's heads, ...)."""
        return values

    def own_tokens(self, values: Tensor) -> Tensor:
        """Undoes `own_heads`."""
        return values

    def all_tokens(self, values: Tensor) -> Tensor:
        """From (this rank's tokens, ...) to (all tokens, ...)."""
        return self.own_heads(values[:, None])[:, 0]

    def of_own_tokens(self, values: Tensor) -> Tensor:
        """This rank's part of (all tokens, ...)."""
        return values

    def of_own_heads(self, weight: Tensor) -> Tensor:
        """This rank's part of a weight (heads, ...)."""
        return weight

    def summed(self, values: Tensor) -> Tensor:
        """The sum over the ranks. Each passes the gradient only to its own term."""
        return values


UNSPLIT = Unsplit()


class Split(Unsplit):
    def __init__(self, owners: Tensor, group: Any, device: torch.device) -> None:
        """`owners` (tokens,) has each token's rank in `group`."""
        self.group, self.ranks = group, group.size()
        self.counts = owners.bincount(minlength=self.ranks).tolist()
        self.own = [self.counts[group.rank()]] * self.ranks
        by_rank = owners.argsort(stable=True)
        self.by_rank, self.in_order = (
            to_device(by_rank, device),
            to_device(by_rank.argsort(), device),
        )

    def own_heads(self, values: Tensor) -> Tensor:
        # With few key-value heads, several ranks need a copy of each.
        if (copies := self.ranks // math.gcd(values.shape[1], self.ranks)) > 1:
            values = values.repeat_interleave(copies, 1)
        sent = values.unflatten(1, (self.ranks, -1)).transpose(0, 1).flatten(0, 1)
        received = Exchange.apply(sent, self.own, self.counts, self.group)
        return _Reorder.apply(received, self.in_order, self.by_rank)

    def own_tokens(self, values: Tensor) -> Tensor:
        sent = _Reorder.apply(values, self.by_rank, self.in_order)
        received = Exchange.apply(sent, self.counts, self.own, self.group)
        return received.unflatten(0, (self.ranks, -1)).transpose(0, 1).flatten(1, 2)

    def of_own_tokens(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.by_rank.split(self.counts)[self.group.rank()])

    def of_own_heads(self, weight: Tensor) -> Tensor:
        return weight.chunk(self.ranks)[self.group.rank()]

    def summed(self, values: Tensor) -> Tensor:
        total = values.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (values - values.detach())


def deal(
    tokens: int, pictures: Sequence[tuple[int, Tensor]], ranks: int, holders: dict[int, set[int]]
) -> Tensor:
    """Each token's rank. A picture's placeholders stay together, and text evens out the counts.

    `pictures` has each one's key and places. `holders` has the ranks that each key has gone to so
    far, and is updated. A picture goes to one of those again, unless they have their share.
    """
    owners, loads = torch.full((tokens,), -1), [0] * ranks
    for key, places in sorted(pictures, key=lambda pair: (pair[0] not in holders, -len(pair[1]))):
        known = holders.setdefault(key, set())
        with_room = [
            r for r in sorted(known) if loads[r] + len(places) <= math.ceil(tokens / ranks)
        ]
        rank = min(with_room or range(ranks), key=loads.__getitem__)
        known.add(rank)
        owners[places], loads[rank] = rank, loads[rank] + len(places)
    held = owners[owners >= 0].bincount(minlength=ranks)
    room = (math.ceil(tokens / ranks) - held).clamp(min=0)
    # Each rank's text is spread over the sequence, so the ranks share the head's work too.
    moments = torch.cat([(torch.arange(count) + 0.5) / count for count in room.tolist()])
    turns = torch.arange(ranks).repeat_interleave(room)[moments.argsort(stable=True)]
    return owners.masked_scatter(owners < 0, turns)


class Exchange(torch.autograd.Function):
    """An all-to-all of so many rows to each rank, and so many from each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, to: list[int], back: list[int], group: Any) -> Tensor:
        ctx.reverse = back, to, group
        received = rows.new_empty(sum(back), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), back, to, group)
        return received

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_rows: Tensor) -> Any:
        return Exchange.apply(by_rows, *ctx.reverse), None, None, None


class _Reorder(torch.autograd.Function):
    """A permutation of rows. Indexing's own gradient would sort them, to add up repeated ones."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, undoing: Tensor) -> Tensor:
        ctx.undoing = undoing
        return rows.index_select(0, order)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_rows: Tensor) -> Any:
        return by_rows.index_select(0, ctx.undoing), None, None
