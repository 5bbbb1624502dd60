"""The vocabulary projection and the objective in one pass, a chunk of tokens at a time.

A token's gradient depends only on its own log-prob. So a chunk can go from logits to the objective and back to
both gradients at once: three matrix products, and never more than one chunk of logits in memory. `weight` is
this rank's slice of the vocabulary, and `group` holds the ranks with the other slices.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pppo_megatron.kernels.logit_rows import into_gradient, log_sum_exp

Rows = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The targets' log-probs, and a function from their gradient to that of the logits after the temperature."""
RowKernel = Callable[[Tensor, float, Tensor, Any], Rows]
"""Takes logits, which it may overwrite, the temperature, the targets and the group."""


def torch_rows(logits: Tensor, temperature: float, targets: Tensor, group: Any) -> Rows:
    logits = _tempered(logits, temperature)
    columns, mine = _local_columns(logits, targets, group)
    picked = logits.gather(1, columns)[:, 0] * mine
    peak = logits.amax(1)
    exponentials = logits.sub_(peak[:, None]).exp_()
    log_sums, picked = _from_all_ranks(group, peak + exponentials.sum(1).log(), picked)
    log_sum = log_sums.logsumexp(0)

    def backward(gradient: Tensor) -> Tensor:
        spread = exponentials.mul_((-gradient * (peak - log_sum).exp())[:, None])
        return spread.scatter_add_(1, columns, (gradient * mine)[:, None])

    return picked.sum(0) - log_sum, backward


def triton_rows(logits: Tensor, temperature: float, targets: Tensor, group: Any) -> Rows:
    columns, mine = _local_columns(logits, targets, group)
    picked = logits.gather(1, columns)[:, 0].float() * mine / temperature
    log_sums, picked = _from_all_ranks(group, log_sum_exp(logits, 1 / temperature), picked)
    log_sum, hits = log_sums.logsumexp(0), torch.where(mine, columns[:, 0], -1)
    return picked.sum(0) - log_sum, partial(into_gradient, logits, 1 / temperature, log_sum, hits)


def transformer_engine_rows(logits: Tensor, temperature: float, targets: Tensor, group: Any) -> Rows:
    """Its kernel knows only cross-entropy. The objective enters its backward pass as each token's gradient."""
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    if temperature != 1:  # otherwise it reads bfloat16 as it is, and computes in float32
        logits = _tempered(logits, temperature)
    leaf = logits[None].detach().requires_grad_()
    with torch.enable_grad():
        losses = parallel_cross_entropy(leaf, targets[None], dist_process_group=group, overwrite_input=True)
    return -losses.detach()[0], lambda gradient: torch.autograd.grad(losses, leaf, -gradient[None])[0][0]


@dataclass(frozen=True)
class FusedHead:
    group: Any
    temperature: float
    chunk: int
    kernel: RowKernel = torch_rows

    def train(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, loss: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        """Add the gradient of Σ loss(log-probs, chunk) to `weight.main_grad`; return this rank's for `hidden`."""
        hidden_gradient = torch.empty_like(hidden)
        for chunk, logits in self._logits(hidden, weight):
            log_probs, backward = self.kernel(logits, self.temperature, targets[chunk], self.group)
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(log_probs.requires_grad_(), chunk), log_probs)
            logits_gradient = backward(gradient / self.temperature).to(hidden.dtype)
            torch.mm(logits_gradient, weight, out=hidden_gradient[chunk])
            accumulate(weight.main_grad, logits_gradient.T, hidden[chunk])  # type: ignore[attr-defined]
            del logits, backward, logits_gradient  # before the next chunk's exist
        return hidden_gradient

    def score(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """[tokens, 3]: log-prob, entropy, and self-certainty, which is KL(uniform ‖ policy)."""
        scores = hidden.new_empty((len(hidden), 3), dtype=torch.float32)
        vocabulary = len(weight) * self.group.size()
        for chunk, logits in self._logits(hidden, weight):
            logits = _tempered(logits, self.temperature)
            columns, mine = _local_columns(logits, targets[chunk], self.group)
            expected = torch.linalg.vecdot(logits.softmax(1), logits)
            local = logits.logsumexp(1), logits.gather(1, columns)[:, 0] * mine, expected, logits.sum(1)
            log_sums, picked, expected, totals = _from_all_ranks(self.group, *local)
            log_sum = log_sums.logsumexp(0)
            scores[chunk, 0] = picked.sum(0) - log_sum
            scores[chunk, 1] = log_sum - (log_sums.softmax(0) * expected).sum(0)
            scores[chunk, 2] = log_sum - totals.sum(0) / vocabulary - math.log(vocabulary)
        return scores

    def _logits(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(hidden), self.chunk):
            chunk = slice(start, start + self.chunk)
            yield chunk, hidden[chunk] @ weight.T


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float().div_(temperature)


def _local_columns(logits: Tensor, targets: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """Each target's column in this rank's slice (0 if it lies in another's), and whether it is there."""
    columns = targets - group.rank() * logits.shape[1]
    mine = (columns >= 0) & (columns < logits.shape[1])
    return (columns * mine)[:, None], mine


def _from_all_ranks(group: Any, *values: Tensor) -> tuple[Tensor, ...]:
    """Each of `values` as [ranks, tokens], in one collective."""
    gathered = [torch.stack(values) for _ in range(group.size())]
    if group.size() > 1:
        dist.all_gather(gathered, torch.stack(values), group)
    return torch.stack(gathered).unbind(1)


def accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, in fp32 whatever the inputs' type."""
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.float(), right.float())
