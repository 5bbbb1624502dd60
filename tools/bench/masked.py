"""PPPO's update as a GRPO stack would run it, on our own Megatron model, packing and optimizer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from torch import Tensor

from pppo_megatron.kernels.fused_head import FusedHead, accumulate
from pppo_megatron.methods import Method
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Group, Row


class FullLogits(FusedHead):
    """In the fused head's place: a micro-batch's logits at once, through Megatron's cross-entropy."""

    def train(
        self, hidden: Tensor, weight: Any, targets: Tensor, loss: Callable[..., Tensor], entropy: bool = False
    ) -> Tensor:
        logits = (hidden @ weight.T).requires_grad_()
        with torch.enable_grad():
            log_probs = -vocab_parallel_cross_entropy(logits[None], targets[None])[0]
            (gradient,) = torch.autograd.grad(loss(log_probs, slice(None)), logits)
        accumulate(weight.main_grad, gradient.T, hidden)
        return gradient @ weight


def masked_update(trainer: Trainer, groups: list[Group], method: Method) -> dict[str, float]:
    """Whole outputs go through one pass, in which the tokens after each prefix have an advantage of 0."""
    rows = []
    for group in groups:
        for output in group.outputs:
            in_prefix = np.arange(len(output.ids)) < output.prefix_length
            terms: dict[str, Any] = {
                "advantage": np.where(in_prefix, output.advantage, 0),
                "mask": in_prefix,
                "weight": 1 / (len(groups) * method.normaliser(group, output)),
                "sampled": np.array(output.log_probs),
            }
            rows.append(Row(group.prompt.ids, output.ids, terms))
    fused = trainer.passes.head
    trainer.passes.head = FullLogits(fused.group, fused.temperature, fused.chunk)
    try:
        return trainer.update(rows, method.loss)
    finally:
        trainer.passes.head = fused
