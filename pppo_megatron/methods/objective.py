"""The clipped objective, as a function of per-token log-probs."""

from collections.abc import Callable

import torch
from torch import Tensor

from pppo_megatron.methods.settings import AlgorithmSettings

Objective = Callable[[Tensor, dict[str, Tensor]], dict[str, Tensor]]
"""From log-probs and the rows' terms to sums over those tokens. The sum named `loss` is minimised."""


def clipped_objective(
    settings: AlgorithmSettings, log_probs: Tensor, terms: dict[str, Tensor]
) -> dict[str, Tensor]:
    """These tokens' part of −J in Eq. 2 or a baseline. Without a term `old`, π_old is the current policy."""
    old, advantage, weight = terms.get("old", log_probs.detach()), terms["advantage"], terms["weight"]
    ratio = (log_probs - old).exp()  # Eq. 3
    plain = ratio * advantage
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantage
    mismatch = old - terms["sampled"]
    if settings.importance_cap is not None:
        weight = weight * mismatch.exp().clamp(max=settings.importance_cap)
    gain = torch.minimum(plain, clipped)
    sums = {"clipped": (clipped < plain).sum(), "gap": mismatch.abs().sum()}
    if settings.kl:
        kl = kl_estimate(log_probs, terms["reference"])
        gain, sums["kl"] = gain - settings.kl * kl, kl.sum()
    return sums | {"loss": -(weight * gain).sum()}


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """GRPO's estimate of KL(policy ‖ reference) from a sampled token: r − log r − 1, with r = π_ref / π_θ."""
    log_ratio = reference - log_probs
    return log_ratio.expm1() - log_ratio
