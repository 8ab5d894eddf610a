"""Groups as a TensorDict, a row for each: its fields, and how it is cut and put together.

An episode of length 0 is absent, which is how a group is cut into smaller ones.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from rlvlm.compat.torch import jagged
from rlvlm.episode import Episode, Group, Segment


class TokenField(NamedTuple):
    dtype: torch.dtype
    #: Whether a forward pass needs it. The others are sent only with an update.
    model_input: bool = False
    shape: tuple[int, ...] = ()  # Of one token's value. A size of 0 depends on the model.


#: Every per-token field: jagged (B, j), with a group's n episodes end to end. One that is declared
#: here is collated from `Segment.values`, cut with its episodes, and sent to the `Objective`.
TOKEN_FIELDS = {
    "completion_ids": TokenField(torch.int32, model_input=True),
    "sampled": TokenField(torch.bool, model_input=True),
    "loss_mask": TokenField(torch.bool),
    "rollout_log_probs": TokenField(torch.float32),
    "old_log_probs": TokenField(torch.float32),
    "ref_log_probs": TokenField(torch.float32),
    "teacher_log_probs": TokenField(torch.float32),
    "advantages": TokenField(torch.float32),
    "loss_weights": TokenField(torch.float32),
    "routes": TokenField(torch.int16, model_input=True, shape=(0, 0)),
}
#: Jagged (B, j), (B, j, axes) and (B, j, MoE layers, k).
PROMPT_FIELDS = ("prompt_ids", "position_ids", "prompt_routes")
#: The experts (MoE layers, k) that each token went to when the rollout fed it, or -1 if it never
#: did, as with an episode's last. Only a batch whose routing is replayed has them.
ROUTE_FIELDS = ("routes", "prompt_routes")
#: NonTensorStacks: each prompt's media (`{}` for text), and each group's `ObservationMedia`. A
#: batch lacks the second if no observation has media. `VisionFeatures` may replace media.
MEDIA_FIELDS = ("multi_modal_inputs", "observations")
#: `completion_lengths` is dense (B, n).
GROUP_FIELDS = (*MEDIA_FIELDS, "completion_lengths")
#: Dense (B, n), for the driver alone. A missing reward is NaN.
EPISODE_FIELDS = ("rewards", "truncated", "failed", "episode_advantages")

#: One group's fields.
BatchRow = dict[str, Any]


@dataclass
class ObservationMedia:
    """An observation that has media, and its place: the episode, and the first token in that."""

    episode: int
    start: int
    #: As in its `Segment`.
    positions: np.ndarray
    media: Any


def observation_media(segments: Sequence[Segment], episode: int = 0) -> list[ObservationMedia]:
    starts = accumulate((len(segment.ids) for segment in segments), initial=0)
    found = []
    for segment, start in zip(segments, starts, strict=False):
        if segment.positions is not None:  # Observations without media have none.
            found.append(
                ObservationMedia(
                    episode, start, segment.positions, segment.features or segment.media
                )
            )
        elif segment.media:
            raise ValueError("A segment that has media needs its positions.")
    return found


def collate(groups: Sequence[Group]) -> TensorDict:
    """A group with fewer episodes than the others is filled up with absent ones."""
    segments = [s for group in groups for episode in group.episodes for s in episode.segments]
    most = max(len(group.episodes) for group in groups)
    rows = [_row(group, most) for group in groups]
    # A segment with media has positions, and `observation_media` raises if one lacks them.
    if any(segment.media or segment.positions is not None for segment in segments):
        for row, group in zip(rows, groups, strict=True):
            row["observations"] = tuple(
                media
                for index, episode in enumerate(group.episodes)
                for media in observation_media(episode.segments, index)
            )
    if routes := [r for group in groups for episode in group.episodes for r in episode.routes]:
        for row, group in zip(rows, groups, strict=True):
            row |= _route_fields(group, routes[0].experts.shape[1:])
    batch = from_rows(rows)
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
    require_declared(columns, [*TOKEN_FIELDS, *PROMPT_FIELDS, *GROUP_FIELDS, *EPISODE_FIELDS])
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def from_rows(rows: Sequence[Mapping[str, Any]]) -> TensorDict:
    """Undoes `rows_of` and `cut`. The values are copied."""
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError(f"Rows have different fields: {[sorted(row) for row in rows]}")
    fields = {name: _stack(name, [row[name] for row in rows]) for name in rows[0]}
    return TensorDict(fields, batch_size=[len(rows)])


def cut(batch: TensorDict, masks: Sequence[torch.Tensor]) -> Iterator[list[BatchRow]]:
    """For each mask (B, n), the episodes that it marks, as rows of NumPy arrays.

    A whole group is a view, and a part of one is a copy, which is made only when its turn comes.
    """
    rows = [
        {name: value.numpy() if torch.is_tensor(value) else value for name, value in row.items()}
        for row in rows_of(batch.exclude(*EPISODE_FIELDS))
    ]
    return (
        [_keep(rows[index], mask[index]) for index in np.flatnonzero(mask.any(1))]
        for mask in (mask.numpy() for mask in masks)
    )


def separate_episodes(batch: TensorDict) -> TensorDict:
    """A row for each episode, in order."""
    present = batch["completion_lengths"] > 0
    singles = torch.eye(present.numel(), dtype=torch.bool)[present.flatten()]
    return from_rows([row for (row,) in cut(batch, list(singles.view(-1, *present.shape)))])


def merge_tokens(
    batch: TensorDict, parts: Iterable[tuple[torch.Tensor, torch.Tensor]]
) -> torch.Tensor:
    """Undoes `cut` for flat per-token results, from (mask, values) pairs. The rest is 0."""
    lengths = batch["completion_lengths"].flatten()
    merged = torch.zeros(int(lengths.sum()))
    episodes = merged.split(lengths.tolist())
    for mask, values in parts:
        kept = mask.flatten().nonzero().flatten()
        for index, piece in zip(kept.tolist(), values.split(lengths[kept].tolist()), strict=True):
            episodes[index].copy_(piece)
    return merged


def require_declared(names: Iterable[str], declared: Iterable[str] = TOKEN_FIELDS) -> None:
    if unknown := sorted({*names} - {*declared}):
        raise ValueError(f"The field {unknown[0]} is not declared. See batch.TOKEN_FIELDS.")


def _row(group: Group, size: int) -> BatchRow:
    episodes = [*group.episodes, *(Episode([]) for _ in range(size - len(group.episodes)))]
    return {
        "prompt_ids": group.prompt.ids,
        "position_ids": group.prompt.positions,
        "multi_modal_inputs": group.prompt.features or group.prompt.media or {},
        "completion_lengths": [sum(len(s.ids) for s in episode.segments) for episode in episodes],
        "truncated": [episode.truncated for episode in episodes],
        "failed": [bool(episode.penalty_cause) for episode in episodes],
        "rewards": np.array([episode.reward for episode in episodes], dtype=float),
    }


def _route_fields(group: Group, shape: tuple[int, ...]) -> BatchRow:
    """The prompt gets those of the first episode that was sampled."""
    prompt, by_episodes = np.full((len(group.prompt.ids), *shape), -1, np.int16), []
    for episode in group.episodes:
        by_episodes.append(np.full((len(episode.id_array), *shape), -1, np.int16))
        for routes in episode.routes:
            if routes.start == 0 and prompt[0, 0, 0] < 0:
                prompt[:] = routes.experts[: len(prompt)]
            later = routes.since(len(prompt))
            by_episodes[-1][later.start - len(prompt) : later.end - len(prompt)] = later.experts
        # All that precedes the last of these was fed.
        sampled = np.flatnonzero(episode.sampled_mask)
        if len(sampled) and (
            prompt[0, 0, 0] < 0 or (by_episodes[-1][: sampled[-1], 0, 0] < 0).any()
        ):
            raise ValueError(f"Of the tokens of row {group.row}, only some have their routes.")
    return {"prompt_routes": prompt, "routes": np.concatenate(by_episodes)}


def _keep(row: BatchRow, kept: np.ndarray) -> BatchRow:
    if kept.all():
        return row
    lengths = row["completion_lengths"]
    tokens = kept.repeat(lengths)
    shorter = {name: row[name][tokens] for name in TOKEN_FIELDS if name in row}
    if "observations" in row:
        shorter["observations"] = tuple(item for item in row["observations"] if kept[item.episode])
    return row | shorter | {"completion_lengths": np.where(kept, lengths, 0)}


def _stack(name: str, values: list[Any]) -> Any:
    if name in MEDIA_FIELDS:
        return NonTensorStack(*map(NonTensorData, values))
    if name in TOKEN_FIELDS or name in PROMPT_FIELDS:
        lengths = torch.tensor([len(value) for value in values])
        return jagged(torch.from_numpy(np.concatenate(values)), lengths)
    return torch.from_numpy(np.stack(values))
