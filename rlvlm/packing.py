"""Decides which leaves of the groups' trees run together: on which rank, and in which micro-batch.

Ranks wait for each other in every layer, so their k-th micro-batches should cost the same.
"""

import heapq
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

import numpy as np
from tensordict import TensorDict

from rlvlm.batch import column
from rlvlm.episode import VisionFeatures
from rlvlm.tree import NO_PARENT, Tree

#: One rank's, (B, most leaves): each leaf's micro-batch from 1, or 0 if it is another rank's.
Schedule = np.ndarray


@dataclass(frozen=True)
class Packing:
    """How an engine fills a micro-batch. Costs are in passes of one token through the layers."""

    #: The most tokens in a micro-batch.
    budget: int
    #: Trees lie end to end; plain sequences are padded to the longest.
    shared: bool = True
    #: The cost of one token's attention to another.
    pair_cost: float = 0.0
    #: The tower's cost for each placeholder.
    media_cost: float = 0.0


class _Group:
    def __init__(self, row: int, tree: Tree, media: dict[int, object], packing: Packing) -> None:
        self.row, self.tree, self.packing = row, tree, packing
        self.paths = [tree.path(leaf) for leaf in tree.leaves]
        #: For each node, the tokens before it.
        self.depths: list[int] = []
        for node in tree.nodes:
            is_root = node.parent == NO_PARENT
            above = 0 if is_root else self.depths[node.parent] + tree.nodes[node.parent].length
            self.depths.append(above)
        self.with_pixels = {n for n, item in media.items() if not isinstance(item, VisionFeatures)}

    def tokens_in(self, nodes: Set[int]) -> int:
        return sum(self.tree.nodes[node].length for node in nodes)


class _Piece:
    """Neighbouring leaves of one tree, with the nodes that lead to them."""

    def __init__(self, group: _Group, leaves: range) -> None:
        self.group, self.leaves = group, leaves
        self.tokens, pairs = 0, 0.0
        #: The placeholders of each picture that needs the tower, by its key.
        self.pictures: dict[int, int] = {}
        for number in {node for leaf in leaves for node in group.paths[leaf]}:
            node = group.tree.nodes[number]
            self.tokens += node.length
            pairs += node.length * (group.depths[number] + node.length / 2)
            if node.segment in group.with_pixels:
                self.pictures |= {p.key: len(p.placeholders) for p in node.pictures}
        tower = group.packing.media_cost * sum(self.pictures.values())
        self.cost = self.tokens + group.packing.pair_cost * pairs + tower

    def cut(self, budget: int) -> list["_Piece"]:
        """Into pieces that fit, or are one leaf, with the fewest tokens between them.

        A cut between two leaves repeats just what those two share.
        """
        if self.tokens <= budget or len(self.leaves) == 1:
            return [self]
        paths = [set(self.group.paths[leaf]) for leaf in self.leaves]
        lengths = [*map(self.group.tokens_in, paths)]
        shared = [0, *(self.group.tokens_in(one & other) for one, other in pairwise(paths))]
        # For the first 0, 1, ... leaves: the least tokens, the pieces, and the last one's start.
        best = [(0, 0, 0)]
        for end in range(1, len(paths) + 1):
            options, added = list[tuple[int, int, int]](), 0
            for start in reversed(range(end)):
                tokens = lengths[start] + added
                if options and tokens > budget:
                    break
                options.append((best[start][0] + tokens, best[start][1] + 1, -start))
                added += lengths[start] - shared[start]
            total, count, start = min(options)
            best.append((total, count, -start))
        pieces, end = [], len(paths)
        while end:
            start = best[end][2]
            pieces.append(_Piece(self.group, self.leaves[start:end]))
            end = start
        return pieces[::-1]

    def singles(self) -> list["_Piece"]:
        return [_Piece(self.group, range(leaf, leaf + 1)) for leaf in self.leaves]

    def halves(self) -> list["_Piece"]:
        middle = len(self.leaves) // 2
        return [_Piece(self.group, half) for half in (self.leaves[:middle], self.leaves[middle:])]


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
) -> list[Schedule]:
    """Only `rows` run, if given. A tree is cut only to fit, or if a rank would be idle."""
    trees = _trees(batch, packing, rows)
    if packing.shared:
        pieces = [piece for tree in trees for piece in tree.cut(packing.budget)]
        return _schedules(batch, _end_to_end(pieces, ranks, packing))
    return _schedules(batch, _padded([p for tree in trees for p in tree.singles()], ranks, packing))


