"""From grades to advantages."""

from collections.abc import Sequence

import numpy as np

from pppo_megatron.types import Group, Output


def accumulated_reward(output: Output) -> int:
    """Eq. 10: right answers among a prefix's continuations and its own output."""
    return output.correct + sum(continuation.correct for continuation in output.continuations)


def shaped_reward(output: Output, cap: int, overlong_share: float) -> float:
    """DAPO's ±1, with its soft overlong punishment, which grows from 0 to 1 over the last share of the cap."""
    zone = overlong_share * cap
    punishment = max(0, len(output.ids) - (cap - zone)) / zone if zone else 0
    return (1.0 if output.correct else -1.0) - punishment


def self_certainty_reward(per_token: np.ndarray) -> float:
    """INTUITOR's: the mean over an output's tokens of KL(uniform ‖ policy). No grade enters it."""
    return float(per_token.mean(dtype=np.float64))


def reward(output: Output) -> float:
    return accumulated_reward(output) if output.reward is None else output.reward


def group_advantages(group: Group) -> list[float]:
    return advantages([reward(output) if group.kept else 0 for output in group.outputs])


def advantages(rewards: Sequence[float]) -> list[float]:
    """Eq. 4, with the sample standard deviation."""
    values = np.asarray(rewards, dtype=np.float64)
    if values.min() == values.max():  # exactly 0, whatever the mean rounds to
        return [0.0] * len(values)
    return ((values - values.mean()) / (values.std(ddof=1) + 1e-6)).tolist()
