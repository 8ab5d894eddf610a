"""Moves weights between transformers' names and Megatron's ranks, one tensor at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as state
from torch import Tensor

from rlvlm.models.files import WeightFiles
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import vision_parameters
from rlvlm.weights import Weight
from rlvlm.workers.training.megatron import weight_map
from rlvlm.workers.training.megatron.families import Architecture
from rlvlm.workers.training.megatron.weight_map import Interleaving, Rule

_TOWER = "tower.shell."


@dataclass
class Place:
    """A rule, applied at one place in the model."""

    rule: Rule
    stage: int
    ours: str = ""
    theirs: str = ""

    @property
    def parts(self) -> list[str]:
        return [self.theirs + part for part in self.rule.parts]

    @property
    def in_tower(self) -> bool:
        return self.ours == _TOWER


class ShardedWeights:
    def __init__(self, model: Any, spec: ModelSpec, architecture: Architecture) -> None:
        self.spec, self.architecture = spec, architecture
        self.parameters = dict(model.named_parameters())
        self.shapes = {name: value.shape for name, value in spec.skeleton.state_dict().items()}
        self.stage = state.get_pipeline_model_parallel_rank()
        self.tensor_group = state.get_tensor_model_parallel_group()
        self.expert_group = state.get_expert_model_parallel_group()
        self.local_experts = architecture.experts // self.expert_group.size()
        self.places = list(self._place())
        self.interleavings = {
            kind: Interleaving.of(kind, architecture.text, self.tensor_group.size())
            for kind in {place.rule.interleave for place in self.places}
        }

    @torch.no_grad()
    def load(self, files: WeightFiles) -> None:
        unloaded = set(self.parameters.values())
        for place in self.places:
            for index, parameter in enumerate(self._held(place)):
                if place.rule.per_expert:
                    expert = self.expert_group.rank() * self.local_experts + index
                    value = files.read(place.parts[0], expert)
                else:
                    value = self.shard(place.rule, [files.read(name) for name in place.parts])
                if place.rule.axis is not None:
                    # Without this mark, the gradient norm counts only rank 0's shard.
                    parameter.tensor_model_parallel = True
                parameter.copy_(value.view_as(parameter))
                unloaded.discard(parameter)
        missed = [name for name, parameter in self.parameters.items() if parameter in unloaded]
        assert not missed, f"No rule loads {missed}"

    def shard(self, rule: Rule, parts: Sequence[Tensor]) -> Tensor:
        """This tensor-parallel rank's share of the weight that the whole `parts` make up."""
        fused, group = self.interleavings[rule.interleave].fuse(parts), self.tensor_group
        return fused if rule.axis is None else fused.chunk(group.size(), rule.axis)[group.rank()]

    def names(self, place: Place) -> list[str]:
        """Of this rank's parameters for a place: none, one, or one for each of its experts."""
        if place.stage != self.stage:
            return []
        found = []
        for expert in range(self.local_experts if place.rule.per_expert else 1):
            names = [place.ours + name.format(expert=expert) for name in place.rule.names]
            (name,) = (name for name in names if name in self.parameters)
            found.append(name)
        return found

    def gather(
        self, value_of: Callable[[Any], Tensor] = Tensor.detach, skipped: Collection[str] = ()
    ) -> Iterator[Weight]:
        """Yields each whole weight on every rank. `value_of` may select its gradient instead."""
        tied, like = self.architecture.tied, value_of(next(iter(self.parameters.values())))
        for place in self.places:
            if (tied and place.rule is weight_map.HEAD) or place.parts[0] in skipped:
                continue
            shapes = [self.shapes[name] for name in place.parts]
            if held := [value_of(parameter) for parameter in self._held(place)]:
                parts = self._join(place.rule, held, shapes)
            else:
                parts = [like.new_empty(shape) for shape in shapes]
            for name, part in zip(place.parts, parts, strict=True):
                if (stages := state.get_pipeline_model_parallel_group()).size() > 1:
                    part = part.contiguous()
                    dist.broadcast(part, group=stages, group_src=place.stage)
                is_head_too = tied and place.rule is weight_map.EMBEDDING
                yield Weight((name, *weight_map.HEAD.parts) if is_head_too else (name,), part)

    def _place(self) -> Iterator[Place]:
        """Places a rule for every weight of the whole model, in the same order on every rank."""
        model, stages = self.architecture, state.get_pipeline_model_parallel_world_size()
        tower = vision_parameters(self.spec.skeleton)
        for name, parameter in self.spec.skeleton.named_parameters():
            if parameter in tower:
                yield Place(Rule((name,), (name,)), 0, ours=_TOWER)
        yield Place(weight_map.EMBEDDING, 0, theirs=model.prefix)
        for layer in range(model.text.num_hidden_layers):
            stage, local = divmod(layer, model.text.num_hidden_layers // stages)
            ours, theirs = f"decoder.layers.{local}.", f"{model.prefix}layers.{layer}."
            for rule in model.rules_of(layer):
                yield Place(rule, stage, ours, theirs)
        yield Place(weight_map.FINAL_NORM, stages - 1, theirs=model.prefix)
        if not model.tied or stages > 1:  # A later stage has its own copy of a tied head.
            yield Place(weight_map.HEAD, stages - 1)

    def _held(self, place: Place) -> list[Any]:
        return [self.parameters[name] for name in self.names(place)]

    def _join(self, rule: Rule, held: list[Tensor], shapes: list[torch.Size]) -> list[Tensor]:
        if rule.per_expert:
            return [_concatenated(torch.stack(held), 0, self.expert_group)]
        (only,) = held
        whole = only if rule.axis is None else _concatenated(only, rule.axis, self.tensor_group)
        return self.interleavings[rule.interleave].unfuse(whole, shapes)


def _concatenated(shard: Tensor, axis: int, group: dist.ProcessGroup) -> Tensor:
    if group.size() == 1:
        return shard
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard.contiguous(), group)
    return torch.cat(shards, axis)
