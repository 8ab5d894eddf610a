"""One pipeline stage of the policy: Megatron's GPT, preceded on the first stage by the tower."""

import copy
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state as state
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from rlvlm.models.forward.head import Distribution, local_columns
from rlvlm.models.forward.layouts import Layout
from rlvlm.models.forward.sharing.trees import PackedTrees
from rlvlm.models.spec import ModelSpec
from rlvlm.tree import NO_PARENT
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.megatron.families import Architecture
from rlvlm.workers.training.megatron.layers import Context, block_spec, transformer_config
from rlvlm.workers.training.megatron.replay import Routes
from rlvlm.workers.training.megatron.tower import Tower


class Stage(GPTModel):
    def __init__(
        self, spec: ModelSpec, architecture: Architecture, setup: TrainingSetup, on_cpu: bool
    ) -> None:
        config, text = transformer_config(architecture, setup, on_cpu), architecture.text
        super().__init__(
            config,
            block_spec(config, architecture, setup, on_cpu),
            text.vocab_size,
            spec.context_length,
            pre_process=state.is_pipeline_first_stage(),
            post_process=state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="none",
            scatter_embedding_sequence_parallel=False,  # Scattered after the tower has run.
        )
        self.setup, self.filler_id = setup, spec.filler_id
        self.tensor_group = state.get_tensor_model_parallel_group()
        self.rotary = type(spec.skeleton.get_decoder().rotary_emb)(copy.deepcopy(text))
        self.tower = None
        if self.pre_process and spec.adapter.modalities():
            self.tower = Tower(spec, setup.dtype, self.embedding.word_embeddings.__call__)
            self.tower.requires_grad_(not setup.model.freeze_vision)
            for parameter in self.tower.parameters():
                # Each tensor-parallel rank runs the whole tower; this keeps the copies equal.
                parameter.average_gradients_across_tp_domain = True  # type: ignore[attr-defined]
            for index, layer in enumerate(self.decoder.layers[: architecture.deepstack]):
                layer.register_forward_hook(partial(_add_deepstack, index), with_kwargs=True)
        width = text.vocab_size // self.tensor_group.size()
        banned = torch.tensor(setup.banned_ids(spec), dtype=torch.long)
        columns, on_this_rank = local_columns(banned, width, self.tensor_group)
        self.distribution = Distribution(
            columns[on_this_rank], setup.temperature, self.tensor_group, setup.truncation
        )

    def forward(self, layout: Layout, routes: Routes | None, entropy_gradient: bool) -> Tensor:
        """Hidden states for the next stage; from the last, log-probs and entropy (2, tokens)."""
        inputs = self._padded(layout.inputs)
        trees, hidden, deepstack = inputs.pop("packed_trees"), None, []
        if self.tower is not None:
            hidden, deepstack = self.tower(inputs, layout)
        elif self.pre_process:
            hidden = self.embedding.word_embeddings(inputs["input_ids"])
        like = inputs["input_ids"].new_empty(0, dtype=self.setup.dtype)
        rotary = self.rotary(like, inputs["position_ids"])
        if hidden is not None:
            # Otherwise, with frozen embeddings, whether a rank joins the experts' exchanges in the
            # backward pass could depend on whether it has an image.
            hidden = self._own_tokens(hidden).requires_grad_(torch.is_grad_enabled())
        context = Context(trees, rotary, [self._own_tokens(deep) for deep in deepstack], routes)
        hidden = self.decoder(hidden_states=hidden, attention_mask=context)
        if not self.post_process:
            return hidden
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        features = hidden[layout.predictors, 0]
        tied = self.share_embeddings_and_output_weights
        head = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        log_probs, entropy = self.distribution.log_probs_and_entropy(features, layout.targets, head)
        entropy = entropy if entropy_gradient else entropy.detach()
        return torch.stack([layout.spread(log_probs), layout.spread(entropy)])

    def _padded(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Pads the tokens, because sequence parallelism splits them equally among the ranks."""
        ids = inputs["input_ids"]
        if not (extra := -ids.shape[1] % self.tensor_group.size()):
            return dict(inputs)
        runs = inputs["packed_trees"].runs
        parents = [*(run.parent for run in runs), NO_PARENT]
        lengths = [*(run.end - run.start for run in runs), extra]
        return inputs | {
            "input_ids": nn.functional.pad(ids, (0, extra), value=self.filler_id),
            "position_ids": nn.functional.pad(inputs["position_ids"], (0, extra)),
            "packed_trees": PackedTrees.of(parents, lengths, ids.device),
        }

    def _own_tokens(self, values: Tensor) -> Tensor:
        """From (1, tokens, hidden) to Megatron's (this rank's tokens, 1, hidden)."""
        values = values.transpose(0, 1).contiguous()
        if self.config.sequence_parallel:
            return tensor_parallel.scatter_to_sequence_parallel_region(values)
        return values


def _add_deepstack(index: int, layer: Any, args: Any, named: dict[str, Any], output: Any) -> Any:
    deepstack = named["attention_mask"].deepstack
    return (output[0] + deepstack[index], *output[1:]) if deepstack else output
