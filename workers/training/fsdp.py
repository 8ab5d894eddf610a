"""The FSDP2 engine: a transformers model, sharded from outside."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tensordict import TensorDict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rlvlm.algorithm.objective import Objective
from rlvlm.models.forward.feature_cache import FeatureCache
from rlvlm.models.forward.layouts import Layout, plain_layout, shared_layout
from rlvlm.models.forward.norms import fuse_norms
from rlvlm.models.forward.policy import Policy
from rlvlm.models.forward.routing import Replay
from rlvlm.models.forward.sharing.recurrent import delta_layers
from rlvlm.models.structure import (
    blocks,
    checkpoint_blocks,
    compile_blocks,
    frozen_parameters,
    ngram_tables,
    table_parts,
    vision_parameters,
)
from rlvlm.weights import Weight, whole
from rlvlm.workers.runtime.hardware import on_half_the_threads
from rlvlm.workers.runtime.offload import local
from rlvlm.workers.training.boxes import Box
from rlvlm.workers.training.compute_copies import ComputeCopies
from rlvlm.workers.training.engine import Rates, TrainingEngine, TrainingSetup
from rlvlm.workers.training.fsdp_loading import LazyModel
from rlvlm.workers.training.ngram_table import ShardedTable
from rlvlm.workers.training.sharing_check import choose_paths

MOMENTS = ("exp_avg", "exp_avg_sq")
A_DAY = timedelta(days=1)  # The driver's deadline comes first.


class FsdpEngine(TrainingEngine):
    #: Whether a lone rank is wrapped too, which only serves to try FSDP on one GPU.
    always_shards = False

    @on_half_the_threads()
    def __init__(self, setup: TrainingSetup) -> None:
        super().__init__(setup)
        size = setup.actor.context_parallel
        self.data_rank, self.context_parallel_rank = divmod(dist.get_rank(), size)
        #: The ranks that split each sequence with this one, or None.
        self.context = dist.new_subgroups(size, timeout=A_DAY)[0] if size > 1 else None
        has_fp32_masters = setup.trains and not setup.adapts
        self.sharded = dist.get_world_size() > 1 or self.always_shards
        files = self._starting_weights()
        # Loaded whole, weights that need no cast are only mapped from their files.
        is_lazy = self.sharded or (has_fp32_masters and setup.dtype != torch.float32)
        source = LazyModel(files, torch.float32 if has_fp32_masters else setup.dtype, is_lazy)
        self.model = source.model
        loaded_whole = self.sharded and not source.unread
        self.model.requires_grad_(has_fp32_masters)
        for parameter in frozen_parameters(self.model, setup.model):
            source.cast(parameter.requires_grad_(False), setup.dtype)
        if setup.adapts:
            from rlvlm.models.forward.lora import Lora  # Only these runs need peft.

            self.lora = Lora(self.model, self.spec, setup.seed)
        if self.device.type == "cuda":
            fuse_norms(self.model)
        banned = setup.banned_ids(self.spec)
        self.policy: Any = Policy(
            self.model, setup.dtype, banned, setup.temperature, setup.truncation, setup.ends
        )
        #: By the names of their weights.
        self._tables: dict[str, ShardedTable] = {}
        #: The frozen weights that a loaded checkpoint held, as its release had trained them.
        self._once_trained: set[str] = set()
        if self.sharded:
            self._shard(source)
        else:
            source.fill(self.model)
        self.copies = (
            None if self.sharded else ComputeCopies(self.model.to(self.device), setup.dtype)
        )
        actor = setup.actor
        self.replay = Replay(self.model) if setup.trains and actor.replay_routing else None
        self._route_counts = torch.zeros(2, dtype=torch.long, device=self.device)
        with self._computing():
            self.notes = choose_paths(
                self.policy, self.spec, actor.share_prefix, setup.longest, self.device, self.context
            )
        if loaded_whole:
            self.notes.append("Each rank loaded the whole of this model before it took its part.")
        self.shares_prompts = self.policy.takes_packed_trees and actor.share_prefix
        self._reshard()
        if setup.trains:
            self._prepare_to_train()
        if setup.trains and self.device.type == "cpu":  # Its pages fault in while vLLM starts.
            self._make_moments()
        if actor.compile:
            self._compile()

    def _compile(self) -> None:
        layers = blocks(self.model)
        if self.device.type != "cuda" or self.setup.dtype != torch.bfloat16:
            # The other attention paths loop over the lengths in Python.
            self.notes.append("actor.compile needs bf16 on a GPU, so the layers are not compiled.")
            return
        # Recurrent layers loop over the episodes.
        if delta_layers(self.model) or not self.spec.adapter.compiles_whole:
            language = blocks(self.model.get_decoder())
            layers = [layer for layer in layers if layer not in language]
            self.notes.append("actor.compile leaves this family's language layers uncompiled.")
        compile_blocks(layers)

    def _shard(self, source: LazyModel) -> None:
        """The tower stays in the root unit: a rank with only text would not gather its blocks."""
        ranks = dist.get_world_size()
        size = self.setup.actor.shard_size or ranks
        axes = {"replicate": ranks // size, "shard": size} if size < ranks else {"shard": size}
        mesh = init_device_mesh(self.device.type, (*axes.values(),), mesh_dim_names=(*axes,))
        for name, table in ngram_tables(self.model).items():
            self._tables[name] = ShardedTable(table, source, mesh, self.device, self.setup.dtype)
        options: dict[str, Any] = {
            "mesh": mesh,
            "ignored_params": {table.layer.weight for table in self._tables.values()},
            "mp_policy": MixedPrecisionPolicy(
                self.setup.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
        }
        for block in blocks(self.model.get_decoder()):
            source.fill(block)
            fully_shard(block, **options)
        source.fill(self.policy)
        fully_shard(self.policy, **options)
        if ranks > 1:  # They must reduce the same weights, though one's rows may lack images.
            self.policy.set_reduce_scatter_unused_params(True)

    def _computing(self) -> AbstractContextManager[None]:
        if not self.copies:
            return nullcontext()
        if self.lora:  # The reference's pass changes the adapters for a while, and they are small.
            self.copies.are_outdated = True
        return self.copies.in_use()

    def _reshard(self) -> None:
        """The root unit frees its gathered weights by itself only after a backward pass."""
        if self.sharded:
            self.policy.reshard()

    def _prepare_to_train(self) -> None:
        actor = self.setup.actor
        if self.lora:
            self.lora.remember_start()
        if actor.gradient_checkpointing:
            checkpoint_blocks(blocks(self.model))
        # Otherwise frozen embeddings make the order of reductions depend on a rank's rows.
        self.model.get_input_embeddings().register_forward_hook(
            lambda module, args, output: output.requires_grad_(torch.is_grad_enabled()).clone()
        )
        self.trained = [p for p in self.policy.parameters() if p.requires_grad]
        betas = (actor.betas[0], actor.betas[1])
        vision = set() if actor.vision_lr is None else vision_parameters(self.model)
        groups = [
            {"params": parameters, "is_vision": is_vision}
            for is_vision in (False, True)
            if (parameters := [p for p in self.trained if (p in vision) == is_vision])
        ]
        self.optimizer = torch.optim.AdamW(
            groups, betas=betas, weight_decay=actor.weight_decay, fused=True
        )

    def _own_weights(self, skipped: Collection[str]) -> Iterator[Weight]:
        state = self.model.state_dict(keep_vars=True)
        tied, tables = defaultdict(list), ngram_tables(self.model)
        for name, tensor in state.items():
            if ".lora_" not in name:
                tied[id(tensor)].append(name)
        for names in tied.values():
            plain = tuple(name.replace(".base_layer.", ".") for name in names)
            if plain[0] in skipped:
                continue
            if table := self._tables.get(plain[0]):
                yield from table.parts(plain[0], self.spec.config)
                continue
            tensor = state[names[0]]
            if isinstance(tensor, torch.nn.Parameter):  # Cast first, which halves the traffic.
                tensor = (
                    self.copies.of(tensor) if self.copies else tensor.detach().to(self.setup.dtype)
                )
            tensor = whole(tensor)
            if plain[0] in tables:
                parts = table_parts(plain[0], len(tensor), self.spec.config)
                yield from (Weight((n,), tensor[r.start : r.stop]) for n, r in parts.items())
            else:
                yield Weight(plain, tensor)

    def layers(self) -> list[torch.nn.Module]:
        return blocks(self.model)

    def _parameters(self) -> Iterator[torch.Tensor]:
        return self.policy.parameters()

    def _weights_on_device(self) -> Iterator[torch.Tensor]:
        return chain(self._parameters(), self.copies.tensors() if self.copies else ())

    def _optimizer_state(self) -> Iterator[torch.Tensor]:
        states = self.optimizer.state.values() if self.setup.trains else ()
        yield from (state[moment] for state in states for moment in MOMENTS)
        yield from (weight.grad for weight in self._parameters() if weight.grad is not None)

    def _boxes(self) -> Iterator[Box]:
        """Every tensor is split along its first axis. Replicas take turns at writing theirs."""
        size = self.setup.actor.shard_size or dist.get_world_size()
        (replica, shard), replicas = divmod(dist.get_rank(), size), dist.get_world_size() // size
        for key, tensor in [*self._trained_state().items()][replica::replicas]:
            first = [shard * math.ceil(rows / size) for rows in tensor.shape[:1]]
            yield Box(key, tuple(tensor.shape), (*first, *[0] * (tensor.ndim - 1)), local(tensor))

    def _load(self, folder: Path, optimizer: bool) -> None:
        self._note_change()
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        if not optimizer:
            weights = {f"weight.{name}": p.detach() for name, p in self.model.named_parameters()}
            dcp.load(
                {k: weights[k] for k in stored if k.startswith("weight.")}, checkpoint_id=folder
            )
            return
        frozen = (name for name, p in self.model.named_parameters() if not p.requires_grad)
        self._once_trained = {name for name in frozen if f"weight.{name}" in stored}
        dcp.load(self._trained_state(), checkpoint_id=folder)
        for state in self.optimizer.state.values():
            state["step"].fill_(self.optimizer_steps)

    def _trained_state(self) -> dict[str, torch.Tensor]:
        """Frozen weights are left out: they are still those of `model.path`."""
        self._make_moments()
        tensors = {}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad or name in self._once_trained:
                tensors[f"weight.{name}"] = weight.detach()
            if weight.requires_grad:
                state = self.optimizer.state[weight]
                tensors |= {f"{moment}.{name}": state[moment] for moment in MOMENTS}
        return tensors

    def _make_moments(self) -> None:
        """Adam itself would make them only at its first step."""
        for weight in self.trained:
            if not (state := self.optimizer.state[weight]):
                state["step"] = torch.zeros((), device=self.device)
                state |= {moment: torch.zeros_like(weight) for moment in MOMENTS}

    def _log_probs_and_entropy(self, layout: Layout, entropy_gradient: bool = False) -> Any:
        if self.replay:
            self.replay.use(layout.routes)
        return self.policy(layout, entropy_gradient)

    def _layout(self, micro: TensorDict, cache: FeatureCache) -> Layout:
        if not self.policy.takes_packed_trees:
            return plain_layout(micro, self.spec, self.device)
        # Context parallelism needs packing, even if each leaf has its own copy of its path.
        return shared_layout(
            micro, self.spec, self.device, cache, self.context, self.shares_prompts
        )

    def _forward(self, micros: list[TensorDict], cache: FeatureCache) -> list[torch.Tensor]:
        with self._computing():
            layouts = (self._layout(micro, cache) for micro in micros)
            values = [torch.stack(self._log_probs_and_entropy(layout)) for layout in layouts]
        self._reshard()
        return values

    def _backward(
        self, micros: list[TensorDict], objective: Objective, cache: FeatureCache
    ) -> list[torch.Tensor]:
        self._make_moments()  # So that a run too large for the memory fails at its first step.
        sums = []
        self._route_counts.zero_()
        self._images_in_inputs = 0
        for micro in micros:
            layout = self._layout(micro, cache)
            self._images_in_inputs += layout.images_in_inputs
            with self._computing():
                scores = self._log_probs_and_entropy(layout, objective.needs_entropy_gradient)
                loss, micro_sums = objective(micro, *scores)
                (loss * dist.get_world_size()).backward()  # FSDP averages over ranks.
            sums.append(micro_sums)
            if self.replay and "routes" in micro:
                self._route_counts += self.replay.counts()
        return sums if self.context_parallel_rank == 0 else []

    def _trains_tower(self) -> bool:
        return any(parameter.requires_grad for parameter in vision_parameters(self.model))

    def _images_computed(self, cache: FeatureCache) -> int:
        return cache.images_computed + self._images_in_inputs

    def _reduce_gradients(self) -> None:
        """FSDP has reduced its own in each backward pass."""
        for table in self._tables.values():
            table.reduce_gradient()
        for parameter in self.trained:
            if parameter.grad is None:  # AdamW would skip it, unlike in a sharded run.
                parameter.grad = torch.zeros_like(parameter)

    def _routing_counts(self) -> torch.Tensor:
        return self._route_counts

    def _clip_gradients(self) -> float:
        limit = self.setup.actor.max_grad_norm or float("inf")
        return float(whole(torch.nn.utils.clip_grad_norm_(self.trained, limit)))

    def _apply_gradients(self, rates: Rates) -> None:
        rates.apply(self.optimizer)
        self._note_change()
        self.optimizer.step()

    def _note_change(self) -> None:
        if self.copies:
            self.copies.are_outdated = True

    def _zero_gradients(self) -> None:
        self.optimizer.zero_grad()