def schedule_isolated(batch: TensorDict, ranks: int, packing: Packing) -> list[Schedule]:
    """The same, with micro-batches that no other group can change, nor with them the rounding."""
    bins: Bins = []
    for tree in _trees(batch, packing, None):
        if packing.shared:
            bins += [[piece] for piece in tree.cut(packing.budget)]
        else:
            bins += _padded(tree.singles(), 1, packing)[0]
    return _schedules(batch, _dealt(bins, ranks))


def splits_an_episode(batch: TensorDict, schedules: Sequence[Schedule]) -> bool:
    """Whether any episode has leaves in more than one micro-batch."""
    for row, tree in enumerate(column(batch, "tree")):
        if len({leaf.episode for leaf in tree.leaves}) < len(tree.leaves):
            places = {
                (tree.leaves[leaf].episode, rank, of_rank[row][leaf])
                for rank, of_rank in enumerate(schedules)
                for leaf in np.flatnonzero(of_rank[row])
            }
            if len({episode for episode, *_ in places}) < len(places):
                return True
    return False


def tokens_fed(micro: TensorDict, shared: bool) -> int:
    """The positions in a micro-batch's forward pass. A branch's last token is not among them."""
    trees: list[Tree] = column(micro, "tree")
    if not shared:
        trees = [tree.only([leaf])[0] for tree in trees for leaf in tree.leaves]
    return sum(sum(tree.fed_lengths()) for tree in trees)


def _end_to_end(pieces: list[_Piece], ranks: int, packing: Packing) -> list[Bins]:
    """Spreads the pieces evenly over as few micro-batches as hold them, by their cost."""
    while len(pieces) < ranks and (divisible := [p for p in pieces if len(p.leaves) > 1]):
        pieces.remove(largest := max(divisible, key=attrgetter("cost")))
        pieces += largest.halves()
    costs, budget = [piece.cost for piece in pieces], packing.budget
    per_rank = math.ceil(sum(min(piece.tokens, budget) for piece in pieces) / budget / ranks)
    while True:
        bins = [
            [pieces[i] for i in chosen] for chosen in balance(costs, per_rank * ranks) if chosen
        ]
        if all(len(packed) == 1 or sum(p.tokens for p in packed) <= budget for packed in bins):
            return _dealt(bins, ranks)
        per_rank += 1 + per_rank // 32


def _dealt(bins: Bins, ranks: int) -> list[Bins]:
    """By cost, so that ranks run alike micro-batches together, unless episodes span several.

    Then each rank gets a run of neighbours, in order. An image is then mostly on one rank, which
    runs the tower on it once, and can soon let its features go.
    """
    owners = [
        (piece.group.row, episode)
        for packed in bins
        for piece in packed
        for episode in {piece.group.tree.leaves[leaf].episode for leaf in piece.leaves}
    ]
    if len(set(owners)) == len(owners):
        bins = sorted(bins, key=lambda packed: -sum(piece.cost for piece in packed))
        return [bins[rank::ranks] for rank in range(ranks)]

    def place(packed: list[_Piece]) -> tuple[int, int]:
        largest = max(packed, key=attrgetter("cost"))
        return largest.group.row, largest.leaves.start

    bins = sorted(bins, key=place)
    return [[bins[i] for i in run] for run in np.array_split(np.arange(len(bins)), ranks)]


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


def _trees(batch: TensorDict, packing: Packing, rows: Set[int] | None) -> list[_Piece]:
    pairs = zip(column(batch, "tree"), column(batch, "multi_modal_inputs"), strict=True)
    return [
        _Piece(_Group(row, tree, media, packing), range(len(tree.leaves)))
        for row, (tree, media) in enumerate(pairs)
        if tree.leaves and (rows is None or row in rows)
    ]


def _schedules(batch: TensorDict, by_rank: list[Bins]) -> list[Schedule]:
    counts = [len(tree.leaves) for tree in column(batch, "tree")]
    numbers = np.zeros((len(by_rank), len(counts), max(counts)), np.int32)
    for rank, bins in enumerate(by_rank):
        for number, packed in enumerate(bins, 1):
            for piece in packed:
                numbers[rank, piece.group.row, piece.leaves.start : piece.leaves.stop] = number
    return list(numbers)
