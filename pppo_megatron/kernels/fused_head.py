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
    """The row kernel in plain torch, for a CPU."""
    logits = _tempered(logits, temperature)
    columns, mine = _local_columns(logits, targets, group)
    picked = logits.gather(1, columns)[:, 0].where(mine, 0)
    peak = logits.amax(1)
    exponentials = logits.sub_(peak[:, None]).exp_()
    log_sums, picked = _from_all_ranks(group, peak + exponentials.sum(1).log(), picked)
    log_sum = log_sums.logsumexp(0)

    def backward(gradient: Tensor) -> Tensor:
        spread = exponentials.mul_((-gradient * (peak - log_sum).exp())[:, None])
        return spread.scatter_add_(1, columns, gradient.where(mine, 0)[:, None])

    return picked.sum(0) - log_sum, backward


def triton_rows(logits: Tensor, temperature: float, targets: Tensor, group: Any) -> Rows:
    """The row kernel in Triton, which makes no float32 copy of the logits."""
    columns, mine = _local_columns(logits, targets, group)
    picked = logits.gather(1, columns)[:, 0].float().where(mine, 0) / temperature
    log_sums, picked = _from_all_ranks(group, log_sum_exp(logits, 1 / temperature), picked)
    log_sum = log_sums.logsumexp(0)
    hits = columns[:, 0].where(mine, -1)
    return picked.sum(0) - log_sum, partial(into_gradient, logits, 1 / temperature, log_sum, hits)


def transformer_engine_rows(logits: Tensor, temperature: float, targets: Tensor, group: Any) -> Rows:
    """Transformer Engine's cross-entropy as a row kernel. The objective enters as each token's gradient."""
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    if temperature != 1:  # otherwise it reads bfloat16 as it is, and computes in float32
        logits = _tempered(logits, temperature)
    leaf = logits[None].detach().requires_grad_()
    with torch.enable_grad():
        losses = parallel_cross_entropy(leaf, targets[None], dist_process_group=group, overwrite_input=True)
    return -losses.detach()[0], lambda gradient: torch.autograd.grad(losses, leaf, -gradient[None])[0][0]


def entropy_rows(
    logits: Tensor, temperature: float, targets: Tensor, group: Any
) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """The targets' log-probs, each row's entropy, and a function from the gradients of both to the logits'.

    It takes any row kernel's place when the objective needs entropies, and holds two float32 copies of the logits.
    """
    logits = _tempered(logits, temperature)
    columns, mine = _local_columns(logits, targets, group)
    picked = logits.gather(1, columns)[:, 0].where(mine, 0)
    log_sums, picked = _from_all_ranks(group, logits.logsumexp(1), picked)
    log_sum = log_sums.logsumexp(0)
    log_policy = logits.sub_(log_sum[:, None])
    policy = log_policy.exp()
    weighted = log_policy.mul_(policy)
    (parts,) = _from_all_ranks(group, weighted.sum(1))
    entropy = -parts.sum(0)

    def backward(log_prob_gradient: Tensor, entropy_gradient: Tensor) -> Tensor:
        # For logit j, d log p(target) = [j is the target] − p_j, and dH = −p_j log p_j − p_j H.
        gradient = weighted.mul_(-entropy_gradient[:, None])
        gradient.addcmul_(policy, -(log_prob_gradient + entropy_gradient * entropy)[:, None])
        return gradient.scatter_add_(1, columns, log_prob_gradient.where(mine, 0)[:, None])

    return picked.sum(0) - log_sum, entropy, backward


@dataclass(frozen=True)
class FusedHead:
    """The output layer. `chunk` is the number of tokens whose logits exist at one time."""

    group: Any
    temperature: float
    chunk: int
    kernel: RowKernel = torch_rows

    def train(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss: Callable[..., Tensor],
        entropy: bool = False,
    ) -> Tensor:
        """Add the loss's gradient to `weight.main_grad`, and return this rank's part of that for `hidden`.

        The loss is the sum over chunks of `loss(log_probs, chunk)`, where `chunk` is a slice of the tokens. With
        `entropy`, each token's entropy is a third argument, and its gradient counts too.
        """
        hidden_gradient = torch.empty_like(hidden)
        kernel: Callable[..., tuple] = entropy_rows if entropy else self.kernel
        for chunk, logits in self._logits(hidden, weight):
            *values, backward = kernel(logits, self.temperature, targets[chunk], self.group)
            leaves = [value.detach().requires_grad_() for value in values]
            with torch.enable_grad():
                chunk_loss = loss(leaves[0], chunk, *leaves[1:])
                gradients = torch.autograd.grad(chunk_loss, leaves, materialize_grads=True)
            logits_gradient = backward(*(gradient / self.temperature for gradient in gradients))
            logits_gradient = logits_gradient.to(hidden.dtype)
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
            picked = logits.gather(1, columns)[:, 0].where(mine, 0)
            log_sums, picked, expected, totals = _from_all_ranks(
                self.group, logits.logsumexp(1), picked, expected, logits.sum(1)
            )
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
    return columns.where(mine, 0)[:, None], mine


def _from_all_ranks(group: Any, *values: Tensor) -> tuple[Tensor, ...]:
    """Each of `values` as [ranks, tokens], in one collective."""
    gathered = [torch.stack(values) for _ in range(group.size())]
    if group.size() > 1:
        dist.all_gather(gathered, torch.stack(values), group)
    return torch.stack(gathered).unbind(1)


def accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the float32 `total`, whatever the inputs' type."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        # A CPU has no product from bfloat16 to float32, and one in float32 is several times slower. This rounds
        # the product once, as Megatron does with every other layer's weight gradient.
        total.add_(left @ right)
