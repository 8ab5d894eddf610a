"""Which tokens of a packed sequence see which: each sees those on its path from its tree's root."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rlvlm.models.forward.sharing.context_parallel import UNSPLIT, Unsplit
from rlvlm.models.forward.sharing.varlen import Spans
from rlvlm.to_device import to_device
from rlvlm.tree import NO_PARENT

T = TypeVar("T")


class Run(NamedTuple):
    """Consecutive tokens with no fork between them."""

    parent: int
    start: int
    end: int

    @property
    def tokens(self) -> Tensor:
        return torch.arange(self.start, self.end)


class Visibility(NamedTuple):
    """Spans of queries, and the keys that each sees. A span's last key is its last query's."""

    asking: Spans
    seen: Spans
    #: The token of each query and of each key. None is every token, in order.
    queries: Tensor | None
    keys: Tensor | None


@dataclass  # If it were frozen, torch 2.11 would compile again for each number of trees.
class PackedTrees:
    """Trees end to end, each in depth-first order."""

    runs: list[Run]
    causal: Visibility
    #: For the tokens of images, in the layers where those attend both ways, by their window.
    two_way: Mapping[int | None, Visibility]
    #: The most tokens on a path from a root to a leaf.
    longest: int
    #: How ranks share the tokens. All else here describes the whole sequence.
    split: Unsplit = UNSPLIT
    #: For an untested family, whose layers may apply a window that they don't pass on.
    is_untested_family: bool = False
    _made: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        parents: Sequence[int],
        lengths: Sequence[int],
        device: torch.device,
        in_images: Tensor | None = None,
        two_way_windows: Collection[int | None] = (),
    ) -> "PackedTrees":
        """From nodes. `in_images` (tokens,) marks placeholders, and neighbours are one image."""
        runs = _runs(parents, lengths)
        sequences = leaf_paths(runs)
        asking, seen = [count for count, _ in sequences], [len(keys) for _, keys in sequences]
        keys = (
            to_device(torch.cat([keys for _, keys in sequences]), device)
            if seen != asking
            else None
        )
        causal = Visibility(Spans.of(asking, device), Spans.of(seen, device), None, keys)
        two_way = {}
        if in_images is not None and in_images.any():
            two_way = {w: _of_images(sequences, in_images, w, device) for w in two_way_windows}
        return cls(runs, causal, two_way, max(seen))

    def once(self, make: Callable[..., T], *given: Any) -> T:
        """`make(runs, *given)`, which the first layer computes for all."""
        if (key := (make, given)) not in self._made:
            self._made[key] = make(self.runs, *given)
        return self._made[key]


def path_tokens(runs: Sequence[Run], number: int) -> Tensor:
    """The places of the tokens from the root to the end of that run."""
    parts = []
    while number != NO_PARENT:
        parts.append(runs[number].tokens)
        number = runs[number].parent
    return torch.cat([torch.arange(0), *reversed(parts)])


def _runs(parents: Sequence[int], lengths: Sequence[int]) -> list[Run]:
    """Joins each only child to its parent. A node of no tokens is a leaf, and is left out."""
    children = Counter(parent for parent, length in zip(parents, lengths, strict=True) if length)
    runs, run_of, end = list[Run](), {NO_PARENT: NO_PARENT}, 0
    for number, (parent, length) in enumerate(zip(parents, lengths, strict=True)):
        if not length:
            continue
        if parent != NO_PARENT and children[parent] == 1:
            runs[-1] = runs[-1]._replace(end=end + length)
        else:
            runs.append(Run(run_of[parent], end, end + length))
        run_of[number], end = len(runs) - 1, end + length
    return runs


def leaf_paths(runs: Sequence[Run]) -> list[tuple[int, Tensor]]:
    """(The number of queries, the places of the keys) for each leaf.

    Its keys are its whole path. Its queries are the end of that which no earlier leaf has.
    """
    sequences, start = [], 0
    for number, run in enumerate(runs):
        if number + 1 == len(runs) or runs[number + 1].parent != number:
            sequences.append((run.end - start, path_tokens(runs, number)))
            start = run.end
    return sequences


def _of_images(
    sequences: list[tuple[int, Tensor]], in_images: Tensor, window: int | None, device: torch.device
) -> Visibility:
    queries, keys = [], []
    for new, tokens in sequences:
        edges = torch.nn.functional.pad(in_images[tokens], (1, 1)).diff().nonzero().view(-1, 2)
        for start, end in edges.tolist():
            if start >= len(tokens) - new:
                queries.append(tokens[start:end])
                keys.append(tokens[max(start - window + 1, 0) if window else 0 : end])
    asking, seen = (Spans.of([*map(len, spans)], device) for spans in (queries, keys))
    return Visibility(
        asking, seen, *(to_device(torch.cat(part), device) for part in (queries, keys))
    )
