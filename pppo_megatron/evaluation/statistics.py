"""From graded samples to the figures that are reported. All are fractions, not per cent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

QUANTILE = 0.975
"""The upper end of a two-sided 95% interval."""
Z = NormalDist().inv_cdf(QUANTILE)

type Grades = Sequence[Sequence[bool]]
"""For each question, whether each of its samples is right."""


class Estimate(NamedTuple):
    """A mean over questions, with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    def as_metrics(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}


def accuracy(grades: Grades) -> Estimate:
    """avg@k, with Wilson's interval.

    A question's samples are not independent, so they count as the number of independent ones that would leave
    the mean as uncertain as it is. Where the questions do not differ, each counts as one.
    """
    shares = [fmean(question) for question in grades]
    p = fmean(shares)
    n = float(len(shares))
    spread = variance(shares) if len(shares) > 1 else 0
    if spread:
        n = min(n * p * (1 - p) / spread, sum(map(len, grades)))
    shrinkage = 1 + Z**2 / n
    centre = (p + Z**2 / (2 * n)) / shrinkage
    half_width = Z * math.sqrt(p * (1 - p) / n + Z**2 / (2 * n) ** 2) / shrinkage
    return Estimate(p, max(0, centre - half_width), min(1, centre + half_width))


def difference(first: Grades, second: Grades) -> Estimate:
    """How much more accurate `first` is on the same questions, with Student's paired interval."""
    from scipy.special import stdtrit  # which takes longer to import than a command's help may

    gaps = [fmean(a) - fmean(b) for a, b in zip(first, second, strict=True)]
    mean = fmean(gaps)
    if len(gaps) < 2:
        return Estimate(mean, -1, 1)
    standard_error = math.sqrt(variance(gaps) / len(gaps))
    half_width = float(stdtrit(len(gaps) - 1, QUANTILE)) * standard_error
    return Estimate(mean, max(-1, mean - half_width), min(1, mean + half_width))


def pass_at(k: int, grades: Grades) -> float:
    """The chance that k of a question's samples, drawn without replacement, hold a right one."""
    chances = []
    for question in grades:
        wrong = len(question) - sum(question)
        chances.append(1 - math.comb(wrong, k) / math.comb(len(question), k))
    return fmean(chances)


def learning_effectiveness(
    before: Sequence[float], after: Sequence[float], pot: float
) -> tuple[float, float]:
    """Table 2's AAI, the average accuracy increase, and LE, which is AAI over the proportion of optimized tokens."""
    increase = fmean(after) - fmean(before)
    return increase, increase / pot


def suggested_range(gaps: dict[float, Estimate]) -> tuple[float, float] | None:
    """The first η at which right and wrong prefixes clearly differ by half their widest gap, and by 90% of it."""
    clear = {eta: gap.mean for eta, gap in gaps.items() if gap.low > 0}
    if not clear:
        return None
    widest = max(clear.values())
    start = min(eta for eta, gap in clear.items() if gap >= 0.5 * widest)
    end = min(eta for eta, gap in clear.items() if gap >= 0.9 * widest)
    return start, end
