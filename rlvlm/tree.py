"""A group's calls as a prefix tree, in which all that they have in common stands once.

Two contexts share a node only as far as both their ids and their pixels agree. A group of single
completions is a prompt with n leaves. An episode that drops a screenshot forks just before it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from rlvlm.episode import NO_IDS, Group, Picture, Routes, Segment

NO_PARENT = -1


class Node(NamedTuple):
    """Consecutive tokens of one segment."""

    parent: int
    length: int
    #: The segment's number among the tree's, and the node's first token in it.
    segment: int
    start: int
    #: The position of the segment's first token, which its own positions are added to.
    base_position: int
    #: Where the segment's own positions start in the row's `position_ids`. None for plain text.
    positions: int | None
    pictures: tuple[Picture, ...]


class Leaf(NamedTuple):
    """The end of an episode's branch. Another branch may go on from there."""

    episode: int
    #: For each of its turns: the node, and the first token's place among the episode's ids.
    turns: tuple[tuple[int, int], ...]

    @property
    def node(self) -> int:
        return self.turns[-1][0]


@dataclass(frozen=True)
class Tree:
    """Nodes and leaves are in depth-first order, so neighbouring leaves share the most."""

    nodes: tuple[Node, ...]
    leaves: tuple[Leaf, ...]

    def path(self, leaf: Leaf) -> list[int]:
        """From the root."""
        path = [leaf.node]
        while (parent := self.nodes[path[-1]].parent) != NO_PARENT:
            path.append(parent)
        return path[::-1]

    def fed_lengths(self) -> list[int]:
        """Each node's tokens that go through the model. A last one predicts nothing."""
        parents = {node.parent for node in self.nodes}
        return [node.length - (number not in parents) for number, node in enumerate(self.nodes)]

    def only(self, leaves: Sequence[Leaf]) -> tuple["Tree", list[int]]:
        """The tree of those leaves, and for each of its nodes, that node's number in this tree."""
        kept = sorted({node for leaf in leaves for node in self.path(leaf)})
        new = {old: number for number, old in enumerate(kept)} | {NO_PARENT: NO_PARENT}
        nodes = (self.nodes[old]._replace(parent=new[self.nodes[old].parent]) for old in kept)
        renumbered = (
            Leaf(leaf.episode, tuple((new[node], start) for node, start in leaf.turns))
            for leaf in leaves
        )
        return Tree(tuple(nodes), tuple(renumbered)), kept


def tree_fields(group: Group, route_shape: tuple[int, ...] | None) -> dict[str, Any]:
    """The fields of a batch's row that the model reads. `route_shape` is (MoE layers, k)."""
    builder, ends = _Builder(), []
    for number, episode in enumerate(group.episodes):
        starts = [0, *accumulate(len(segment.ids) for segment in episode.segments)]
        routes = iter(episode.routes)
        for context, places in episode.branches(group.prompt):
            at, turns = builder.after(builder.root, context), []
            for place in places:
                at = builder.after(at, [episode.segments[place]])
                if episode.segments[place].sampled:
                    turns.append((at, starts[place]))
            ends.append(
                (number, turns, [of_turn for _, of_turn in zip(turns, routes, strict=False)])
            )
    growing = builder.depth_first()
    leaves = [
        (Leaf(episode, tuple((at.number, start) for at, start in turns)), routes)
        for episode, turns, routes in ends
    ]
    nodes, positions, media = _finished(growing)
    tree = Tree(nodes, tuple(sorted((leaf for leaf, _ in leaves), key=lambda leaf: leaf.node)))
    ids = (at.segment.ids[at.start : at.end] for at in growing)
    assert group.prompt.positions is not None
    fields = {
        "tree": tree,
        "input_ids": np.concatenate([NO_IDS, *ids], dtype=np.int32),
        "position_ids": np.concatenate([group.prompt.positions[:0], *positions]),
        "multi_modal_inputs": media,
    }
    if route_shape:
        fields["routes"] = _routes(tree, leaves, route_shape, group.row)
    return fields


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many leading ids the two have in common."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(eq=False, slots=True)
class _Growing:
    """A node of a tree that is being built."""

    segment: Segment
    start: int
    end: int
    offset: int
    parent: int = NO_PARENT
    number: int = NO_PARENT
    #: Supplied tokens are found by their first keyed id, and a turn by all its ids.
    children: dict[int | bytes, "_Growing"] = field(default_factory=dict)
    #: Of the token that follows it, once that has been needed.
    next_position: int | None = None


