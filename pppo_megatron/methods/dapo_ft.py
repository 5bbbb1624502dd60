"""DAPO on forking tokens."""

import math

import numpy as np

from pppo_megatron.methods.dapo import DAPO
from pppo_megatron.methods.prefix import exact
from pppo_megatron.methods.settings import Share
from pppo_megatron.types import Group


class DAPOForkingTokens(DAPO):
    """DAPO's objective on the tokens of highest entropy alone.

    Wang et al., arXiv 2506.01939. A token is trained if its entropy under π_old is at least τ, the least entropy among
    the top `forking_share` of the update's tokens.
    """

    title = "DAPO-FT"
    needs_scores = True

    class Settings(DAPO.Settings):
        name: str = "dapo_ft"
        forking_share: Share = 0.2
        """DAPO-FT: the share of an update's tokens, those of highest entropy, that is trained."""

    def token_masks(self, groups: list[Group]) -> list[list[np.ndarray]]:
        entropies = [_entropies(group) for group in groups]
        ascending = np.sort(np.concatenate([np.concatenate(of_group) for of_group in entropies]))
        threshold = ascending[-math.ceil(exact(self.settings.forking_share) * len(ascending))]
        return [[of_output >= threshold for of_output in of_group] for of_group in entropies]


def _entropies(group: Group) -> list[np.ndarray]:
    return [output.scores.entropy for output in group.outputs if output.scores]
