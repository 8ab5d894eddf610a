"""Builds, splits and joins batches. One row is one prompt with its n completions.

| Field                                               | Form                                    |
|-----------------------------------------------------|-----------------------------------------|
| `prompt_ids`                                        | jagged (B, j)                           |
| `position_ids`                                      | jagged (B, j, axes)                     |
| `multi_modal_inputs`                                | NonTensorStack; `{}` for a text row     |
| `completion_ids`, `loss_mask`, `*_log_probs`        | jagged (B, j): n completions end to end |
| `completion_lengths`, `truncated`, `rewards`,       | dense (B, n)                            |
| `advantages`, `loss_weights`                        |                                         |

A completion of length 0 is absent, which is how a group is cut into smaller ones.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from rlvlm.compat.torch import jagged

COMPLETION_TOKEN_FIELDS = (
    "completion_ids",
    "loss_mask",
    "rollout_log_probs",
    "old_log_probs",
    "ref_log_probs",
)
JAGGED_FIELDS = ("prompt_ids", "position_ids", *COMPLETION_TOKEN_FIELDS)


def collate(rows: Sequence[Mapping[str, Any]]) -> TensorDict:
    """Tensors become jagged or dense fields, and all else a NonTensorStack. Values are copied."""
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError(f"Rows have different fields: {[sorted(row) for row in rows]}")
    fields = {name: _stack(name, [row[name] for row in rows]) for name in rows[0]}
    return TensorDict(fields, batch_size=[len(rows)])


def column(batch: TensorDict, name: str) -> list[Any]:
    """One field, as a value per row."""
    field = batch.get(name)
    if isinstance(field, NonTensorStack):
        return [item.data for item in field.tensordicts]
    if field.is_nested:
        return list(field.values().split(field.offsets().diff().tolist()))
    return list(field)


def rows_of(batch: TensorDict) -> list[dict[str, Any]]:
    columns = {name: column(batch, name) for name in batch.keys()}  # noqa: SIM118
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def take(batch: TensorDict, indices: Sequence[int]) -> TensorDict:
    """Copies the rows: a slice of a TensorDict would pickle its parent's whole storage."""
    rows = rows_of(batch)
    return collate([rows[index] for index in indices])


def join(batches: Sequence[TensorDict]) -> TensorDict:
    return collate([row for batch in batches for row in rows_of(batch)])


def keep_completions(batch: TensorDict, keep: torch.Tensor) -> TensorDict:
    """The completions marked in `keep` (B, n), in order. Rows left with none are dropped."""
    rows = []
    for row, kept in zip(rows_of(batch), keep, strict=True):
        if kept.any():
            tokens = kept.repeat_interleave(row["completion_lengths"])
            row |= {name: row[name][tokens] for name in COMPLETION_TOKEN_FIELDS if name in row}
            rows.append(row | {"completion_lengths": row["completion_lengths"] * kept})
    return collate(rows)


def separate_completions(batch: TensorDict) -> TensorDict:
    """A row for each completion, in order."""
    present = batch["completion_lengths"] > 0
    singles = torch.eye(present.numel(), dtype=torch.bool)[present.flatten()]
    return join([keep_completions(batch, single.view_as(present)) for single in singles])


def merge_tokens(
    batch: TensorDict, parts: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> torch.Tensor:
    """Undoes `keep_completions` for flat per-token results: parts are (keep, values) pairs."""
    lengths = batch["completion_lengths"].flatten()
    merged = torch.zeros(int(lengths.sum()))
    for keep, values in parts:
        merged[keep.flatten().repeat_interleave(lengths)] = values
    return merged


def set_tokens(batch: TensorDict, name: str, values: torch.Tensor) -> None:
    """Stores flat per-token values as a jagged field."""
    batch[name] = jagged(values, batch["completion_lengths"].sum(1))


def completions(batch: TensorDict, name: str = "completion_ids") -> list[list[torch.Tensor]]:
    """A per-token field, by row and completion."""
    pairs = zip(column(batch, name), batch["completion_lengths"].tolist(), strict=True)
    return [list(values.split(lengths)) for values, lengths in pairs]


def prompt_lengths(batch: TensorDict) -> list[int]:
    return batch["prompt_ids"].offsets().diff().tolist()


def _stack(name: str, values: list[Any]) -> Any:
    if name in JAGGED_FIELDS:
        return jagged(torch.cat(values), torch.tensor([len(value) for value in values]))
    if isinstance(values[0], torch.Tensor):
        return torch.stack(values)
    return NonTensorStack(*(NonTensorData(_own_storage(value)) for value in values))


def _own_storage(value: Any) -> Any:
    """A view would pickle all of the tensor that it looks into."""
    if isinstance(value, dict):
        return {key: _own_storage(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > value.nbytes:
        return value.clone()
    return value
