"""From hidden states to log-probs, holding only one chunk of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlvlm.models.forward.support import floors
from rlvlm.settings import NO_TRUNCATION, Truncation
from rlvlm.to_device import to_device

CHUNK_LOGITS = 2**26  # A chunk of this many logits takes 256 MiB in fp32.
CPU_CHUNK_LOGITS = 2**22  # These stay in a CPU's cache.
TILE = 128  # A GPU multiplies fastest when sizes are multiples of this.
BANNED_LOGIT = -1e9  # Not -inf, with which a banned token would add NaN to the entropy.


@dataclass
class Distribution:
    """How logits become the distribution that is both sampled and trained."""

    #: The banned tokens, as ascending columns of this rank's logits. On the host.
    banned: Tensor
    temperature: float
    #: The tensor-parallel group, whose ranks each hold an equal slice of the vocabulary, or None.
    group: Any = None
    truncation: Truncation = NO_TRUNCATION
    #: The head's logits become cap × tanh(logit / cap), before all else.
    cap: float | None = None
    _banned_on_device: Tensor | None = field(default=None, init=False)

    def adjust_(self, logits: Tensor, first: int = 0) -> Tensor:
        """Applies the temperature and the bans in fp32, in place if the logits are already fp32.

        The logits may be a slice of the columns, which starts at `first`.
        """
        logits = logits.float()
        if self.temperature != 1:
            logits /= self.temperature
        return self.fill_banned_(logits, first, BANNED_LOGIT)

    def fill_banned_(self, values: Tensor, first: int, value: float) -> Tensor:
        start, end = (int((self.banned < edge).sum()) for edge in (first, first + values.shape[-1]))
        if start == end:
            return values
        if self._banned_on_device is None or self._banned_on_device.device != values.device:
            self._banned_on_device = to_device(self.banned, values.device)
        return values.index_fill_(-1, self._banned_on_device[start:end] - first, value)

    def log_probs_and_entropy(
        self,
        hidden_states: Tensor,
        targets: Tensor,
        weight: Tensor | None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-prob, and the entropy. With no `weight`, `hidden_states` are logits."""
        return _LogProbs.apply(hidden_states, weight, bias, targets, self)


