"""The clipped objective, as a function of per-token log-probs."""

from collections.abc import Callable

import torch
from torch import Tensor

from pppo_megatron.algorithm.settings import AlgorithmSettings

Objective = Callable[[Tensor, dict[str, Tensor]], dict[str, Tensor]]
"""From log-probs and the rows' terms to sums over those tokens. The sum named `loss` is minimised."""


def clipped_objective(
    settings: AlgorithmSettings, log_probs: Tensor, terms: dict[str, Tensor]
) -> dict[str, Tensor]:
    """These tokens' part of −J in Eq. 2. Without a term `old`, π_old is the current policy."""
    old, advantage, weight = terms.get("old", log_probs.detach()), terms["advantage"], terms["weight"]
    ratio = (log_probs - old).exp()  # Eq. 3
    plain = ratio * advantage
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantage
    mismatch = old - terms["sampled"]
    if settings.importance_cap is not None:
        weight = weight * mismatch.exp().clamp(max=settings.importance_cap)
    return {
        "loss": -(weight * torch.minimum(plain, clipped)).sum(),
        "clipped": (clipped < plain).sum(),
        "gap": mismatch.abs().sum(),
    }
