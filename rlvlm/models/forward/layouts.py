"""Lays a micro-batch out as a model's input: its trees end to end, or a sequence for each leaf."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlvlm.batch import BatchRow, rows_of
from rlvlm.models.forward.feature_cache import FeatureCache, Tower
from rlvlm.models.forward.features import (
    Features,
    PlacedPicture,
    blanked,
    placed_pictures,
    require_pictures,
)
from rlvlm.models.forward.pictures import Media, merge_media, per_token
from rlvlm.models.forward.sharing.context_parallel import Split, deal
from rlvlm.models.forward.sharing.trees import PackedTrees
from rlvlm.models.spec import ModelSpec
from rlvlm.to_device import to_device
from rlvlm.tree import NO_PARENT, Node, Tree

NO_PREDICTOR = -1


@dataclass
class Layout:
    #: The model's keyword arguments.
    inputs: dict[str, Any]
    #: (sampled tokens,): where in the flattened input each one is predicted.
    predictors: Tensor
    #: (sampled tokens,).
    targets: Tensor
    #: (episode tokens,): each one's place in `targets` from 1, or 0 for an observation's, another
    #: micro-batch's or another rank's. None if all are targets.
    target_numbers: Tensor | None = None
    #: (flattened input, MoE layers, k): the experts to replay, or -1 for the router's own.
    routes: Tensor | None = None
    #: Gives the features of its pictures, given the tower. Plain sequences have pixels instead.
    features: Callable[[Tower], Features | None] = lambda tower: None
    #: How many images those pixels are.
    images_in_inputs: int = 0

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each target to one for each token. Observations need no logits."""
        values = values if self.target_numbers is None else pad(values, (1, 0))[self.target_numbers]
        trees = self.inputs.get("packed_trees")
        return trees.split.summed(values) if trees else values


class _Fed(NamedTuple):
    """The tokens of one tree that go through the model."""

    ids: Tensor
    positions: Tensor
    routes: Tensor | None
    pictures: list[PlacedPicture]
    #: Of each node.
    parents: list[int]
    lengths: list[int]
    #: For each turn: its first token among the micro-batch's episode tokens, and its predictors.
    turns: list[tuple[int, Tensor]]


def shared_layout(
    batch: TensorDict,
    spec: ModelSpec,
    device: torch.device,
    cache: FeatureCache,
    ranks: Any = None,
    shares_prefixes: bool = True,
) -> Layout:
    """One sequence, in which a token sees those on its path from its tree's root.

    With a process group as `ranks`, this rank's part of that sequence.
    """
    trees = list(_fed_trees(batch, spec, shares_prefixes))
    starts = [0, *accumulate(len(tree.ids) for tree in trees)]
    pictures = [
        picture._replace(places=picture.places + start)
        for tree, start in zip(trees, starts, strict=False)
        for picture in tree.pictures
    ]
    parents: list[int] = []
    for tree in trees:
        parents += [p if p == NO_PARENT else p + len(parents) for p in tree.parents]
    lengths = [length for tree in trees for length in tree.lengths]
    ids, positions = torch.cat([t.ids for t in trees]), torch.cat([t.positions for t in trees])
    if ranks:  # A token for each, since a rank can't run an empty sequence.
        ids = pad(ids, (0, ranks.size()), value=spec.filler_id)
        positions = pad(positions, (0, 0, 0, ranks.size()))
        parents, lengths = [*parents, NO_PARENT], [*lengths, ranks.size()]
    in_images = torch.isin(ids, torch.tensor(spec.media_ids))
    packed = PackedTrees.of(parents, lengths, device, in_images, spec.adapter.two_way_windows)
    packed.is_untested_family = not spec.adapter.tested
    routes = _routes([tree.routes for tree in trees])
    on_this_rank, elsewhere = None, []
    if ranks:
        keyed = [(picture.key, picture.places) for picture in pictures]
        dealt = deal(starts[-1], keyed, ranks.size(), cache.holders)
        owners = torch.cat([dealt, torch.arange(ranks.size())])
        packed.split, on_this_rank = Split(owners, ranks, device), owners == ranks.rank()
        ids, positions = ids[on_this_rank], positions[on_this_rank]
        routes = routes if routes is None else _padded_routes(routes, len(owners))[on_this_rank]
        numbers = on_this_rank.cumsum(0) - 1
        elsewhere = [picture for picture in pictures if not on_this_rank[picture.places].all()]
        pictures = [
            picture._replace(places=numbers[picture.places])
            for picture in pictures
            if on_this_rank[picture.places].all()
        ]
    inputs = {
        "input_ids": blanked(ids, spec)[None],
        "position_ids": model_positions(positions[None]),
    }
    layout = _layout(batch, inputs, zip(trees, starts, strict=False), device, on_this_rank)
    layout.inputs["packed_trees"] = packed
    layout.features = partial(cache.features, pictures, elsewhere)
    layout.routes = routes if routes is None else to_device(routes, device)
    return layout


