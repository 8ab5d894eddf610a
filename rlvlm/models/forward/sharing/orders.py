"""The orders in which a recurrent layer's kernels get the tokens of packed trees.

In each, `fed` counts tokens from 1 and has 0 for zeros, and `kept` has each token's place in `fed`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlvlm.models.forward.sharing.trees import Run, path_tokens
from rlvlm.models.forward.sharing.varlen import Spans
from rlvlm.to_device import to_device
from rlvlm.tree import NO_PARENT

#: The tokens in a chunk of flash-linear-attention's delta rule.
FUSED_CHUNK = 64


class Call(NamedTuple):
    """One call of the delta rule, for the next tokens of `fed`."""

    #: Its rows, and the tokens of each.
    shape: torch.Size
    #: They are the first so many of the call before, since the longest come first.
    sequences: int
    #: Where each starts, if they lie end to end in one row.
    offsets: Tensor | None = None
    #: Then also (chunks, 2): each chunk's sequence, and its number in that. The fused kernel would
    #: wait for the GPU to work them out.
    chunks: Tensor | None = None


class Level(NamedTuple):
    """The runs at one depth of the trees, which need only the states of the level above."""

    calls: list[Call]
    #: For each run, its parent's place in that level. None for the roots.
    parents: Tensor | None


class DeltaOrder(NamedTuple):
    fed: Tensor
    kept: Tensor
    levels: list[Level]


def for_convolution(runs: list[Run], reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """One plain convolution serves all, once each run stands behind the inputs that it follows."""
    fed = []
    for run in runs:
        before = pad(path_tokens(runs, run.parent) + 1, (reach, 0))
        fed.append(torch.cat([before[len(before) - reach :], run.tokens + 1]))
    kept = torch.cat([torch.arange(len(part)) >= reach for part in fed]).nonzero()[:, 0]
    return to_device(torch.cat(fed), device), to_device(kept, device)


def for_delta_rule(runs: list[Run], stretch: int | None, device: torch.device) -> DeltaOrder:
    """A call takes `stretch` tokens of each run of a level, side by side. With None, end to end."""
    levels, rows, above = list[Level](), list[Tensor](), {NO_PARENT: 0}
    while numbers := [number for number, run in enumerate(runs) if run.parent in above]:
        numbers.sort(key=lambda number: runs[number].start - runs[number].end)
        tokens, calls = _calls([runs[number].tokens + 1 for number in numbers], stretch, device)
        parents = torch.tensor([above[runs[number].parent] for number in numbers])
        levels.append(Level(calls, to_device(parents, device) if levels else None))
        rows += tokens
        above = {number: place for place, number in enumerate(numbers)}
    fed = torch.cat([part.flatten() for part in rows])
    kept = fed.argsort()[-runs[-1].end :]  # The padding sorts first.
    return DeltaOrder(to_device(fed, device), to_device(kept, device), levels)


def _calls(
    sequences: Sequence[Tensor], stretch: int | None, device: torch.device
) -> tuple[list[Tensor], list[Call]]:
    """Also gives each call's tokens. Padding with zeros changes no state."""
    if stretch is None:
        row, spans = torch.cat([*sequences])[None], Spans.of([*map(len, sequences)], device)
        counts = (math.ceil(len(tokens) / FUSED_CHUNK) for tokens in sequences)
        chunks = torch.tensor(
            [(n, chunk) for n, count in enumerate(counts) for chunk in range(count)]
        )
        return [row], [
            Call(row.shape, len(sequences), spans.offsets.long(), to_device(chunks, device))
        ]
    blocks = [rows[rows[:, 0] > 0] for rows in pad_sequence([*sequences], True).split(stretch, 1)]
    return blocks, [Call(rows.shape, len(rows)) for rows in blocks]
