"""Decides which episodes run together: on which rank, and in which micro-batch.

Ranks wait for each other in every layer, so their k-th micro-batches should cost the same.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch
from tensordict import TensorDict

from rlvlm.batch import column
from rlvlm.episode import VisionFeatures

PROMPT = -1


@dataclass(frozen=True)
class Packing:
    """How an engine fills a micro-batch. Costs are in passes of one token through the layers."""

    #: The most tokens in a micro-batch.
    budget: int
    #: Shared groups lie end to end; plain sequences are padded to the longest.
    shared: bool = True
    #: The cost of one token's attention to another.
    pair_cost: float = 0.0
    #: The tower's cost for each of a prompt's `media_ids`.
    media_cost: float = 0.0
    media_ids: tuple[int, ...] = ()


class _Piece:
    """Some episodes of one group, which run behind one copy of its prompt."""

    def __init__(
        self, row: int, prompt: int, media: Counter[int], lengths: dict[int, int], packing: Packing
    ) -> None:
        """`media` counts the placeholders of each episode, and under PROMPT the prompt's."""
        self.row, self.prompt, self.media, self.packing = row, prompt, media, packing
        self.lengths, self.tokens = lengths, prompt + sum(lengths.values())
        pairs = prompt**2 / 2 + sum(n * (prompt + n / 2) for n in lengths.values())
        placeholders = sum(n for part, n in media.items() if part == PROMPT or part in lengths)
        self.cost = self.tokens + packing.pair_cost * pairs + packing.media_cost * placeholders

    def cut(self, budget: int) -> list["_Piece"]:
        parts: list[dict[int, int]] = []
        for index, length in self.lengths.items():
            if not parts or self.prompt + sum(parts[-1].values()) + length > budget:
                parts.append({})
            parts[-1][index] = length
        return [self._with(part) for part in parts]

    def halves(self) -> list["_Piece"]:
        return [self._with(dict(list(self.lengths.items())[start::2])) for start in (0, 1)]

    def _with(self, lengths: dict[int, int]) -> "_Piece":
        return _Piece(self.row, self.prompt, self.media, lengths, self.packing)


Bins = list[list[_Piece]]


def balance(costs: Sequence[float], bins: int) -> list[list[int]]:
    """Indices for each bin, with sums as even as a greedy choice makes them."""
    chosen: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0.0, index) for index in range(bins)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, lightest = loads[0]
        chosen[lightest].append(index)
        heapq.heapreplace(loads, (load + costs[index], lightest))
    return [sorted(indices) for indices in chosen]


def schedule(
    batch: TensorDict, ranks: int, packing: Packing, rows: Set[int] | None = None
) -> list[torch.Tensor]:
    """For each rank, (B, n): the number of each episode's micro-batch, from 1, or 0 if not its own.

    Only `rows` run, if given. A group is cut only to fit the budget, or if a rank would be idle.
    """
    limit = packing.budget if packing.shared else 0
    pieces = [piece for group in _groups(batch, packing, rows) for piece in group.cut(limit)]
    numbers = np.zeros((ranks, *batch["completion_lengths"].shape), np.int32)
    for rank, bins in enumerate(
        (_end_to_end if packing.shared else _padded)(pieces, ranks, packing)
    ):
        for number, packed in enumerate(bins, 1):
            for piece in packed:
                numbers[rank, piece.row, list(piece.lengths)] = number
    return list(torch.from_numpy(numbers))


def schedule_isolated(batch: TensorDict, ranks: int, packing: Packing) -> list[torch.Tensor]:
    """The same, with micro-batches that no other group can change, nor with them the rounding."""
    numbers = np.zeros((ranks, *batch["completion_lengths"].shape), np.int32)
    bins: Bins = []
    for group in _groups(batch, packing, None):
        if packing.shared:
            bins += [[piece] for piece in group.cut(packing.budget)]
        else:
            bins += _padded(group.cut(0), 1, packing)[0]
    bins.sort(key=lambda packed: -sum(piece.cost for piece in packed))
    for index, packed in enumerate(bins):
        for piece in packed:
            numbers[index % ranks, piece.row, list(piece.lengths)] = index // ranks + 1
    return list(torch.from_numpy(numbers))


def tokens_fed(micro: TensorDict, shared: bool) -> int:
    """The positions in a micro-batch's forward pass. An episode's last token is not among them."""
    lengths, prompts = micro["completion_lengths"], micro["prompt_ids"].offsets().diff()
    episodes = (lengths > 0).sum(1)
    return int((prompts * (1 if shared else episodes)).sum() + lengths.sum() - episodes.sum())


def _end_to_end(pieces: list[_Piece], ranks: int, packing: Packing) -> list[Bins]:
    """Spreads the pieces evenly over as few micro-batches as hold them, by their cost."""
    while len(pieces) < ranks and (divisible := [p for p in pieces if len(p.lengths) > 1]):
        pieces.remove(largest := max(divisible, key=attrgetter("cost")))
        pieces += largest.halves()
    costs, budget = [piece.cost for piece in pieces], packing.budget
    per_rank = math.ceil(sum(min(piece.tokens, budget) for piece in pieces) / budget / ranks)
    while True:
        bins = [
            [pieces[i] for i in chosen] for chosen in balance(costs, per_rank * ranks) if chosen
        ]
        if all(len(packed) == 1 or sum(p.tokens for p in packed) <= budget for packed in bins):
            bins.sort(key=lambda packed: -sum(piece.cost for piece in packed))
            return [bins[rank::ranks] for rank in range(ranks)]
        per_rank += 1 + per_rank // 32


def _padded(pieces: list[_Piece], ranks: int, packing: Packing) -> list[Bins]:
    """Each rank gets the same mix of lengths, and puts those that are alike together."""
    pieces = sorted(pieces, key=lambda piece: -piece.tokens)
    shares: list[Bins] = [[] for _ in range(ranks)]
    for index, piece in enumerate(pieces):
        bins = shares[index % ranks]
        if not bins or (len(bins[-1]) + 1) * bins[-1][0].tokens > packing.budget:
            bins.append([])
        bins[-1].append(piece)
    return shares


def _groups(batch: TensorDict, packing: Packing, rows: Set[int] | None) -> list[_Piece]:
    pairs = zip(column(batch, "prompt_ids"), batch["completion_lengths"].tolist(), strict=True)
    groups, observations = [], column(batch, "observations") if "observations" in batch else None
    prompts = column(batch, "multi_modal_inputs")
    for row, (ids, lengths) in enumerate(pairs):
        if rows is None or row in rows:
            count = sum(np.count_nonzero(ids.numpy() == token) for token in packing.media_ids)
            media = Counter({PROMPT: 0 if isinstance(prompts[row], VisionFeatures) else int(count)})
            for item in observations[row] if observations else ():
                if not isinstance(item.media, VisionFeatures):
                    media[item.episode] += len(item.positions)  # Nearly all are placeholders.
            present = {index: length for index, length in enumerate(lengths) if length}
            groups.append(_Piece(row, len(ids), media, present, packing))
    return groups
