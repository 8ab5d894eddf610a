"""Which tokens `min_p`, `top_k` and `top_p` leave, for sampling and for training alike."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlvlm.settings import Truncation

#: A sort takes several times the memory of its input, so it gets this many logits at a time.
SORTED_LOGITS = 2**23


def lowest_kept(logits: Tensor, truncation: Truncation) -> Tensor:
    """(tokens, 1), from logits (tokens, words) that are already divided by the temperature."""
    lowest = logits.amax(-1, keepdim=True) + (
        math.log(truncation.min_p) if truncation.min_p else -math.inf
    )
    if not truncation.top_k and truncation.top_p == 1:
        return lowest
    ordered = logits.topk(min(truncation.top_k or logits.shape[1], logits.shape[1])).values
    dropped = ordered < lowest
    if truncation.top_p < 1:
        shares = ordered.masked_fill(dropped, -math.inf).softmax(-1)
        dropped |= shares.cumsum(-1).sub_(shares) >= truncation.top_p
    return ordered.masked_fill_(dropped, math.inf).amin(-1, keepdim=True)


def floors(logits: Tensor, targets: Tensor, truncation: Truncation, group: Any) -> Tensor:
    """(tokens, 1): logits below this are dropped. `group`'s ranks each have a slice of the words.

    The support reaches down to the target, which other weights or rounding may have let through.
    """
    found, ranks = [], 1 if group is None else group.size()
    rows = max(SORTED_LOGITS // (logits.shape[1] * ranks), 1)
    for chunk, target in zip(logits.split(rows), targets.split(rows), strict=True):
        if group is not None:
            dist.all_gather(slices := [torch.empty_like(chunk) for _ in range(ranks)], chunk, group)
            chunk = torch.cat(slices, -1)
        lowest = torch.minimum(lowest_kept(chunk, truncation), chunk.gather(-1, target[:, None]))
        # Half-way to the next logit, since the backward pass may round these differently.
        found.append((lowest + chunk.masked_fill(chunk >= lowest, -math.inf).amax(-1, True)) / 2)
    return torch.cat(found)
