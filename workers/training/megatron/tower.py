"""The transformers model without its language model: it turns ids and pixels into embeddings."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.modeling_outputs import MoeModelOutputWithPast

from rlvlm.compat.transformers import with_deep_features
from rlvlm.models.forward.features import placing, run_tower
from rlvlm.models.forward.layouts import Layout
from rlvlm.models.spec import ModelSpec


class Tower(nn.Module):
    """Lets the family's own code place the features, and catches its language model's inputs."""

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, embed: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        config = copy.deepcopy(spec.config)
        text = config.get_text_config()
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        with no_init_weights():
            self.shell = spec.model_class.from_config(config, dtype=dtype).eval()
        spec.adapter.correct(self.shell)
        self.dtype = dtype
        self._handed_over: dict[str, Any] = {}
        language, embeddings = self.shell.get_decoder(), self.shell.get_input_embeddings()
        del self.shell.lm_head, language.norm, embeddings.weight
        embeddings.forward, language.forward = embed, self._catch

    def forward(self, inputs: dict[str, Any], layout: Layout) -> tuple[Tensor, list[Tensor]]:
        """The embeddings, and the deepstack features of the first layers: (1, tokens, hidden)."""
        features = layout.features(
            partial(run_tower, self.shell, self.dtype, layout.targets.device)
        )
        with placing(self.shell.get_decoder(), features):
            self.shell.base_model(**inputs, use_cache=False)
        given, self._handed_over = self._handed_over, {}
        embeddings = given["inputs_embeds"]
        return embeddings, [
            with_deep_features(torch.zeros_like(embeddings), given["visual_pos_masks"], deep)
            for deep in given.get("deepstack_visual_embeds") or ()
        ]

    def _catch(self, **given: Any) -> MoeModelOutputWithPast:
        self._handed_over = given
        return MoeModelOutputWithPast(last_hidden_state=given["inputs_embeds"])
