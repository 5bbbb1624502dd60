"""PPPO's update as a GRPO stack would run it, on our own Megatron model, packing and optimizer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from torch import Tensor

from pppo_megatron.kernels.fused_head import accumulate
from pppo_megatron.methods.objective import clipped_objective
from pppo_megatron.methods.rewards import group_advantages
from pppo_megatron.methods.rows import prefix_mask
from pppo_megatron.methods.settings import AlgorithmSettings
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Group, Row


class FullLogits:
    """In the fused head's place: a micro-batch's logits at once, through Megatron's cross-entropy."""

    def score(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return -vocab_parallel_cross_entropy((hidden @ weight.T)[None], targets[None]).T.expand(-1, 3)

    def train(
        self, hidden: Tensor, weight: Any, targets: Tensor, loss: Callable[..., Tensor], entropy: bool
    ) -> Tensor:
        logits = (hidden @ weight.T).requires_grad_()
        with torch.enable_grad():
            log_probs = -vocab_parallel_cross_entropy(logits[None], targets[None])[0]
            (gradient,) = torch.autograd.grad(loss(log_probs, slice(None)), logits)
        accumulate(weight.main_grad, gradient.T, hidden)
        return gradient @ weight


def masked_update(trainer: Trainer, groups: list[Group], settings: AlgorithmSettings) -> dict[str, float]:
    """Whole outputs go through a pass for the old log-probs, then through one with the suffixes masked."""
    rows = []
    for group in groups:
        weight = 1 / (len(groups) * sum(len(output.ids) for output in group.outputs))
        for output, advantage in zip(group.outputs, group_advantages(group), strict=True):
            terms = {"advantage": advantage * prefix_mask(output), "sampled": np.array(output.log_probs)}
            rows.append(Row(group.prompt.ids, output.ids, {"weight": weight, **terms}))
    with patch.object(trainer.passes, "head", FullLogits()):
        scored = zip(rows, trainer.passes.score(rows), strict=True)
        rows = [replace(row, terms=row.terms | {"old": scores.log_probs}) for row, scores in scored]
        return trainer.update(rows, partial(clipped_objective, settings))
