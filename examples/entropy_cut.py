"""PPPO that ends each prefix where the model was least sure, in place of a fixed share η.

pppo train quickstart algorithm.name=entropy_cut.py:EntropyCut algorithm.window=1 output_dir=runs/entropy-cut
"""

import numpy as np
from pydantic import Field

from pppo_megatron.methods import PPPO


class EntropyCut(PPPO):
    class Settings(PPPO.Settings):
        window: int = Field(default=16, ge=1)
        """The entropy is estimated as the mean of −log p over this many sampled tokens."""
        latest: float = Field(default=0.5, gt=0, le=1)
        """The peak is looked for in this first share of the output."""

    def cut(self, ids: list[int], log_probs: list[float], eta: float) -> int:
        """The prefix ends with the window of highest entropy, so that the uncertain choice is trained."""
        window = self.settings.window
        surprisal = -np.array(log_probs[: int(self.settings.latest * len(ids))])
        if len(surprisal) < window:
            return len(surprisal)
        entropy = np.convolve(surprisal, np.ones(window) / window, mode="valid")
        return int(entropy.argmax()) + window

    def trained_share(self, eta: float) -> float:
        """So that `pppo plan` allows for the longest prefix."""
        return max(self.settings.latest, super().trained_share(eta))
