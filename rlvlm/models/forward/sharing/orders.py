"""The orders in which a recurrent layer's kernels get the tokens of packed groups.

In each, `fed` counts tokens from 1 and has 0 for zeros, and `kept` has each token's place in `fed`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlvlm.models.forward.sharing.groups import tokens_of
from rlvlm.models.forward.sharing.varlen import Spans


class Call(NamedTuple):
    """One call of the delta rule, for the next tokens of `fed`."""

    #: Its rows, and the tokens of each.
    shape: torch.Size
    #: They are the first so many of the call before, since the longest come first.
    sequences: int
    #: Where each starts, if they lie end to end in one row.
    offsets: Tensor | None = None


class DeltaOrder(NamedTuple):
    fed: Tensor
    kept: Tensor
    prompts: list[Call]
    episodes: list[Call]
    #: For each episode, its prompt's place among the prompts.
    owners: Tensor


def for_convolution(
    lengths: list[list[int]], reach: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """One plain convolution serves all, once each part stands behind the inputs that it follows."""
    fed = []
    for prompt, *episodes in tokens_of(lengths):
        fed.append(led := pad(prompt + 1, (reach, 0)))
        fed += [torch.cat([led[len(prompt) :], episode + 1]) for episode in episodes]
    kept = torch.cat([torch.arange(len(part)) >= reach for part in fed]).nonzero()[:, 0]
    return torch.cat(fed).to(device), kept.to(device)


def for_delta_rule(
    lengths: list[list[int]], stretch: int | None, device: torch.device
) -> DeltaOrder:
    """A call takes `stretch` tokens of each sequence, side by side. With None, all end to end."""
    groups = sorted(tokens_of(lengths), key=lambda group: -len(group[0]))
    later = [(own, owner) for owner, group in enumerate(groups) for own in group[1:]]
    later.sort(key=lambda pair: -len(pair[0]))
    first, prompts = _calls([group[0] + 1 for group in groups], stretch, device)
    second, episodes = _calls([own + 1 for own, _ in later], stretch, device)
    fed = torch.cat([rows.flatten() for rows in (*first, *second)])
    kept = fed.argsort()[-sum(map(sum, lengths)) :]  # The padding sorts first.
    owners = torch.tensor([owner for _, owner in later], dtype=torch.long)
    return DeltaOrder(fed.to(device), kept.to(device), prompts, episodes, owners.to(device))


def _calls(
    sequences: Sequence[Tensor], stretch: int | None, device: torch.device
) -> tuple[list[Tensor], list[Call]]:
    """Also gives each call's tokens. Padding with zeros changes no state."""
    if not sequences:
        return [], []
    if stretch is None:
        row, spans = torch.cat([*sequences])[None], Spans.of([*map(len, sequences)], device)
        return [row], [Call(row.shape, len(sequences), spans.offsets.long())]
    blocks = [rows[rows[:, 0] > 0] for rows in pad_sequence([*sequences], True).split(stretch, 1)]
    return blocks, [Call(rows.shape, len(rows)) for rows in blocks]
