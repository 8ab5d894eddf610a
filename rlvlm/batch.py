"""Groups as a TensorDict, a row for each: its fields, and how it is cut and put together.

The model reads a row's tree, and the loss its episodes. A group is cut by the leaves of its tree,
and an episode that has none left is absent, with a length of 0.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from rlvlm.compat.torch import jagged
from rlvlm.episode import Episode, Group
from rlvlm.tree import Tree, tree_fields


class TokenField(NamedTuple):
    dtype: torch.dtype
    #: Whether a forward pass needs it. The others are sent only with an update.
    model_input: bool = False
    shape: tuple[int, ...] = ()  # Of one token's value. A size of 0 depends on the model.


#: Every per-token field: jagged (B, j), with a group's n episodes end to end. One that is declared
#: here is collated from `Segment.values`, cut with its episodes, and sent to the `Objective`.
TOKEN_FIELDS = {
    "completion_ids": TokenField(torch.int32, model_input=True),
    # In a cut row, only those that its leaves predict.
    "sampled": TokenField(torch.bool, model_input=True),
    "loss_mask": TokenField(torch.bool),
    "rollout_log_probs": TokenField(torch.float32),
    "old_log_probs": TokenField(torch.float32),
    # The actor's own, for a loss that needs all of an episode which spans micro-batches.
    "current_log_probs": TokenField(torch.float32),
    "current_entropy": TokenField(torch.float32),
    "ref_log_probs": TokenField(torch.float32),
    "teacher_log_probs": TokenField(torch.float32),
    "advantages": TokenField(torch.float32),
    "loss_weights": TokenField(torch.float32),
}
#: Jagged. `input_ids` (B, j) has the tree's nodes end to end. `routes` (B, j, MoE layers, k) has
#: the experts that each of those went to when the rollout fed it, or -1, and only a batch whose
#: routing is replayed has it. `position_ids` (B, j, axes) has the positions that nodes point to.
NODE_FIELDS = ("input_ids", "routes")
JAGGED_FIELDS = (*NODE_FIELDS, "position_ids")
#: NonTensorStacks: each group's `Tree`, and its media by their segment's number in that.
#: `VisionFeatures` may replace media.
OBJECT_FIELDS = ("tree", "multi_modal_inputs")
#: `completion_lengths` is dense (B, n).
GROUP_FIELDS = (*JAGGED_FIELDS, *OBJECT_FIELDS, "completion_lengths")
#: Dense (B, n), for the driver alone. A missing reward is NaN. `longest_branches` counts the tokens
#: after the prompt in an episode's longest sequence.
EPISODE_FIELDS = ("rewards", "truncated", "failed", "episode_advantages", "longest_branches")

#: One group's fields.
BatchRow = dict[str, Any]
#: A mask (B, most leaves) of the leaves of each group's tree.
Leaves = np.ndarray


def collate(groups: Sequence[Group]) -> TensorDict:
    """A group with fewer episodes than the others is filled up with absent ones."""
    episodes = [episode for group in groups for episode in group.episodes]
    segments = [segment for episode in episodes for segment in episode.segments]
    most = max(len(group.episodes) for group in groups)
    route_shape = next((e.routes[0].experts.shape[1:] for e in episodes if e.routes), None)
    batch = from_rows([_row(group, most) | tree_fields(group, route_shape) for group in groups])
    set_tokens(batch, "completion_ids", np.concatenate([s.ids for s in segments]))
    lengths = [len(s.ids) for s in segments]
    sampled = np.repeat([s.sampled for s in segments], lengths)
    set_tokens(batch, "sampled", sampled)
    set_tokens(batch, "loss_mask", sampled)
    examples = {name: values for s in segments for name, values in s.values.items()}
    for name, example in examples.items():
        if any(s.sampled and name not in s.values for s in segments):
            raise ValueError(f"Of one batch's sampled segments, only some have {name}.")
        zeros = np.zeros_like(example, shape=(max(lengths), *example.shape[1:]))
        values = [s.values[name] if s.sampled else zeros[: len(s.ids)] for s in segments]
        set_tokens(batch, name, np.concatenate(values))
    return batch


def set_tokens(batch: TensorDict, name: str, values: torch.Tensor | np.ndarray) -> None:
    """Stores flat values, one for each token after the prompts."""
    require_declared([name])
    lengths = batch["completion_lengths"].sum(1)
    sizes = zip(TOKEN_FIELDS[name].shape, chain(values.shape[1:], repeat(0)), strict=False)
    of_one_token = [given if declared == 0 else declared for declared, given in sizes]
    shape = (int(lengths.sum()), *of_one_token)
    if values.shape != shape:
        raise ValueError(f"{name} has the shape {tuple(values.shape)}, and should have {shape}.")
    batch[name] = jagged(torch.as_tensor(values, dtype=TOKEN_FIELDS[name].dtype), lengths)


def over_tokens(batch: TensorDict, values: torch.Tensor) -> np.ndarray:
    """Repeats each episode's value (B, n) for all of its tokens."""
    return np.repeat(values.flatten().numpy(), batch["completion_lengths"].flatten().numpy())