class _LogProbs(torch.autograd.Function):
    """Works in place and recomputes logits, where autograd would copy each chunk a dozen times."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        distribution: Distribution,
    ) -> tuple[Tensor, Tensor]:
        # For each token: the highest logit, the target's logit, and the sums of exp(z) and of
        # z exp(z), where z is a logit minus the highest.
        sums = hidden_states.new_zeros(4, len(hidden_states), dtype=torch.float32)
        sums[0] = BANNED_LOGIT
        width = hidden_states.shape[1] if weight is None else len(weight)
        columns, on_this_rank = local_columns(targets, width, distribution.group)
        floor = (
            None
            if distribution.truncation == NO_TRUNCATION
            else sums.new_empty(len(hidden_states), 1)
        )
        # Truncation needs whole rows. Otherwise a CPU is faster reading each weight only once.
        chunks = _chunks(
            hidden_states, width, chunk_vocabulary=hidden_states.is_cpu and floor is None
        )
        for rows, vocab, logits in _logits(hidden_states, weight, bias, distribution, chunks):
            if floor is not None:
                floor[rows] = floors(
                    logits, targets[rows], distribution.truncation, distribution.group
                )
                logits.masked_fill_(logits < floor[rows], BANNED_LOGIT)
            highest, chosen, total, weighted = sums[:, rows]
            in_chunk, is_in_chunk = local_columns(
                columns[rows, 0] - vocab.start, logits.shape[1], None
            )
            chosen += (logits.gather(-1, in_chunk) * (on_this_rank[rows] & is_in_chunk))[:, 0]
            _shift_(sums[:, rows], highest.maximum(logits.amax(-1)))
            logits -= highest[:, None]
            shares = logits.exp()
            total += shares.sum(-1)
            weighted += shares.mul_(logits).sum(-1)
            del shares
        highest, chosen, total, weighted = sums
        if distribution.group is not None:  # The ranks exchange only four numbers a token.
            dist.all_reduce(of_all := highest.clone(), dist.ReduceOp.MAX, distribution.group)
            _shift_(sums, of_all)
            dist.all_reduce(sums[1:], group=distribution.group)
        entropy = total.log() - weighted / total
        ctx.save_for_backward(
            hidden_states, weight, bias, targets, highest, total, weighted / total
        )
        ctx.distribution, ctx.floor = distribution, floor
        ctx.set_materialize_grads(False)
        return chosen - highest - total.log(), entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_prob: Tensor | None, grad_entropy: Tensor | None) -> Any:
        # For a logit z with probability p, d log_prob / dz = 1[target] - p,
        # and d entropy / dz = p (E[z] - z).
        hidden_states, weight, bias, targets, highest, total, mean = ctx.saved_tensors
        distribution = ctx.distribution
        grad_log_prob = torch.zeros_like(total) if grad_log_prob is None else grad_log_prob
        grad_log_prob = grad_log_prob[:, None] / distribution.temperature
        width = hidden_states.shape[1] if weight is None else len(weight)
        columns, on_this_rank = local_columns(targets, width, distribution.group)
        grad_hidden = torch.zeros_like(
            hidden_states, dtype=None if weight is None else torch.float32
        )
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        # Cut along the vocabulary, so that a weight's gradient is one product, which sums in fp32.
        chunks = _chunks(hidden_states, width, chunk_vocabulary=True)
        for _, vocab, logits in _logits(hidden_states, weight, bias, distribution, chunks):
            slope = None
            if distribution.cap and weight is not None:
                slope = 1 - (logits * (distribution.temperature / distribution.cap)).square_()
            if ctx.floor is not None:
                logits.masked_fill_(logits < ctx.floor, BANNED_LOGIT)
            logits -= highest[:, None]
            factor = -grad_log_prob
            if grad_entropy is not None:
                scale = grad_entropy[:, None] / distribution.temperature
                factor = (mean[:, None] - logits).mul_(scale).add_(factor)
            grad_logits = logits.exp_().mul_(factor.div_(total[:, None]))
            in_chunk, is_in_chunk = local_columns(
                columns[:, 0] - vocab.start, logits.shape[1], None
            )
            grad_logits.scatter_add_(-1, in_chunk, grad_log_prob * (on_this_rank & is_in_chunk))
            grad_logits = grad_logits if slope is None else grad_logits.mul_(slope)
            grad_logits = distribution.fill_banned_(grad_logits, vocab.start, 0).to(
                hidden_states.dtype
            )
            if weight is None:
                grad_hidden[:, vocab] = grad_logits
            else:
                grad_hidden += grad_logits @ weight[vocab]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden_states, out=grad_weight[vocab])
            if grad_bias is not None:
                grad_bias[vocab] = grad_logits.sum(0)
        return grad_hidden.to(hidden_states.dtype), grad_weight, grad_bias, None, None


def _shift_(sums: Tensor, higher: Tensor) -> None:
    """Rescales the running sums to a higher maximum, as in online softmax.

    With z = logit - highest, `total` sums exp(z) and `weighted` sums z exp(z).
    """
    highest, _, total, weighted = sums
    shift = highest - higher
    weighted.addcmul_(shift, total).mul_(shift.exp())
    total *= shift.exp()
    highest.copy_(higher)


def _chunks(hidden_states: Tensor, width: int, chunk_vocabulary: bool) -> list[tuple[slice, slice]]:
    """Each chunk's slices of the sequence and of the vocabulary. Only one of them is cut."""
    length, across = (
        (width, len(hidden_states)) if chunk_vocabulary else (len(hidden_states), width)
    )
    # A few whole rows at a time would leave a CPU waiting for the weights.
    most = (
        min(CHUNK_LOGITS, CPU_CHUNK_LOGITS)
        if hidden_states.is_cpu and chunk_vocabulary
        else CHUNK_LOGITS
    )
    size = max(1, most // across)
    size = size // TILE * TILE or size
    parts = (slice(start, min(start + size, length)) for start in range(0, length, size))
    return [
        (slice(0, across), part) if chunk_vocabulary else (part, slice(0, across)) for part in parts
    ]


def _logits(
    hidden_states: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    distribution: Distribution,
    chunks: list[tuple[slice, slice]],
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields each chunk's two slices and its adjusted logits, which overwrite the chunk before."""
    buffer = hidden_states.new_empty(chunks[0][0].stop * chunks[0][1].stop)
    for rows, vocab in chunks:
        chunk, width = hidden_states[rows], vocab.stop - vocab.start
        logits = buffer[: len(chunk) * width].view(-1, width)
        if weight is None:
            logits.copy_(chunk[:, vocab])
        elif bias is None:
            torch.mm(chunk, weight[vocab].T, out=logits)
        else:
            torch.addmm(bias[vocab], chunk, weight[vocab].T, out=logits)
        if distribution.cap and weight is not None:
            logits = logits.float().div_(distribution.cap).tanh_().mul_(distribution.cap)
        yield rows, vocab, distribution.adjust_(logits, vocab.start)


def local_columns(targets: Tensor, width: int, group: Any) -> tuple[Tensor, Tensor]:
    """Each target's column in a rank's or a chunk's logits, and whether it is among them."""
    local = targets[:, None] - (0 if group is None else width * group.rank())
    return local.clamp(0, width - 1), (local >= 0) & (local < width)
