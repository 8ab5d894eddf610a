"""Lays a micro-batch out as a model's input: shared groups end to end, or plain sequences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlvlm.batch import Row, Shown, by_episode, rows_of
from rlvlm.errors import TrainingError
from rlvlm.models.attention import PackedGroups
from rlvlm.models.spec import ModelSpec


@dataclass
class Layout:
    #: The model's keyword arguments.
    inputs: dict[str, Any]
    #: (sampled tokens,): where in the flattened input each one is predicted.
    predictors: Tensor
    #: (sampled tokens,).
    targets: Tensor
    #: (episode tokens,): each one's place in `targets` from 1, or 0 for an observation's.
    #: None if all were sampled.
    places: Tensor | None = None

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each target to one for each token. Observations need no logits."""
        return values if self.places is None else pad(values, (1, 0))[self.places]


@dataclass
class _Episode:
    #: Without the last, which predicts nothing.
    fed: Tensor
    shown: list[Shown]

    @property
    def media(self) -> list[Mapping[str, Tensor]]:
        return [item.media for item in self.shown]


def shared_layout(batch: TensorDict, spec: ModelSpec, device: torch.device) -> Layout:
    """One sequence, in which an episode sees its prompt and itself."""
    ids, positions, predictors, groups, media = [], [], [], [], []
    end = 0
    for row, episodes in _groups(batch, spec):
        ids.append(row["prompt_ids"])
        positions.append(prompt := row["position_ids"])
        media.append(row["multi_modal_inputs"])
        end += len(prompt)
        last_of_prompt = torch.tensor([end - 1])
        for episode in episodes:
            ids.append(episode.fed)
            positions.append(episode_positions(prompt, len(episode.fed), episode.shown, spec))
            media += episode.media
            predictors += [last_of_prompt, torch.arange(end, end + len(episode.fed))]
            end += len(episode.fed)
        groups.append([len(prompt), *(len(episode.fed) for episode in episodes)])
    inputs = _merge_media(media)
    inputs["input_ids"] = torch.cat(ids)[None]
    inputs["position_ids"] = model_positions(torch.cat(positions)[None])
    return _layout(batch, inputs, predictors, device, packed_groups=PackedGroups.of(groups, device))


def plain_layout(batch: TensorDict, spec: ModelSpec, device: torch.device) -> Layout:
    """A sequence per episode, padded on the right, under the model's own attention."""
    sequences = [(row, episode) for row, group in _groups(batch, spec) for episode in group]
    ids = [torch.cat([row["prompt_ids"], episode.fed]) for row, episode in sequences]
    padded = pad_sequence(ids, batch_first=True, padding_value=spec.filler_id)
    width = padded.shape[1]
    media = [[row["multi_modal_inputs"], *episode.media] for row, episode in sequences]
    inputs = model_inputs_of(padded, media, spec)
    inputs["attention_mask"] = pad_sequence([torch.ones_like(t) for t in ids], batch_first=True)
    if spec.adapter.tested:  # An untested model computes its own, as the comparison's baseline.
        prompts = [(row["position_ids"], episode.shown) for row, episode in sequences]
        positions = [
            torch.cat([prompt, episode_positions(prompt, width - len(prompt), shown, spec)])
            for prompt, shown in prompts
        ]
        inputs["position_ids"] = model_positions(torch.stack(positions))
    predictors = [
        index * width + len(row["prompt_ids"]) - 1 + torch.arange(len(episode.fed) + 1)
        for index, (row, episode) in enumerate(sequences)
    ]
    return _layout(batch, inputs, predictors, device)


def model_inputs_of(
    ids: Tensor, media: Sequence[Sequence[Mapping[str, Tensor]]], spec: ModelSpec
) -> dict[str, Tensor]:
    """For sequences (batch, tokens), each with its prompt's media and then its observations'."""
    items = [item for own in media for item in own]
    inputs = _merge_media(items) | {"input_ids": ids}
    for name in {name for item in items for name in item if per_token(name)}:
        inputs[name] = torch.isin(ids, torch.tensor(spec.media_ids)).long()  # An image is type 1.
        for types, (prompt, *_) in zip(inputs[name], media, strict=True):
            if name in prompt:
                types[: prompt[name].shape[1]].clamp_(min=prompt[name][0, : len(types)])
    return inputs


def episode_positions(
    prompt: Tensor, length: int, shown: Sequence[Shown], spec: ModelSpec
) -> Tensor:
    """(length, axes). An image may take fewer positions than tokens, which moves what follows."""
    positions = spec.adapter.completion_positions(prompt, length).clone()
    for item in shown:
        own = torch.tensor(item.positions)
        positions[item.start : item.start + len(own)] = positions[item.start] + own
        positions[item.start + len(own) :] += own.max() + 1 - len(own)
    return positions


def model_positions(positions: Tensor) -> Tensor:
    """(batch, tokens, axes) as transformers wants it: (axes, batch, tokens), or without axes."""
    return positions.permute(2, 0, 1) if positions.shape[2] > 1 else positions[..., 0]


def require_media(ids: Tensor, media: Mapping[str, Tensor], spec: ModelSpec) -> None:
    """Given no pixels, a model would read the placeholders as text, and raise no error."""
    placeholders = torch.isin(ids, torch.tensor(spec.media_ids)).any()
    if placeholders and not any(v.is_floating_point() for v in media.values()):
        raise TrainingError("A sequence has media placeholders, but its pixels did not arrive.")


def _groups(batch: TensorDict, spec: ModelSpec) -> Iterator[tuple[Row, list[_Episode]]]:
    for row, group in zip(rows_of(batch), by_episode(batch), strict=True):
        require_media(row["prompt_ids"], row["multi_modal_inputs"], spec)
        episodes = {index: _Episode(ids[:-1], []) for index, ids in enumerate(group) if len(ids)}
        for item in row.get("observations", ()):
            require_media(group[item.episode], item.media or {}, spec)
            episodes[item.episode].shown.append(item)
        yield row, list(episodes.values())


def _layout(
    batch: TensorDict, inputs: dict, predictors: list[Tensor], device: torch.device, **extra: Any
) -> Layout:
    moved = {name: value.to(device) for name, value in inputs.items()}
    sampled = batch["sampled"].values()
    targets = batch["completion_ids"].values()[sampled].to(device, torch.long)
    places = None if sampled.all() else (sampled.cumsum(0) * sampled).to(device)
    return Layout(moved | extra, torch.cat(predictors)[sampled].to(device), targets, places)


def _merge_media(items: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Joins each key along the first axis, padding the others with zeros as processors do."""
    merged = {}
    for name in sorted({name for item in items for name in item if not per_token(name)}):
        values = [item[name] for item in items if name in item]
        shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
        merged[name] = values[0].new_zeros(sum(len(value) for value in values), *shape)
        slots = merged[name].split([len(value) for value in values])
        for slot, value in zip(slots, values, strict=True):
            slot[tuple(slice(size) for size in value.shape)] = value
    return merged


def per_token(name: str) -> bool:
    return name.endswith("token_type_ids")