def by_episode(batch: TensorDict, name: str = "completion_ids") -> list[list[torch.Tensor]]:
    """A per-token field, by group and episode."""
    pairs = zip(column(batch, name), batch["completion_lengths"].tolist(), strict=True)
    return [list(values.split(lengths)) for values, lengths in pairs]


def by_turn(episode: Episode, values: torch.Tensor) -> Iterator[torch.Tensor]:
    """From a value for each of an episode's tokens, a view of each turn's."""
    parts = values.split([len(segment.ids) for segment in episode.segments])
    return (part for part, s in zip(parts, episode.segments, strict=False) if s.sampled)


def tokens_in_loss(batch: TensorDict) -> torch.Tensor:
    """How many of each episode's tokens are in the loss, as (B, n)."""
    lengths, mask = batch["completion_lengths"], batch["loss_mask"].values().numpy()
    spans = pairwise(accumulate(lengths.flatten().tolist(), initial=0))
    return torch.tensor([np.count_nonzero(mask[start:end]) for start, end in spans]).view_as(
        lengths
    )


def model_inputs(batch: TensorDict) -> TensorDict:
    unused = [name for name, field in TOKEN_FIELDS.items() if not field.model_input]
    return batch.exclude(*unused)


def column(batch: TensorDict, name: str) -> list[Any]:
    """One field, as a value per row."""
    field = batch.get(name)
    if isinstance(field, NonTensorStack):
        return [item.data for item in field.tensordicts]
    if field.is_nested:
        return list(field.values().split(field.offsets().diff().tolist()))
    return list(field)


def rows_of(batch: TensorDict) -> list[BatchRow]:
    columns = {name: column(batch, name) for name in batch.keys()}  # noqa: SIM118
    require_declared(columns, [*TOKEN_FIELDS, *GROUP_FIELDS, *EPISODE_FIELDS])
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def from_rows(rows: Sequence[Mapping[str, Any]]) -> TensorDict:
    """Undoes `rows_of` and `cut`. The values are copied."""
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError(f"Rows have different fields: {[sorted(row) for row in rows]}")
    fields = {name: _stack(name, [row[name] for row in rows]) for name in rows[0]}
    return TensorDict(fields, batch_size=[len(rows)])


def cut(batch: TensorDict, parts: Iterable[Leaves]) -> Iterator[list[BatchRow]]:
    """For each part, the groups that have a leaf in it, as rows of NumPy arrays.

    A whole group is a view, and a part of one is a copy, which is made only when its turn comes.
    """
    rows = [
        {name: value.numpy() if torch.is_tensor(value) else value for name, value in row.items()}
        for row in rows_of(batch.exclude(*EPISODE_FIELDS))
    ]
    return (
        [_keep(rows[index], part[index]) for index in np.flatnonzero(part.any(1))] for part in parts
    )


