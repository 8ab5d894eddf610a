"""From hidden states to log-probs, holding only one chunk of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

CHUNK_LOGITS = 2**26  # A chunk of this many logits takes 256 MiB in fp32.
BANNED_LOGIT = -1e9  # Not -inf, with which a banned token would add NaN to the entropy.


@dataclass
class Distribution:
    """How logits become the distribution that is both sampled and trained."""

    #: The banned tokens, as columns of this rank's logits.
    banned: Tensor
    temperature: float
    #: The tensor-parallel group, whose ranks each hold an equal slice of the vocabulary, or None.
    group: Any = None

    def adjust_(self, logits: Tensor) -> Tensor:
        """Applies the temperature and the bans in fp32, in place if the logits are already fp32."""
        logits = logits.float()
        if self.temperature != 1:
            logits /= self.temperature
        return logits.index_fill_(-1, self.banned.to(logits.device), BANNED_LOGIT)

    def score(
        self, features: Tensor, targets: Tensor, weight: Tensor | None, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-prob, and the entropy. With no `weight`, the features are logits."""
        return _Score.apply(features, weight, bias, targets, self)


class _Score(torch.autograd.Function):
    """Works in place and recomputes logits, where autograd would copy each chunk a dozen times."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        distribution: Distribution,
    ) -> tuple[Tensor, Tensor]:
        found = features.new_empty(4, len(features), dtype=torch.float32)
        for rows, logits in _chunks(features, weight, bias, distribution):
            highest = logits.amax(-1)
            logits -= highest[:, None]
            columns, own = own_columns(targets[rows], logits.shape[1], distribution.group)
            chosen = (logits.gather(-1, columns) * own)[:, 0]
            shares = logits.exp()
            total = shares.sum(-1)
            found[:, rows] = torch.stack([highest, chosen, total, shares.mul_(logits).sum(-1)])
            del shares
        highest, chosen, total, weighted = found
        if distribution.group is not None:  # The ranks exchange only four numbers a token.
            shift = highest.clone()
            dist.all_reduce(highest, dist.ReduceOp.MAX, distribution.group)
            shift -= highest
            chosen += shift * own_columns(targets, logits.shape[1], distribution.group)[1][:, 0]
            weighted.addcmul_(shift, total).mul_(shift.exp())
            total *= shift.exp()
            dist.all_reduce(found[1:], group=distribution.group)
        entropy = total.log() - weighted / total
        ctx.save_for_backward(features, weight, bias, targets, highest, total, weighted / total)
        ctx.distribution = distribution
        ctx.set_materialize_grads(False)
        return chosen - total.log(), entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_log_prob: Tensor | None, by_entropy: Tensor | None) -> Any:
        # For a logit z with probability p, d log_prob / dz = 1[target] - p,
        # and d entropy / dz = p (E[z] - z).
        features, weight, bias, targets, highest, total, mean = ctx.saved_tensors
        distribution = ctx.distribution
        by_log_prob = torch.zeros_like(total) if by_log_prob is None else by_log_prob
        by_log_prob = by_log_prob[:, None] / distribution.temperature
        by_features = torch.empty_like(features)
        by_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows, logits in _chunks(features, weight, bias, distribution):
            logits -= highest[rows, None]
            factor = -by_log_prob[rows]
            if by_entropy is not None:
                scale = by_entropy[rows, None] / distribution.temperature
                factor = (mean[rows, None] - logits).mul_(scale).add_(factor)
            by_logits = logits.exp_().mul_(factor.div_(total[rows, None]))
            columns, own = own_columns(targets[rows], logits.shape[1], distribution.group)
            by_logits.scatter_add_(-1, columns, by_log_prob[rows] * own)
            by_logits.index_fill_(-1, distribution.banned.to(logits.device), 0)
            by_logits = by_logits.to(features.dtype)
            by_features[rows] = by_logits if weight is None else by_logits @ weight
            if by_weight is not None:
                by_weight.addmm_(by_logits.T, features[rows])
            if by_bias is not None:
                by_bias += by_logits.sum(0)
        return by_features, by_weight, by_bias, None, None


def _chunks(
    features: Tensor, weight: Tensor | None, bias: Tensor | None, distribution: Distribution
) -> Iterator[tuple[slice, Tensor]]:
    """Yields row slices and their adjusted logits. Each chunk overwrites the previous one."""
    width = features.shape[1] if weight is None else len(weight)
    size = min(max(1, CHUNK_LOGITS // width), len(features))
    buffer = features.new_empty(size, width)
    for start in range(0, len(features), size):
        chunk = features[start : start + size]
        logits = buffer[: len(chunk)]
        if weight is None:
            logits.copy_(chunk)
        elif bias is None:
            torch.mm(chunk, weight.T, out=logits)
        else:
            torch.addmm(bias, chunk, weight.T, out=logits)
        yield slice(start, start + size), distribution.adjust_(logits)


def own_columns(targets: Tensor, width: int, group: Any) -> tuple[Tensor, Tensor]:
    """Each target's column in this rank's logits, and whether this rank holds it: (tokens, 1)."""
    local = targets[:, None] - (0 if group is None else width * group.rank())
    return local.clamp(0, width - 1), (local >= 0) & (local < width)
