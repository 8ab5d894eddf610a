"""Lays a micro-batch out as a model's input: shared groups end to end, or plain sequences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlvlm.batch import BatchRow, ObservationMedia, by_episode, column, rows_of
from rlvlm.errors import TrainingError
from rlvlm.models.forward.features import FEATURES, Features
from rlvlm.models.forward.pictures import pictures_in
from rlvlm.models.forward.sharing.context_parallel import Split, deal
from rlvlm.models.forward.sharing.groups import PackedGroups
from rlvlm.models.spec import ModelSpec


@dataclass
class Layout:
    #: The model's keyword arguments.
    inputs: dict[str, Any]
    #: (sampled tokens,): where in the flattened input each one is predicted.
    predictors: Tensor
    #: (sampled tokens,).
    targets: Tensor
    #: (episode tokens,): each one's place in `targets` from 1, or 0 for an observation's
    #: or another rank's. None if all are targets.
    target_numbers: Tensor | None = None
    #: (flattened input, MoE layers, k): the experts to replay, or -1 for the router's own.
    routes: Tensor | None = None
    #: Vision features from the rollout's frozen tower. Their placeholder ids are not in `inputs`.
    features: Features | None = None

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each target to one for each token. Observations need no logits."""
        values = values if self.target_numbers is None else pad(values, (1, 0))[self.target_numbers]
        groups = self.inputs.get("packed_groups")
        return groups.split.summed(values) if groups else values


@dataclass
class _Episode:
    #: Without the last, which predicts nothing.
    fed: Tensor
    observations: list[ObservationMedia]

    @property
    def media(self) -> list[Mapping[str, Tensor]]:
        return [item.media for item in self.observations]


def shared_layout(
    batch: TensorDict, spec: ModelSpec, device: torch.device, ranks: Any = None
) -> Layout:
    """One sequence, in which an episode sees its prompt and itself.

    With a process group as `ranks`, this rank's part of that sequence.
    """
    ids, positions, predictors, lengths = [], [], [], []
    #: Each prompt's and observation's first token, its length and its media.
    media_spans: list[tuple[int, int, Mapping[str, Tensor]]] = []
    end = 0
    for row, episodes in _groups(batch, spec):
        ids.append(row["prompt_ids"])
        positions.append(prompt := row["position_ids"])
        media_spans.append((end, len(prompt), row["multi_modal_inputs"]))
        end += len(prompt)
        last_of_prompt = torch.tensor([end - 1])
        for episode in episodes:
            ids.append(episode.fed)
            positions.append(
                episode_positions(prompt, len(episode.fed), episode.observations, spec)
            )
            media_spans += [
                (end + item.start, len(item.positions), item.media) for item in episode.observations
            ]
            predictors += [last_of_prompt, torch.arange(end, end + len(episode.fed))]
            end += len(episode.fed)
        lengths.append([len(prompt), *(len(episode.fed) for episode in episodes)])
    if ranks:  # A token for each, since a rank can't run an empty sequence.
        ids.append(torch.full((ranks.size(),), spec.filler_id))
        positions.append(positions[0].new_zeros(ranks.size(), positions[0].shape[1]))
        lengths.append([ranks.size()])
    tokens, position_ids = torch.cat(ids), torch.cat(positions)
    in_images = torch.isin(tokens, torch.tensor(spec.media_ids))
    groups = PackedGroups.of(lengths, device, in_images, spec.adapter.two_way_windows)
    groups.is_untested_family = not spec.adapter.tested
    on_this_rank = None
    features = _take_features(tokens, media_spans, spec)
    media_spans = [item for item in media_spans if FEATURES not in item[2]]
    media = [items for *_, items in media_spans]
    if ranks:
        pictures = [
            picture
            for start, length, items in media_spans
            for picture in pictures_in(tokens[start : start + length], items, spec, start)
        ]
        dealt = deal(end, [picture.places for picture in pictures], ranks.size())
        owners = torch.cat([dealt, torch.arange(ranks.size())])
        groups.split, on_this_rank = Split(owners, ranks, device), owners == ranks.rank()
        tokens, position_ids = tokens[on_this_rank], position_ids[on_this_rank]
        media = [picture.media for picture in pictures if on_this_rank[picture.places[0]]]
        if features:
            kept = on_this_rank[features.places]
            features = Features(
                (on_this_rank.cumsum(0) - 1)[features.places[kept]], features.values[kept]
            )
    inputs = _merge_media(media)
    inputs |= {"input_ids": tokens[None], "position_ids": model_positions(position_ids[None])}
    layout = _layout(batch, inputs, predictors, device, on_this_rank)
    layout.inputs["packed_groups"] = groups
    if features:
        layout.features = Features(*(part.to(device) for part in features))
    if "prompt_routes" in batch:
        routes = torch.cat([part for first, later in _routes(batch) for part in (first, *later)])
        routes = (
            routes
            if on_this_rank is None
            else _padded_routes(routes, len(on_this_rank))[on_this_rank]
        )
        layout.routes = routes.to(device)
    return layout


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
        prompts = [(row["position_ids"], episode.observations) for row, episode in sequences]
        positions = [
            torch.cat([prompt, episode_positions(prompt, width - len(prompt), observations, spec)])
            for prompt, observations in prompts
        ]
        inputs["position_ids"] = model_positions(torch.stack(positions))
    predictors = [
        index * width + len(row["prompt_ids"]) - 1 + torch.arange(len(episode.fed) + 1)
        for index, (row, episode) in enumerate(sequences)
    ]
    layout = _layout(batch, inputs, predictors, device)
    if "prompt_routes" in batch:
        routes = [
            torch.cat([first, of_episode])
            for first, later in _routes(batch)
            for of_episode in later
        ]
        layout.routes = torch.cat([_padded_routes(of_episode, width) for of_episode in routes]).to(
            device
        )
    return layout


