"""Lays a micro-batch out as a model's input: shared groups end to end, or plain sequences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlvlm.batch import by_episode, column, rows_of
from rlvlm.errors import TrainingError
from rlvlm.models.attention import PackedGroups
from rlvlm.models.spec import ModelSpec


@dataclass
class Layout:
    #: The model's keyword arguments.
    inputs: dict[str, Any]
    #: (completion tokens,): where in the flattened input each one is predicted.
    predictors: Tensor
    #: (completion tokens,).
    targets: Tensor


def shared_layout(batch: TensorDict, spec: ModelSpec, device: torch.device) -> Layout:
    """One sequence. A completion's last token predicts nothing, so it is not fed."""
    ids, positions, predictors, groups = [], [], [], []
    end = 0
    for row, group in zip(rows_of(batch), by_episode(batch), strict=True):
        require_media(row["prompt_ids"], row["multi_modal_inputs"], spec)
        ids.append(row["prompt_ids"])
        positions.append(row["position_ids"])
        end += len(row["prompt_ids"])
        last_of_prompt = torch.tensor([end - 1])
        fed = [completion[:-1] for completion in group if len(completion)]
        for tokens in fed:
            ids.append(tokens)
            positions.append(spec.adapter.completion_positions(row["position_ids"], len(tokens)))
            predictors += [last_of_prompt, torch.arange(end, end + len(tokens))]
            end += len(tokens)
        groups.append([len(row["prompt_ids"]), *map(len, fed)])
    inputs = _merge_media(column(batch, "multi_modal_inputs"))
    inputs["input_ids"] = torch.cat(ids)[None]
    inputs["position_ids"] = model_positions(torch.cat(positions)[None])
    return _layout(batch, inputs, predictors, device, packed_groups=PackedGroups.of(groups, device))


def plain_layout(batch: TensorDict, spec: ModelSpec, device: torch.device) -> Layout:
    """A sequence per completion, padded on the right, under the model's own attention."""
    sequences = []
    for row, group in zip(rows_of(batch), by_episode(batch), strict=True):
        require_media(row["prompt_ids"], row["multi_modal_inputs"], spec)
        sequences += [(row, completion) for completion in group if len(completion)]
    ids = [torch.cat([row["prompt_ids"], completion[:-1]]) for row, completion in sequences]
    media = [row["multi_modal_inputs"] for row, _ in sequences]
    width = max(len(tokens) for tokens in ids)
    inputs = _merge_media(media)
    inputs["input_ids"] = pad_sequence(ids, batch_first=True, padding_value=spec.filler_id)
    inputs["attention_mask"] = pad_sequence([torch.ones_like(t) for t in ids], batch_first=True)
    if spec.adapter.tested:  # An untested model computes its own, as the comparison's baseline.
        prompts = [row["position_ids"] for row, _ in sequences]
        positions = [
            torch.cat([prompt, spec.adapter.completion_positions(prompt, width - len(prompt))])
            for prompt in prompts
        ]
        inputs["position_ids"] = model_positions(torch.stack(positions))
    for name in {name for item in media for name in item if _per_token(name)}:
        inputs[name] = torch.zeros_like(inputs["input_ids"])
        for types, item in zip(inputs[name], media, strict=True):
            if name in item:
                types[: item[name].shape[1]] = item[name][0]
    predictors = [
        index * width + len(row["prompt_ids"]) - 1 + torch.arange(len(completion))
        for index, (row, completion) in enumerate(sequences)
    ]
    return _layout(batch, inputs, predictors, device)


def model_positions(positions: Tensor) -> Tensor:
    """(batch, tokens, axes) as transformers wants it: (axes, batch, tokens), or without axes."""
    return positions.permute(2, 0, 1) if positions.shape[2] > 1 else positions[..., 0]


def require_media(ids: Tensor, media: Mapping[str, Tensor], spec: ModelSpec) -> None:
    """Given no pixels, a model would read the placeholders as text, and raise no error."""
    placeholders = torch.isin(ids, torch.tensor(spec.media_ids)).any()
    if placeholders and not any(v.is_floating_point() for v in media.values()):
        raise TrainingError("A prompt has media placeholders, but its pixels did not arrive.")


def _layout(
    batch: TensorDict, inputs: dict, predictors: list[Tensor], device: torch.device, **extra: Any
) -> Layout:
    moved = {name: value.to(device) for name, value in inputs.items()}
    targets = batch["completion_ids"].values().to(device, torch.long)
    return Layout(moved | extra, torch.cat(predictors).to(device), targets)


def _merge_media(items: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Joins each key along the first axis, padding the others with zeros as processors do."""
    merged = {}
    for name in sorted({name for item in items for name in item if not _per_token(name)}):
        values = [item[name] for item in items if name in item]
        shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
        merged[name] = values[0].new_zeros(sum(len(value) for value in values), *shape)
        slots = merged[name].split([len(value) for value in values])
        for slot, value in zip(slots, values, strict=True):
            slot[tuple(slice(size) for size in value.shape)] = value
    return merged


def _per_token(name: str) -> bool:
    return name.endswith("token_type_ids")