class _Builder:
    def __init__(self) -> None:
        self.root = _Growing(Segment(NO_IDS), 0, 0, 0)
        #: Where a segment that follows a node ends. Calls repeat most of the context before them.
        self._ends: dict[tuple[_Growing, int], _Growing] = {}

    def after(self, at: _Growing, segments: Iterable[Segment]) -> _Growing:
        """Adds the segments after a node, and gives the node in which they end."""
        for segment in segments:
            key = at, id(segment)
            if key not in self._ends:
                self._ends[key] = (self._add_turn if segment.sampled else self._add)(at, segment)
            at = self._ends[key]
        return at

    def depth_first(self) -> list[_Growing]:
        """Numbers the nodes, and lists them without the root."""
        found, stack = list[_Growing](), [*reversed(self.root.children.values())]
        while stack:
            at = stack.pop()
            at.number = len(found)
            found.append(at)
            for child in reversed(at.children.values()):
                child.parent = at.number
                stack.append(child)
        return found

    def _add_turn(self, at: _Growing, turn: Segment) -> _Growing:
        """Turns merge only if they are equal. Sharing a few first words isn't worth a node."""
        key = np.asarray(turn.ids, np.int32).tobytes()
        if key not in at.children:
            at.children[key] = _Growing(turn, 0, len(turn.ids), self._position_after(at))
        return at.children[key]

    def _add(self, at: _Growing, segment: Segment) -> _Growing:
        ids, start, offset = segment.keyed_ids(), 0, self._position_after(at)
        while start < len(ids):
            key = int(ids[start])
            child = at.children.get(key)
            if child is None:
                child = at.children[key] = _Growing(segment, start, len(ids), offset)
            else:
                known = child.segment.keyed_ids()[child.start : child.end]
                same = common_length(known, ids[start:])
                if same < len(known):
                    # The old node stays the lower part, since `_ends` and the leaves point to it.
                    upper = _Growing(child.segment, child.start, child.start + same, child.offset)
                    upper.children[int(known[same])], child.start = child, upper.end
                    child = at.children[key] = upper
            at, start = child, start + child.end - child.start
        return at

    def _position_after(self, at: _Growing) -> int:
        """An image may take fewer positions than tokens, which moves what follows."""
        if at.next_position is None:
            positions = at.segment.positions
            own = at.end if positions is None else int(positions[: at.end].max()) + 1
            at.next_position = at.offset + own
        return at.next_position


def _finished(
    growing: list[_Growing],
) -> tuple[tuple[Node, ...], list[np.ndarray], dict[int, Any]]:
    """The nodes, each distinct array of positions, and the media by their segment's number."""
    nodes, positions, media = [], list[np.ndarray](), {}
    numbers: dict[int, int] = {}
    #: Screenshots of one size have one array of positions between them.
    firsts: dict[int, int] = {}
    for at in growing:
        segment, first = at.segment, None
        number = numbers.setdefault(id(segment), len(numbers))
        if segment.positions is not None:
            if id(segment.positions) not in firsts:
                firsts[id(segment.positions)] = sum(map(len, positions))
                positions.append(segment.positions)
            first = firsts[id(segment.positions)]
        pictures = tuple(p for p in segment.pictures if at.start <= p.start < at.end)
        if pictures:
            media[number] = segment.features or segment.media
        nodes.append(
            Node(at.parent, at.end - at.start, number, at.start, at.offset, first, pictures)
        )
    return tuple(nodes), positions, media


def _routes(
    tree: Tree, leaves: list[tuple[Leaf, list[Routes]]], shape: tuple[int, ...], row: int
) -> np.ndarray:
    """A token that several calls fed gets the first one's routes, however the tree is cut."""
    ends = [0, *accumulate(node.length for node in tree.nodes)]
    found = np.full((ends[-1], *shape), -1, np.int16)
    for leaf, by_turn in leaves:
        tokens = np.concatenate([np.arange(ends[node], ends[node + 1]) for node in tree.path(leaf)])
        for routes in by_turn:
            places = tokens[routes.start : routes.end]
            is_new = found[places, 0, 0] < 0
            found[places[is_new]] = routes.experts[is_new]
    for start, length in zip(ends, tree.fed_lengths(), strict=False):
        if (found[start : start + length, 0, 0] < 0).any():
            raise ValueError(f"Of the tokens of row {row}, only some have their routes.")
    return found
