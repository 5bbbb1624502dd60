"""From grades to advantages."""

from collections.abc import Sequence

import numpy as np

from pppo_megatron.algorithm.groups import Output


def accumulated_reward(output: Output) -> int:
    """Eq. 10: right answers among a prefix's continuations and its own output."""
    return output.correct + sum(continuation.correct for continuation in output.continuations)


def advantages(rewards: Sequence[float]) -> list[float]:
    """Eq. 4, with the sample standard deviation."""
    values = np.asarray(rewards, dtype=np.float64)
    if values.min() == values.max():  # exactly 0, whatever the mean rounds to
        return [0.0] * len(values)
    return ((values - values.mean()) / (values.std(ddof=1) + 1e-6)).tolist()
