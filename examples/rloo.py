"""PPPO with RLOO's advantage: each reward less the mean of its question's other rewards.

pppo train quickstart algorithm.name=rloo.py:RLOO output_dir=runs/rloo
"""

import numpy as np

from pppo_megatron.methods import PPPO


class RLOO(PPPO):
    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        mean_of_others = (rewards.sum() - rewards) / (len(rewards) - 1)
        return rewards - mean_of_others