def merge_tokens(batch: TensorDict, parts: Sequence[tuple[Leaves, torch.Tensor]]) -> torch.Tensor:
    """Undoes `cut` for per-token results, which are 0 where a part has predicted nothing."""
    lengths, trees = batch["completion_lengths"], column(batch, "tree")
    merged = torch.zeros(int(lengths.sum()), *(parts[0][1].shape[1:] if parts else ()))
    episodes = merged.split(lengths.flatten().tolist())
    for part, values in parts:
        present = [
            episodes[row * lengths.shape[1] + episode]
            for row in np.flatnonzero(part.any(1))
            for episode in sorted({trees[row].leaves[i].episode for i in np.flatnonzero(part[row])})
        ]
        for episode, piece in zip(present, values.split([*map(len, present)]), strict=True):
            episode += piece
    return merged


def require_declared(names: Iterable[str], declared: Iterable[str] = TOKEN_FIELDS) -> None:
    if unknown := sorted({*names} - {*declared}):
        raise ValueError(f"The field {unknown[0]} is not declared. See batch.TOKEN_FIELDS.")


def _row(group: Group, size: int) -> BatchRow:
    episodes = [*group.episodes, *(Episode([]) for _ in range(size - len(group.episodes)))]
    return {
        "completion_lengths": [sum(len(s.ids) for s in episode.segments) for episode in episodes],
        "longest_branches": [_longest_branch(episode, group) for episode in episodes],
        "truncated": [episode.truncated for episode in episodes],
        "failed": [bool(episode.penalty_cause) for episode in episodes],
        "rewards": np.array([episode.reward for episode in episodes], dtype=float),
    }


def _longest_branch(episode: Episode, group: Group) -> int:
    if not episode.contexts:
        return sum(len(segment.ids) for segment in episode.segments)
    if episode.record and episode.record.agent:  # Each of its calls may have a prompt of its own.
        calls = episode.calls(group.prompt)
        return max(sum(len(s.ids) for s in (*context[1:], turn)) for context, turn in calls)
    return episode.longest_branch(group.prompt) - len((episode.prompt or group.prompt).ids)


def _keep(row: BatchRow, kept: np.ndarray) -> BatchRow:
    """An episode that keeps any leaf keeps all its per-token values, which a loss may need."""
    whole: Tree = row["tree"]
    if kept[: len(whole.leaves)].all():
        return row
    tree, numbers = whole.only([whole.leaves[index] for index in np.flatnonzero(kept)])
    in_nodes = np.isin(np.arange(len(whole.nodes)), numbers).repeat([n.length for n in whole.nodes])
    lengths = row["completion_lengths"]
    present = np.isin(np.arange(len(lengths)), [leaf.episode for leaf in tree.leaves])
    tokens, lengths = present.repeat(lengths), np.where(present, lengths, 0)
    part = {name: row[name][tokens] for name in TOKEN_FIELDS if name in row}
    part |= {name: row[name][in_nodes] for name in NODE_FIELDS if name in row}
    part["sampled"], firsts = np.zeros(lengths.sum(), bool), lengths.cumsum() - lengths
    for leaf in tree.leaves:
        for node, start in leaf.turns:
            start += firsts[leaf.episode]
            part["sampled"][start : start + tree.nodes[node].length] = True
    media = {n.segment: row["multi_modal_inputs"][n.segment] for n in tree.nodes if n.pictures}
    return row | part | {"tree": tree, "multi_modal_inputs": media, "completion_lengths": lengths}


def _stack(name: str, values: list[Any]) -> Any:
    if name in OBJECT_FIELDS:
        return NonTensorStack(*map(NonTensorData, values))
    if name in TOKEN_FIELDS or name in JAGGED_FIELDS:
        lengths = torch.tensor([len(value) for value in values])
        return jagged(torch.from_numpy(np.concatenate(values)), lengths)
    return torch.from_numpy(np.stack(values))
