"""Log-probs of completion tokens from a transformers model, without ever holding all logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlvlm.models.attention import SHARED_PREFIX
from rlvlm.models.layouts import Layout

# Logits per chunk: 256 MiB in fp32.
CHUNK_LOGITS = 2**26
# Finite, so that a banned token adds 0 to the entropy and not NaN.
BANNED_LOGIT = -1e9


def token_log_probs(logits: Tensor, banned: Tensor, temperature: float) -> Tensor:
    """(tokens, vocabulary) in fp32: the distribution that is both sampled and trained."""
    return (logits.float() / temperature).index_fill_(-1, banned, BANNED_LOGIT).log_softmax(-1)


def score_in_chunks(
    score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    features: Tensor,
    targets: Tensor,
    vocabulary: int,
) -> tuple[Tensor, Tensor]:
    """Runs `score` on a few tokens at a time, and again in the backward pass."""
    size = max(1, CHUNK_LOGITS // vocabulary)
    if len(features) <= size:
        return score(features, targets)
    chunks = zip(features.split(size), targets.split(size), strict=True)
    results = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat([r[0] for r in results]), torch.cat([r[1] for r in results])


def with_pixel_dtype(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel_values")}
    return inputs | {name: value.to(dtype) for name, value in pixels.items()}


class Policy(nn.Module):
    """The root that FSDP wraps, so that the head's weights are whole while its chunks run."""

    def __init__(
        self, model: Any, dtype: torch.dtype, banned: list[int], temperature: float
    ) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.banned = torch.tensor(banned, dtype=torch.long)
        self.temperature = temperature
        self.shared = False
        # For models that rescale or cap their logits after the head. These can't be chunked.
        self.own_logits = False
        self._own_attention = model.get_decoder().config._attn_implementation

    def share_prefix(self, shared: bool) -> None:
        self.shared = shared
        attention = SHARED_PREFIX if shared else self._own_attention
        self.model.get_decoder().config._attn_implementation = attention

    def forward(self, layout: Layout, entropy_gradient: bool = False) -> tuple[Tensor, Tensor]:
        """Each completion token's log-prob, and the entropy of its distribution."""
        features = self._features(layout)
        head = nn.Identity() if self.own_logits else self.model.get_output_embeddings()
        banned = self.banned.to(features.device)

        def score(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            log_probs = token_log_probs(head(features), banned, self.temperature)
            with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
                entropy = -(log_probs.exp() * log_probs).sum(-1)
            return log_probs.gather(-1, targets[:, None]).sum(-1), entropy

        vocabulary = self.model.config.get_text_config().vocab_size
        return score_in_chunks(score, features, layout.targets, vocabulary)

    def _features(self, layout: Layout) -> Tensor:
        """Runs the model, and catches the predicting tokens' hidden states at its head."""
        caught = []

        def catch(head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            caught.append(args[0].flatten(0, -2)[layout.predictors])
            return (caught[0][None] if self.own_logits else caught[0][None, :0],)

        with self.model.get_output_embeddings().register_forward_pre_hook(catch):
            output = self.model(**with_pixel_dtype(layout.inputs, self.dtype), use_cache=False)
        return output.logits[0] if self.own_logits else caught[0]
