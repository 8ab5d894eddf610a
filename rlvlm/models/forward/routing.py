"""Records which experts a transformers MoE model chooses, and makes it use given ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlvlm.errors import TrainingError, UserError
from rlvlm.models.structure import blocks

#: A router's mixing weights (tokens, k), from its first output (tokens, experts) and the experts.
Mixing = Callable[[Any, Tensor, Tensor], Tensor]


def _softmax(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.float().gather(1, experts).softmax(1)
    return logits.float().softmax(1).gather(1, experts)


def _sigmoid(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    weights = logits.gather(1, experts).sigmoid()
    return (_shares(weights) if router.norm_topk_prob else weights) * router.routed_scaling_factor


def _scaled_by_expert(router: Any, probabilities: Tensor, experts: Tensor) -> Tensor:
    return _shares(probabilities.gather(1, experts)) * router.per_expert_scale[experts]


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp_min(1e-20)


#: By the router's class. Each gives scores, weights and experts, in that order.
MIXINGS: dict[str, Mixing] = {
    "Gemma4TextRouter": _scaled_by_expert,
    "Glm4MoeTopkRouter": _sigmoid,
    "Glm4vMoeTextTopkRouter": _sigmoid,
    "MixtralTopKRouter": _softmax,
    "OlmoeTopKRouter": _softmax,
    "Qwen2MoeTopKRouter": _softmax,
    "Qwen3MoeTopKRouter": _softmax,
    "Qwen3NextTopKRouter": _softmax,
    "Qwen3VLMoeTextTopKRouter": _softmax,
    "Qwen3_5MoeTopKRouter": _softmax,
    "Qwen4ExpTextTopKRouter": _softmax,
}


def find_routers(model: Any) -> dict[int, nn.Module]:
    """By the number of their decoder layer. Raises UserError if replay can't work on the model."""
    found, kind = {}, model.config.model_type
    for number, layer in enumerate(blocks(model.get_decoder())):
        if mixings := [module for module in layer.modules() if type(module).__name__ in MIXINGS]:
            (found[number],) = mixings
        elif any("expert" in name for name, _ in layer.named_parameters()):
            raise UserError(f"The router of {kind} can't be replayed. Unset actor.replay_routing.")
    if not found:
        raise UserError(f"This {kind} model has no experts. Unset actor.replay_routing.")
    return found


def route_bytes(model: Any) -> int:
    """Of one token's routes, in int16."""
    text = model.config.get_text_config()
    k = getattr(text, "top_k_experts", None) or text.num_experts_per_tok
    return 2 * k * len(find_routers(model))


@contextmanager
def recording(routers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Collects each router's experts (flattened input tokens, k) during one forward pass."""
    chosen: list[Tensor] = []
    with ExitStack() as hooks:
        for router in routers:
            hook = router.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
            hooks.enter_context(hook)
        yield chosen


class Replay:
    """Install it once, before the layers are compiled. It routes freely until it gets routes."""

    def __init__(self, model: Any) -> None:
        self._layers = [_Replayed(router) for router in find_routers(model).values()]
        self._replayed = self._differs = torch.zeros(0, dtype=torch.bool)

    def use(self, routes: Tensor | None) -> None:
        """(flattened input tokens, MoE layers, k), on the model's device. -1 is routed freely.

        They hold until the next call, so also where the backward pass computes a layer again.
        """
        if routes is None:
            self._replayed = self._differs = torch.zeros(0, dtype=torch.bool)
            for layer in self._layers:
                layer.given = None
            return
        self._replayed = routes[:, 0, 0] >= 0
        self._differs = torch.zeros_like(self._replayed)
        for layer, layer_routes in zip(self._layers, routes.unbind(1), strict=True):
            layer.given = layer_routes.contiguous(), self._differs

    def counts(self) -> Tensor:
        """After a forward pass: the replayed tokens that would have got another set of experts in
        any layer, and all replayed tokens. On the routes' device, or on the CPU with no routes."""
        return torch.stack([self._differs.sum(), self._replayed.sum()])


class _Replayed:
    """Stands in for a router's `forward`. It holds no layer number, so layers compile alike."""

    def __init__(self, router: nn.Module) -> None:
        self.router, self.mixing = router, MIXINGS[type(router).__name__]
        #: The experts (tokens, k), and where to mark the tokens for which it would choose others.
        self.given: tuple[Tensor, Tensor] | None = None
        router.forward = self.forward

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, weights, routers_choice = type(self.router).forward(self.router, hidden_states)
        if self.given is None:
            return scores, weights, routers_choice
        given, differs = self.given
        if given.shape != routers_choice.shape:
            raise TrainingError("The routes to replay don't fit the model's input.")
        experts = torch.where(given < 0, routers_choice, given)
        # A mark, unlike a count, is the same when the layer is computed a second time.
        differs |= (experts[:, :, None] != routers_choice[:, None]).all(2).any(1)
        return scores, self.mixing(self.router, scores, experts).to(weights.dtype), experts
