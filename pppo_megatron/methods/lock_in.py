"""Lock-in: how much of a response's score its prefix decides, and what that implies for N and G."""

from statistics import fmean

import numpy as np

from pppo_megatron.types import Group

MOST_CONTINUATIONS = 16
"""The largest G that is ever suggested."""


def lock_in(scores: list[np.ndarray]) -> float | None:
    """ρ, the share of a score's variance within a question that the prefix explains.

    It is the intraclass correlation of a one-way analysis of variance, whose sums of squares are pooled over the
    questions. It is not clipped, so noise can make it negative. None if the scores cannot tell.

    Args:
        scores: For each question, its continuations' scores as [prefixes, continuations of each].
    """
    between = within = 0.0
    between_freedom = within_freedom = weighted_count = 0
    for table in scores:
        prefixes, count = table.shape
        if prefixes < 2 or count < 2:
            continue
        means = table.mean(axis=1)
        between += count * ((means - means.mean()) ** 2).sum()
        within += ((table - means[:, None]) ** 2).sum()
        between_freedom += prefixes - 1
        within_freedom += prefixes * (count - 1)
        weighted_count += (prefixes - 1) * count
    if between + within < 1e-18:
        return None
    noise = within / within_freedom
    of_prefix = (between / between_freedom - noise) * between_freedom / weighted_count
    return float(of_prefix / (of_prefix + noise))


def best_split(
    rho: float, output_tokens: float, continuation_tokens: float, budget: float
) -> tuple[int, int]:
    """The N and G that estimate a question's rewards with least noise from `budget` decoded tokens.

    A prefix's mean score has variance ρ + (1 − ρ) / (G + 1), and N prefixes divide that by N. G is at least 1, as
    with none a prefix's length gives away its output's, which changes the expected gradient.
    """

    def outputs(continuations: int) -> float:
        return budget / (output_tokens + continuations * continuation_tokens)

    affordable = [count for count in range(1, MOST_CONTINUATIONS + 1) if outputs(count) >= 2] or [1]
    best = min(affordable, key=lambda count: (rho + (1 - rho) / (count + 1)) / outputs(count))
    return max(2, round(outputs(best))), best


def lock_in_metrics(groups: list[Group]) -> dict[str, float]:
    """`lock_in` and, if it is above 0, the split that it implies for the tokens that this step decoded."""
    scores = []
    for group in groups:
        # An output that is all prefix has only copies of itself for continuations.
        continued = [o for o in group.outputs if o.continuations and o.prefix_length < len(o.ids)]
        if continued:
            scores.append(np.array([[c.score for c in output.continuations] for output in continued]))
    rho = lock_in(scores)
    if rho is None:
        return {}
    if rho <= 0:
        return {"lock_in": rho}
    outputs = [output for group in groups for output in group.outputs]
    suggested = best_split(
        rho,
        output_tokens=fmean(len(output.ids) for output in outputs),
        continuation_tokens=fmean(c.length for output in outputs for c in output.continuations),
        budget=sum(output.decoded_tokens for output in outputs) / len(groups),
    )
    return {"lock_in": rho, "suggested_outputs": suggested[0], "suggested_continuations": suggested[1]}
