"""INTUITOR: learning from the model's own confidence."""

import numpy as np

from pppo_megatron.methods.grpo import GRPO
from pppo_megatron.methods.settings import NotNegative
from pppo_megatron.types import Group


class Intuitor(GRPO):
    """GRPO with self-certainty as the reward, so that no grade enters the training.

    Zhao et al., arXiv 2505.19590. R_i is the mean over o_i's tokens of KL(uniform ‖ π_θ).
    """

    title = "INTUITOR"
    needs_golds = False
    needs_scores = True

    class Settings(GRPO.Settings):
        name: str = "intuitor"
        kl: NotNegative = 0.005

    def rewards(self, group: Group) -> np.ndarray:
        certainties = [output.scores.self_certainty for output in group.outputs if output.scores]
        return np.array([by_token.mean(dtype=np.float64) for by_token in certainties])
