"""Which tokens of a packed sequence see which: `[prompt | episode 1 | ... | episode n] ...`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rlvlm.models.forward.sharing.context_parallel import UNSPLIT, Unsplit
from rlvlm.models.forward.sharing.varlen import Spans

T = TypeVar("T")


class Visibility(NamedTuple):
    """Spans of queries, and the keys that each sees. A span's last key is its last query's."""

    asking: Spans
    seen: Spans
    #: The token of each query and of each key. None is every token, in order.
    queries: Tensor | None
    keys: Tensor | None


@dataclass  # If it were frozen, torch 2.11 would compile again for each number of groups.
class PackedGroups:
    """Groups end to end. Each prompt sees itself, and each completion its prompt and itself."""

    #: For each group, the token counts of its prompt and its completions.
    lengths: list[list[int]]
    causal: Visibility
    #: For the tokens of images, in the layers where those attend both ways, by their window.
    two_way: Mapping[int | None, Visibility]
    #: The most tokens in a prompt and one of its completions.
    longest: int
    #: How ranks share the tokens. All else here describes the whole sequence.
    split: Unsplit = UNSPLIT
    #: For an untested family, whose layers may apply a window that they don't pass on.
    is_untested_family: bool = False
    _made: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        lengths: list[list[int]],
        device: torch.device,
        in_images: Tensor | None = None,
        two_way_windows: Collection[int | None] = (),
    ) -> "PackedGroups":
        """`in_images` (tokens,) marks the placeholders, of which each run is one image."""
        lengths = [[length for length in group if length] for group in lengths]
        sequences = list(_sequences(lengths))
        asking, seen = [count for count, _ in sequences], [len(keys) for _, keys in sequences]
        keys = torch.cat([keys for _, keys in sequences]).to(device) if seen != asking else None
        causal = Visibility(Spans.of(asking, device), Spans.of(seen, device), None, keys)
        two_way = {}
        if in_images is not None and in_images.any():
            two_way = {w: _of_images(sequences, in_images, w, device) for w in two_way_windows}
        return cls(lengths, causal, two_way, max(seen))

    def once(self, make: Callable[..., T], *given: Any) -> T:
        """`make(lengths, *given)`, which the first layer computes for all."""
        if (key := (make, given)) not in self._made:
            self._made[key] = make(self.lengths, *given)
        return self._made[key]


def tokens_of(lengths: list[list[int]]) -> Iterator[tuple[Tensor, ...]]:
    """For each group, the places of its prompt's tokens and of each completion's."""
    sizes = [sum(group) for group in lengths]
    for group, group_tokens in zip(lengths, torch.arange(sum(sizes)).split(sizes), strict=True):
        yield group_tokens.split(group)


def _sequences(lengths: list[list[int]]) -> Iterator[tuple[int, Tensor]]:
    """Yields (the number of queries, the positions of the keys) for each completion.

    Its keys are the prompt's and its own. The prompt's queries go with the first completion only.
    """
    for prompt, *completions in tokens_of(lengths):
        first = torch.cat([prompt, *completions[:1]])
        yield len(first), first
        yield from ((len(later), torch.cat([prompt, later])) for later in completions[1:])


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
    return Visibility(asking, seen, torch.cat(queries).to(device), torch.cat(keys).to(device))
