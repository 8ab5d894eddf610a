"""Makes Megatron's routers use the experts that the rollout chose.

Megatron's own RouterReplay keeps queues for the whole process, and takes no token without a route.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.nn.functional import pad

from rlvlm.errors import TrainingError


class Routes:
    """One micro-batch's routes, for the tokens that this rank holds between the layers."""

    def __init__(self, routes: Tensor, config: Any, tensor_group: Any) -> None:
        """`routes` is (tokens, layers of the whole model, k), with -1 for a token that is free."""
        if routes.shape[1:] != (config.num_layers, config.moe_router_topk):
            raise TrainingError("The routes to replay don't fit the model's layers and experts.")
        ranks = tensor_group.size()
        padded = pad(routes, (0, 0, 0, 0, 0, -len(routes) % ranks), value=-1)
        self.given = padded.chunk(ranks)[tensor_group.rank()]
        self.replayed = self.given[:, 0, 0] >= 0
        #: Whether any layer of this stage would have chosen other experts for the token.
        self.differs = torch.zeros_like(self.replayed)

    def restrict(self, logits: Tensor, layer: int) -> Tensor:
        """Leaves the router only the given experts to choose from. Takes (tokens, experts)."""
        given = self.given[:, layer].long()
        barred = self.replayed[:, None].expand_as(logits).scatter(1, given.clamp(min=0), False)
        routers_choice = logits.detach().topk(given.shape[1]).indices
        # A mark, unlike a count, is the same when the layer is computed a second time.
        self.differs |= barred.gather(1, routers_choice).any(1)
        return logits.masked_fill(barred, -torch.inf)


class ReplayingRouter(TopKRouter):
    routes: Routes | None = None

    def gating(self, input: Tensor) -> Tensor:
        logits = super().gating(input)
        if self.routes is None:
            return logits
        return self.routes.restrict(logits[:, 0], self.layer_number - 1)[:, None]


class ReplayingLayer(TransformerLayer):
    """Takes the routes from the Context of each call, so a recomputation gets its own again."""

    def forward(self, *args: Any, **named: Any) -> Any:
        self.mlp.router.routes = named["attention_mask"].routes
        try:
            return super().forward(*args, **named)
        finally:
            self.mlp.router.routes = None