def model_inputs_of(
    ids: Tensor, media: Sequence[Sequence[Mapping[str, Tensor]]], spec: ModelSpec
) -> dict[str, Tensor]:
    """For sequences (batch, tokens), each with its prompt's media and then its observations'."""
    items = [item for of_sequence in media for item in of_sequence]
    inputs = _merge_media(items) | {"input_ids": ids}
    for name in {name for item in items for name in item if per_token(name)}:
        inputs[name] = torch.isin(ids, torch.tensor(spec.media_ids)).long()  # An image is type 1.
        for types, (prompt, *_) in zip(inputs[name], media, strict=True):
            if name in prompt:
                types[: prompt[name].shape[1]].clamp_(min=prompt[name][0, : len(types)])
    return inputs


def episode_positions(
    prompt: Tensor, length: int, observations: Sequence[ObservationMedia], spec: ModelSpec
) -> Tensor:
    """(length, axes). An image may take fewer positions than tokens, which moves what follows."""
    positions = spec.adapter.completion_positions(prompt, length).clone()
    for item in observations:
        offsets = torch.tensor(item.positions)
        positions[item.start : item.start + len(offsets)] = positions[item.start] + offsets
        positions[item.start + len(offsets) :] += offsets.max() + 1 - len(offsets)
    return positions


def model_positions(positions: Tensor) -> Tensor:
    """(batch, tokens, axes) as transformers wants it: (axes, batch, tokens), or without axes."""
    return positions.permute(2, 0, 1) if positions.shape[2] > 1 else positions[..., 0]


def require_media(ids: Tensor, media: Mapping[str, Tensor], spec: ModelSpec) -> None:
    """Given no pixels, a model would read the placeholders as text, and raise no error."""
    placeholders = torch.isin(ids, torch.tensor(spec.media_ids)).any()
    if placeholders and not any(v.is_floating_point() for v in media.values()):
        raise TrainingError("A sequence has media placeholders, but its pixels did not arrive.")


