"""The clipped objective, as a function of per-token values."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pppo_megatron.methods.settings import AlgorithmSettings

if TYPE_CHECKING:
    from torch import Tensor

Objective = Callable[["Tensor", dict[str, "Tensor"]], dict[str, "Tensor"]]
"""From log-probs and the rows' terms to sums over those tokens. The sum named `loss` is minimised."""


def clipped_objective(
    settings: AlgorithmSettings, log_probs: "Tensor", terms: dict[str, "Tensor"]
) -> dict[str, "Tensor"]:
    """These tokens' part of −J in Eq. 2, with the optional KL term, entropy bonus and importance weights."""
    old = old_log_probs(log_probs, terms)
    ratio = (log_probs - old).exp()  # Eq. 3
    plain = ratio * terms["advantage"]
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * terms["advantage"]
    gain = plain.minimum(clipped)
    sums = {"clipped": (clipped < plain).sum()}
    if settings.kl:
        kl = kl_estimate(log_probs, terms["reference"])
        gain = gain - settings.kl * kl
        sums["kl"] = kl.sum()
    if settings.entropy_bonus:
        gain = gain + settings.entropy_bonus * terms["mask"] * terms["entropy"]
    weight = terms["weight"]
    if settings.importance_cap is not None:
        weight = weight * (old - terms["sampled"]).exp().clamp(max=settings.importance_cap)
    sums["loss"] = -(weight * gain).sum()
    return sums


def old_log_probs(log_probs: "Tensor", terms: dict[str, "Tensor"]) -> "Tensor":
    """log π_old. In a step's first update that is the policy itself, and the rows carry no term `old`."""
    return terms.get("old", log_probs.detach())


def kl_estimate(log_probs: "Tensor", reference: "Tensor") -> "Tensor":
    """GRPO's estimate of KL(policy ‖ reference) from a sampled token: r − log r − 1, with r = π_ref / π_θ."""
    log_ratio = reference - log_probs
    return log_ratio.expm1() - log_ratio
