"""The Megatron engine: megatron-core's layers, pipeline schedule, DDP and optimizer."""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import distributed
from megatron.core import parallel_state as state
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from tensordict import TensorDict

from rlvlm.algorithm.objective import Objective
from rlvlm.compat import megatron as compat
from rlvlm.models.forward.feature_cache import FeatureCache
from rlvlm.models.forward.layouts import shared_layout
from rlvlm.models.structure import blocks, checkpoint_blocks
from rlvlm.weights import Weight
from rlvlm.workers.training.boxes import Box
from rlvlm.workers.training.engine import Rates, TrainingEngine, TrainingSetup
from rlvlm.workers.training.megatron import checkpoint
from rlvlm.workers.training.megatron.families import Architecture
from rlvlm.workers.training.megatron.model import Stage
from rlvlm.workers.training.megatron.replay import Routes
from rlvlm.workers.training.megatron.weights import ShardedWeights


class MegatronEngine(TrainingEngine):
    def __init__(self, setup: TrainingSetup) -> None:
        super().__init__(setup)
        actor, self.on_cpu = setup.actor, self.device.type == "cpu"
        if self.on_cpu:
            compat.run_on_cpu()
        state.destroy_model_parallel()
        state.initialize_model_parallel(
            actor.tensor_parallel,
            actor.pipeline_parallel,
            expert_model_parallel_size=actor.expert_parallel,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=24 * 60,  # The driver's deadline comes first.
        )
        # Weights are loaded and there is no dropout, so nothing is random.
        initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)
        self.data_rank = state.get_data_parallel_rank()
        self.shares_prompts, self.notes = actor.share_prefix, []
        architecture = Architecture.of(self.spec)
        self.stage = Stage(self.spec, architecture, setup, self.on_cpu).to(self.device)
        self.sharded = ShardedWeights(self.stage, self.spec, architecture)
        self.sharded.load(self._starting_weights())
        if setup.adapts:
            from rlvlm.workers.training.megatron.lora import MegatronLora  # It imports peft.

            self.lora = MegatronLora(self.stage, self.sharded, self.device)
        #: `differs` and `replayed` of each micro-batch's Routes, in the last pass.
        self._marks: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.model: Any = self.stage
        self.optimizer: Any = None
        if setup.trains:
            self._prepare_to_train()

    def _prepare_to_train(self) -> None:
        actor, config = self.setup.actor, self.stage.config
        if actor.gradient_checkpointing:
            # Not Megatron's own recompute, which would lose the deepstack features' gradients.
            tower = [] if self.stage.tower is None else blocks(self.stage.tower.shell)
            checkpoint_blocks(tower)
            # A layer that is stopped early leaves its activations in its expert dispatcher.
            checkpoint_blocks(self.stage.decoder.layers, early_stop=False)
        reducing = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        self.model = distributed.DistributedDataParallel(config, reducing, self.stage)
        settings = OptimizerConfig(
            lr=actor.lr,
            adam_beta1=actor.betas[0],
            adam_beta2=actor.betas[1],
            weight_decay=actor.weight_decay,
            bf16=config.bf16,
            params_dtype=self.setup.dtype,
            use_distributed_optimizer=True,
        )
        # Without Megatron's default overrides, so that norms and biases decay as under FSDP.
        tower_group = {} if actor.vision_lr is None else {ParamKey("*tower.*"): {"is_vision": True}}
        with compat.cuda_type_names() if self.on_cpu else nullcontext():
            self.optimizer = get_megatron_optimizer(
                settings, [self.model], config_overrides=tower_group
            )
        for group in self.optimizer.param_groups:
            group["foreach"] = False  # On a GPU, torch's Adam would copy all its moments at once.

    def _own_weights(self, skipped: Collection[str]) -> Iterator[Weight]:
        return self.sharded.gather(skipped=skipped)

    def hold(self, parts: Collection[str]) -> None:
        if self.optimizer and "optimizer" not in parts and not self._passes:
            self.model.offload_grad_buffers()  # They hold only zeros, so they are dropped.
        super().hold(parts)
        if self.optimizer and "optimizer" in parts:
            self.model.restore_grad_buffers()

    def layers(self) -> list[torch.nn.Module]:
        tower = [] if self.stage.tower is None else blocks(self.stage.tower.shell)
        return [*tower, *self.stage.decoder.layers]

    def _parameters(self) -> Iterator[torch.Tensor]:
        return self.stage.parameters()

    def _optimizer_state(self) -> Iterator[torch.Tensor]:
        for part in checkpoint.parts(self.optimizer):
            for masters in part.shard_fp32_from_float16_groups:
                yield from masters
            for moments in part.optimizer.state.values():
                yield from (moments["exp_avg"], moments["exp_avg_sq"])
        if self._passes:
            for buffer in (*self.model.buffers, *self.model.expert_parallel_buffers):
                yield buffer.grad_data

    def _boxes(self) -> Iterator[Box]:
        return checkpoint.to_save(self.stage, self.optimizer)

    def _load(self, folder: Path, optimizer: bool) -> None:
        checkpoint.load(
            self.stage, self.optimizer if optimizer else None, folder, self.optimizer_steps
        )

    def _forward(self, micros: list[TensorDict], cache: FeatureCache) -> list[torch.Tensor]:
        return self._schedule(micros, cache, None)

    def _backward(
        self, micros: list[TensorDict], objective: Objective, cache: FeatureCache
    ) -> list[torch.Tensor]:
        checkpoint.make_moments(self.optimizer)  # So that a run too large fails at its first step.
        # Megatron averages over micro-batches and data ranks.
        scale = len(micros) * state.get_data_parallel_world_size()

        def loss_of(micro: TensorDict, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            loss, sums = objective(micro, scores[0], scores[1])
            return loss * scale, sums

        sums = self._schedule(micros, cache, loss_of, objective.needs_entropy_gradient)
        return sums if state.get_tensor_model_parallel_rank() == 0 else []

    def _schedule(
        self,
        micros: list[TensorDict],
        cache: FeatureCache,
        loss_of: Callable[..., Any] | None,
        entropy_gradient: bool = False,
    ) -> list[Any]:
        """What the last stage made of each micro-batch. Other stages get an empty list."""
        self._marks.clear()

        def forward(remaining: Iterator[TensorDict], model: Any) -> tuple[torch.Tensor, Any]:
            micro = next(remaining)
            layout = shared_layout(micro, self.spec, self.device, cache, None, self.shares_prompts)
            routes = None
            if self.setup.actor.replay_routing and layout.routes is not None:
                routes = Routes(layout.routes, self.stage.config, self.stage.tensor_group)
                self._marks.append((routes.differs, routes.replayed))
            output = model(layout, routes, entropy_gradient)
            return output, loss_of and (lambda scores: loss_of(micro, scores))

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micros),
            model=self.model,
            num_microbatches=len(micros),
            seq_length=1,  # Unused: stages tell each other each micro-batch's length.
            micro_batch_size=1,
            forward_only=loss_of is None,
        )

    def _trains_tower(self) -> bool:
        """By name, since LoRA keeps the tower's adapters outside it."""
        weights = self.stage.named_parameters()
        return any(weight.requires_grad for name, weight in weights if "tower." in name)

    def _images_computed(self, cache: FeatureCache) -> int:
        return cache.images_computed if state.get_tensor_model_parallel_rank() == 0 else 0

    def _routing_counts(self) -> torch.Tensor:
        """Each stage has marked the same tokens, for its own layers. The first reports them."""
        if not self._marks:
            return super()._routing_counts()
        marks = torch.cat([torch.stack(pair) for pair in self._marks], 1).int()
        dist.all_reduce(marks, dist.ReduceOp.MAX, state.get_pipeline_model_parallel_group())
        return marks.sum(1) * self.stage.pre_process

    def _reduce_gradients(self) -> None:
        """Megatron reduces in place, so it must do so only once, after the last backward pass."""
        distributed.finalize_model_grads([self.model])

    def _clip_gradients(self) -> float:
        self.optimizer.prepare_grads()
        norm, limit = self.optimizer.get_grad_norm(), self.setup.actor.max_grad_norm
        for part in checkpoint.parts(self.optimizer):
            if limit and (parameters := part.get_parameters()):
                clip_grad_by_total_norm_fp32(parameters, limit, norm)
        return float(norm)

    def _apply_gradients(self, rates: Rates) -> None:
        rates.apply(self.optimizer)
        self.optimizer.step_with_ready_grads()

    def _zero_gradients(self) -> None:
        self.optimizer.zero_grad()
        self.model.zero_grad_buffer()