def _take_features(
    tokens: Tensor, media_spans: list[tuple[int, int, Mapping[str, Tensor]]], spec: ModelSpec
) -> Features | None:
    """Blanks their placeholders in `tokens`, where the model would want pixels for them."""
    places, values = [], []
    for start, length, items in media_spans:
        if FEATURES in items:
            is_placeholder = torch.isin(
                tokens[start : start + length], torch.tensor(spec.media_ids)
            )
            places.append(is_placeholder.nonzero()[:, 0] + start)
            values.append(items[FEATURES])
            if len(places[-1]) != len(values[-1]):
                raise TrainingError("The rollout's features don't fit their placeholders.")
    if not places:
        return None
    text = spec.config.get_text_config()
    blank: Any = getattr(text, "pad_token_id", None)  # Gemma 4's layers see this id under an image.
    tokens[torch.cat(places)] = blank if blank in range(text.vocab_size) else spec.filler_id
    return Features(torch.cat(places), torch.cat(values))


def _groups(batch: TensorDict, spec: ModelSpec) -> Iterator[tuple[BatchRow, list[_Episode]]]:
    for row, group in zip(rows_of(batch), by_episode(batch), strict=True):
        require_media(row["prompt_ids"], row["multi_modal_inputs"], spec)
        episodes = {index: _Episode(ids[:-1], []) for index, ids in enumerate(group) if len(ids)}
        for item in row.get("observations", ()):
            require_media(group[item.episode], item.media or {}, spec)
            episodes[item.episode].observations.append(item)
        yield row, list(episodes.values())


def _routes(batch: TensorDict) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Each prompt's, and those of its episodes' tokens that are fed."""
    pairs = zip(column(batch, "prompt_routes"), by_episode(batch, "routes"), strict=True)
    return ((prompt, [routes[:-1] for routes in group if len(routes)]) for prompt, group in pairs)


def _padded_routes(routes: Tensor, tokens: int) -> Tensor:
    return pad(routes, (0, 0, 0, 0, 0, tokens - len(routes)), value=-1)


def _layout(
    batch: TensorDict,
    inputs: dict[str, Tensor],
    predictor_runs: list[Tensor],
    device: torch.device,
    on_this_rank: Tensor | None = None,
) -> Layout:
    """`on_this_rank` marks the tokens in `inputs`, if those are only some of the sequence's."""
    predictors, targets = torch.cat(predictor_runs), batch["completion_ids"].values().long()
    is_target = batch["sampled"].values()
    if on_this_rank is not None:
        is_target, predictors = (
            is_target & on_this_rank[predictors],
            (on_this_rank.cumsum(0) - 1)[predictors],
        )
    predictors, targets = predictors[is_target], targets[is_target]
    if on_this_rank is not None:
        # A dummy target, whose log-prob nothing reads, so that every rank has a backward pass.
        predictors, targets = pad(predictors, (0, 1)), pad(targets, (0, 1))
    target_numbers = (
        None
        if on_this_rank is None and is_target.all()
        else torch.where(is_target, is_target.cumsum(0), 0).to(device)
    )
    moved = {name: value.to(device) for name, value in inputs.items()}
    return Layout(moved, predictors.to(device), targets.to(device), target_numbers)


def _merge_media(items: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Joins each key along the first axis, padding the others with zeros as processors do."""
    merged = {}
    for name in sorted({name for item in items for name in item if not per_token(name)}):
        assert name != FEATURES, "Only shared groups take features."
        values = [item[name] for item in items if name in item]
        shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
        merged[name] = values[0].new_zeros(sum(len(value) for value in values), *shape)
        slots = merged[name].split([len(value) for value in values])
        for slot, value in zip(slots, values, strict=True):
            slot[tuple(slice(size) for size in value.shape)] = value
    return merged


def per_token(name: str) -> bool:
    return name.endswith("token_type_ids")