def plain_layout(batch: TensorDict, spec: ModelSpec, device: torch.device) -> Layout:
    """A sequence for each leaf, padded on the right, under the model's own attention."""
    sequences = list(_fed_trees(batch, spec, shares_prefixes=False))
    ids = pad_sequence([s.ids for s in sequences], batch_first=True, padding_value=spec.filler_id)
    width = ids.shape[1]
    inputs = merge_media([picture.media for s in sequences for picture in s.pictures])
    inputs |= {"input_ids": ids}
    inputs |= token_types(
        ids, [sequence.pictures for sequence in sequences], _media_of(batch), spec
    )
    inputs["attention_mask"] = pad_sequence([torch.ones_like(s.ids) for s in sequences], True)
    if spec.adapter.tested:  # An untested model computes its own, as the comparison's baseline.
        positions = [
            torch.cat(
                [s.positions, spec.adapter.completion_positions(s.positions, width - len(s.ids))]
            )
            for s in sequences
        ]
        inputs["position_ids"] = model_positions(torch.stack(positions))
    layout = _layout(batch, inputs, ((s, n * width) for n, s in enumerate(sequences)), device)
    layout.images_in_inputs = sum(p.picture.image_count for s in sequences for p in s.pictures)
    routes = _routes(
        [s.routes if s.routes is None else _padded_routes(s.routes, width) for s in sequences]
    )
    layout.routes = routes if routes is None else to_device(routes, device)
    return layout


def token_types(
    ids: Tensor,
    pictures: Sequence[Sequence[PlacedPicture]],
    media: Iterable[Media],
    spec: ModelSpec,
) -> dict[str, Tensor]:
    """The kinds that are in `media`, for sequences (batch, tokens) that have those pictures."""
    types = {}
    for name in {name for item in media for name in item if per_token(name)}:
        types[name] = torch.isin(ids, torch.tensor(spec.media_ids)).long()  # An image is type 1.
        for of_sequence, placed_ones in zip(types[name], pictures, strict=True):
            # An untested family finds its positions by them, so its videos need their own type.
            for placed in (p for p in placed_ones if name in p.media and len(p.places)):
                given = placed.media[name][0, placed.picture.start : placed.picture.end]
                of_sequence[placed.places[0] :][: len(given)] = given
    return types


def model_positions(positions: Tensor) -> Tensor:
    """(batch, tokens, axes) as transformers wants it: (axes, batch, tokens), or without axes."""
    return positions.permute(2, 0, 1) if positions.shape[2] > 1 else positions[..., 0]


def _fed_trees(batch: TensorDict, spec: ModelSpec, shares_prefixes: bool) -> Iterator[_Fed]:
    """One for each group, or else for each leaf."""
    first = 0
    for row in rows_of(batch):
        whole: Tree = row["tree"]
        episode_starts = [*accumulate(row["completion_lengths"].tolist(), initial=first)]
        first = episode_starts[-1]
        node_starts = [0, *accumulate(node.length for node in whole.nodes)]
        for leaves in [whole.leaves] if shares_prefixes else [[leaf] for leaf in whole.leaves]:
            if leaves:
                tree, numbers = whole.only(leaves)
                yield _fed(row, tree, [node_starts[n] for n in numbers], episode_starts, spec)


