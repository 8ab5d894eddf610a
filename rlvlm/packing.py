"""Decides which episodes run together: on which rank, and in which micro-batch.

A split is a list of (B, n) masks, which hold each chosen episode exactly once.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

import torch
from tensordict import TensorDict


@dataclass
class _Piece:
    """Some episodes of one group, which run behind one copy of its prompt."""

    row: int
    prompt: int
    lengths: dict[int, int]

    @property
    def tokens(self) -> int:
        return self.prompt + sum(self.lengths.values())

    def cut(self, budget: int) -> list["_Piece"]:
        pieces: list[_Piece] = []
        for index, length in self.lengths.items():
            if not pieces or pieces[-1].tokens + length > budget:
                pieces.append(_Piece(self.row, self.prompt, {}))
            pieces[-1].lengths[index] = length
        return pieces

    def halves(self) -> list["_Piece"]:
        items = list(self.lengths.items())
        return [_Piece(self.row, self.prompt, dict(items[start::2])) for start in (0, 1)]


def balance(costs: Sequence[int], bins: int) -> list[list[int]]:
    """Indices for each bin, with sums as even as a greedy choice makes them."""
    chosen: list[list[int]] = [[] for _ in range(bins)]
    loads = [0] * bins
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        lightest = loads.index(min(loads))
        chosen[lightest].append(index)
        loads[lightest] += costs[index]
    return [sorted(indices) for indices in chosen]


def rank_shares(batch: TensorDict, ranks: int, rows: Set[int] | None = None) -> list[torch.Tensor]:
    """Balances the tokens of `rows`, or of all. A group is cut only if a rank would be idle."""
    pieces = [group for group in _groups(batch) if rows is None or group.row in rows]
    while len(pieces) < ranks and (divisible := [p for p in pieces if len(p.lengths) > 1]):
        largest = max(divisible, key=lambda piece: piece.tokens)
        pieces.remove(largest)
        pieces += largest.halves()
    shares = balance([piece.tokens for piece in pieces], ranks)
    return [_mask(batch, [pieces[index] for index in share]) for share in shares]


def micro_batches(batch: TensorDict, budget: int, shared: bool) -> list[torch.Tensor]:
    """Shared groups are packed end to end; plain sequences are padded to the longest."""
    pieces = [piece for group in _groups(batch) for piece in group.cut(budget if shared else 0)]
    bins: list[list[_Piece]] = []
    loads: list[int] = []
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        for index, packed in enumerate(bins):
            cost = piece.tokens if shared else packed[0].tokens
            if loads[index] + cost <= budget:
                packed.append(piece)
                loads[index] += cost
                break
        else:
            bins.append([piece])
            loads.append(piece.tokens)
    return [_mask(batch, packed) for packed in bins]


def _groups(batch: TensorDict) -> list[_Piece]:
    prompts = batch["prompt_ids"].offsets().diff().tolist()
    pairs = zip(prompts, batch["completion_lengths"].tolist(), strict=True)
    return [
        _Piece(row, prompt, {index: length for index, length in enumerate(lengths) if length})
        for row, (prompt, lengths) in enumerate(pairs)
    ]


def _mask(batch: TensorDict, pieces: list[_Piece]) -> torch.Tensor:
    mask = torch.zeros_like(batch["completion_lengths"], dtype=torch.bool)
    for piece in pieces:
        mask[piece.row, list(piece.lengths)] = True
    return mask
