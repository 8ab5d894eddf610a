"""Attention over `[prompt | completion 1 | ... | completion n]`, at a cost linear in n."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rlvlm.models.cpu_attention import attend_in_blocks
from rlvlm.models.varlen import Spans, attend_in_spans, tokens_first

SHARED_PREFIX = "rlvlm_shared_prefix"


class NotShareable(Exception):
    """The model asks for attention that this module doesn't implement."""


@dataclass  # If it were frozen, torch 2.11 would compile again for each number of groups.
class PackedGroups:
    """Groups end to end. Each prompt sees itself, and each completion its prompt and itself."""

    #: For each group, the token counts of its prompt and its completions.
    lengths: list[list[int]]
    #: The prompts and completions, and the keys that each of them sees.
    asking: Spans
    seen: Spans
    #: The token of each key in `seen`. None if no prompt is shared, so that no key is repeated.
    keys: Tensor | None

    @classmethod
    def of(cls, lengths: list[list[int]], device: torch.device) -> "PackedGroups":
        lengths = [[length for length in group if length] for group in lengths]
        asking, seen, keys = [], [], []
        tokens = torch.arange(sum(map(sum, lengths)))
        for group, own in zip(lengths, tokens.split([*map(sum, lengths)]), strict=True):
            prompt, *completions = own.split(group)
            # The prompt and its first completion are one plain causal sequence.
            keys.append(first := own[: sum(group[:2])])
            asking += [len(first), *group[2:]]
            seen += [len(first), *(len(prompt) + length for length in group[2:])]
            keys += [part for later in completions[1:] for part in (prompt, later)]
        repeated = torch.cat(keys).to(device) if seen != asking else None
        return cls(lengths, Spans.of(asking, device), Spans.of(seen, device), repeated)


def shared_prefix_attention(
    query: Tensor, key: Tensor, value: Tensor, groups: PackedGroups, scale: float | None
) -> Tensor:
    """Takes and gives (tokens, heads, head size); key and value may have fewer heads."""
    if query.is_cpu and query.shape[-1] == value.shape[-1]:
        return attend_in_blocks(query, key, value, groups.lengths, scale)
    return attend_in_one_call(query, key, value, groups, scale)


def attend_in_one_call(
    query: Tensor, key: Tensor, value: Tensor, groups: PackedGroups, scale: float | None
) -> Tensor:
    """Puts a copy of the prompt's keys before each completion's own."""
    if groups.keys is not None:
        key, value = key[groups.keys], value[groups.keys]
    return attend_in_spans(query, key, value, groups.asking, groups.seen, True, scale)


def _for_transformers(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    packed_groups: PackedGroups | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    extras = [key for key in ("softcap", "s_aux", "position_bias") if kwargs.get(key) is not None]
    if packed_groups is None or attention_mask is not None or extras:
        raise NotShareable(f"its attention uses {extras[0] if extras else 'a mask of its own'}")
    query, key, value = tokens_first(query, key, value)
    return shared_prefix_attention(query, key, value, packed_groups, scaling)[None], None


AttentionInterface.register(SHARED_PREFIX, _for_transformers)
