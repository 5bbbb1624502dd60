"""From graded samples to the figures that are reported. All are fractions, not per cent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A mean over questions, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


def accuracy(grades: Sequence[Sequence[bool]]) -> Estimate:
    """avg@k, with Wilson's interval.

    A question's samples are not independent, so they count as the number of independent ones that would leave
    the mean as uncertain as it is. Where the questions do not differ, each counts as one.
    """
    shares = [fmean(question) for question in grades]
    p, n = fmean(shares), float(len(shares))
    if len(shares) > 1 and (spread := variance(shares)):
        n = min(n * p * (1 - p) / spread, sum(map(len, grades)))
    centre, half = p + Z**2 / (2 * n), Z * math.sqrt(p * (1 - p) / n + Z**2 / (2 * n) ** 2)
    return Estimate(p, max(0, (centre - half) / (1 + Z**2 / n)), min(1, (centre + half) / (1 + Z**2 / n)))


def difference(first: Sequence[Sequence[bool]], second: Sequence[Sequence[bool]]) -> Estimate:
    """How much more accurate `first` is on the same questions. Student's interval, to first order in 1/n."""
    gaps = [fmean(a) - fmean(b) for a, b in zip(first, second, strict=True)]
    if (n := len(gaps)) < 3:
        return Estimate(fmean(gaps), -1, 1)
    half = (Z + (Z**3 + Z) / (4 * (n - 2))) * math.sqrt(variance(gaps) / n)
    return Estimate(fmean(gaps), max(-1, fmean(gaps) - half), min(1, fmean(gaps) + half))


def pass_at(k: int, grades: Sequence[Sequence[bool]]) -> float:
    """The chance that k of a question's samples, drawn without replacement, hold a right one."""
    return fmean(1 - math.comb(len(q) - sum(q), k) / math.comb(len(q), k) for q in grades)


def learning_effectiveness(
    before: Sequence[float], after: Sequence[float], pot: float
) -> tuple[float, float]:
    """Table 2's AAI, the average accuracy increase, and LE, which is AAI over the proportion of optimized tokens."""
    increase = fmean(after) - fmean(before)
    return increase, increase / pot


def suggested_range(gaps: dict[float, Estimate]) -> tuple[float, float] | None:
    """The first η at which right and wrong prefixes clearly differ by half their widest gap, and by 90% of it."""
    clear = {eta: gap.mean for eta, gap in sorted(gaps.items()) if gap.low > 0}
    if not clear:
        return None
    start, end = (min(e for e in clear if clear[e] >= share * max(clear.values())) for share in (0.5, 0.9))
    return start, end
