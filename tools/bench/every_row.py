"""Methods whose advantages are never 0. We leave out rows without one, which the peers of `step.py` do not."""

import numpy as np

from pppo_megatron.methods import GRPO, PPPO


class PPPOOnEveryRow(PPPO):
    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        return np.resize([1.0, -1.0], len(rewards))


class GRPOOnEveryRow(GRPO):
    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        return np.resize([1.0, -1.0], len(rewards))


def no_reward(question: str, response: str, gold: str) -> float:
    """For random weights, whose text is not worth a maths grader."""
    return 0.0
