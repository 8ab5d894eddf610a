"""Log-probs of completion tokens from a transformers model, with chunked logits where possible."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlvlm.models.ends import SharedEnds
from rlvlm.models.forward.features import placing, run_tower, with_pixel_dtype
from rlvlm.models.forward.head import Distribution
from rlvlm.models.forward.layouts import Layout
from rlvlm.models.forward.sharing.attention import SHARED_PREFIX
from rlvlm.models.forward.sharing.recurrent import patch_recurrent_layers
from rlvlm.settings import NO_TRUNCATION, Truncation


class Policy(nn.Module):
    """FSDP's root module, so that the head's weights stay gathered for all of its chunks."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        banned: list[int],
        temperature: float,
        truncation: Truncation = NO_TRUNCATION,
        ends: SharedEnds | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.ends = ends
        cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        self.distribution = Distribution(
            torch.tensor(banned, dtype=torch.long), temperature, truncation=truncation, cap=cap
        )
        patch_recurrent_layers(model)
        #: Whether its attention takes packed trees, in place of padded sequences.
        self.takes_packed_trees = False
        # A model that rescales its logits, or has no linear head, computes them unchunked.
        self.model_computes_logits = not isinstance(model.get_output_embeddings(), nn.Linear)
        self._plain_attention = model.get_decoder().config._attn_implementation

    def share_prefix(self, shared: bool) -> None:
        self.takes_packed_trees = shared
        attention = SHARED_PREFIX if shared else self._plain_attention
        self.model.get_decoder().config._attn_implementation = attention

    def forward(self, layout: Layout, entropy_gradient: bool = False) -> tuple[Tensor, Tensor]:
        """Each token's log-prob, and the entropy of its distribution. An observation's are 0."""
        hidden_states = self._hidden_states(layout)
        head = self.model.get_output_embeddings()
        layer = (
            (None, None)
            if self.model_computes_logits
            else (head.weight, getattr(head, "bias", None))
        )
        log_probs, entropy = self.distribution.log_probs_and_entropy(
            hidden_states, layout.targets, *layer
        )
        if self.ends and (last := layout.targets == self.ends.usual).any():
            ending = hidden_states[last]
            each = [
                self.distribution.log_probs_and_entropy(
                    ending, torch.full_like(layout.targets[last], end), *layer
                )
                for end in sorted({*self.ends.student, *self.ends.teacher})
            ]
            log_probs[last] = torch.stack([values for values, _ in each]).logsumexp(0)
        entropy = entropy if entropy_gradient else entropy.detach()
        return layout.spread(log_probs), layout.spread(entropy)

    def _hidden_states(self, layout: Layout) -> Tensor:
        """Those that predict a target, caught at the head. With `model_computes_logits`, logits."""
        caught = []

        def catch(head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            caught.append(args[0].flatten(0, -2)[layout.predictors])
            # Usually the model's head gets no rows, since the logits are computed later, in chunks.
            return (caught[0][None] if self.model_computes_logits else caught[0][None, :0],)

        tower = partial(run_tower, self.model, self.dtype, layout.targets.device)
        features = layout.features(tower)
        with (
            self.model.get_output_embeddings().register_forward_pre_hook(catch),
            placing(self.model.get_decoder(), features),
        ):
            output = self.model(**with_pixel_dtype(layout.inputs, self.dtype), use_cache=False)
        return output.logits[0] if self.model_computes_logits else caught[0]