def _fed(
    row: BatchRow, tree: Tree, node_starts: list[int], episode_starts: list[int], spec: ModelSpec
) -> _Fed:
    """`node_starts` are in the row's `input_ids`."""
    lengths = tree.fed_lengths()
    starts = [0, *accumulate(lengths)]
    spans = zip(node_starts, lengths, strict=True)
    tokens = torch.cat([torch.arange(start, start + length) for start, length in spans])
    ids, pictures = row["input_ids"][tokens].long(), []
    for node, start in zip(tree.nodes, starts, strict=False):
        media = row["multi_modal_inputs"].get(node.segment)
        pictures += placed_pictures(node.pictures, media, ids, start - node.start, spec)
    require_pictures(ids, pictures, spec)
    turns = []
    for leaf in tree.leaves:
        for number, start in leaf.turns:
            node = tree.nodes[number]
            predictors = torch.arange(node.length) + starts[number] - 1
            predictors[0] = starts[node.parent + 1] - 1  # The parent's last token.
            turns.append((episode_starts[leaf.episode] + start, predictors))
    positions = map(partial(_positions, row["position_ids"]), tree.nodes, lengths)
    routes = row["routes"][tokens] if "routes" in row else None
    parents = [node.parent for node in tree.nodes]
    return _Fed(ids, torch.cat([*positions]), routes, pictures, parents, lengths, turns)


def _positions(position_ids: Tensor, node: Node, length: int) -> Tensor:
    """(length, axes)."""
    if node.positions is None:
        steps = torch.arange(length) + node.base_position + node.start
        return steps[:, None].expand(-1, position_ids.shape[1])
    return position_ids[node.positions + node.start :][:length] + node.base_position


def _media_of(batch: TensorDict) -> Iterator[Media]:
    return (media for row in rows_of(batch) for media in row["multi_modal_inputs"].values())


def _routes(parts: list[Tensor | None]) -> Tensor | None:
    given = [part for part in parts if part is not None]
    return torch.cat(given) if given else None


def _padded_routes(routes: Tensor, tokens: int) -> Tensor:
    return pad(routes, (0, 0, 0, 0, 0, tokens - len(routes)), value=-1)


def _layout(
    batch: TensorDict,
    inputs: dict[str, Tensor],
    trees: Iterable[tuple[_Fed, int]],
    device: torch.device,
    on_this_rank: Tensor | None = None,
) -> Layout:
    """Each tree comes with its start in the flattened input.

    `on_this_rank` marks the tokens in `inputs`, if those are only some of the sequence's.
    """
    targets = batch["completion_ids"].values().long()
    predictors = torch.tensor([NO_PREDICTOR]).repeat(len(targets))
    for tree, start in trees:
        for first, of_turn in tree.turns:
            predictors[first : first + len(of_turn)] = of_turn + start
    is_target = predictors != NO_PREDICTOR
    if on_this_rank is not None:
        is_target &= on_this_rank[predictors]
        predictors = (on_this_rank.cumsum(0) - 1)[predictors]
    predictors, targets = predictors[is_target], targets[is_target]
    if on_this_rank is not None:
        # A dummy target, whose log-prob nothing reads, so that every rank has a backward pass.
        predictors, targets = pad(predictors, (0, 1)), pad(targets, (0, 1))
    target_numbers = (
        None
        if on_this_rank is None and is_target.all()
        else to_device(torch.where(is_target, is_target.cumsum(0), 0), device)
    )
    moved = {
        # Pixels would take much memory to pin, and the tower waits for their sizes anyway.
        name: value.to(device) if value.is_floating_point() else to_device(value, device)
        for name, value in inputs.items()
    }
    return Layout(moved, to_device(predictors, device), to_device(targets, device), target_numbers)
