"""Progressive Prefix-token Policy Optimization."""

import numpy as np
from pydantic import Field

from pppo_megatron.methods import budget
from pppo_megatron.methods.base import Method
from pppo_megatron.methods.lock_in import lock_in_metrics
from pppo_megatron.methods.prefix import PrefixSettings, Schedule, prefix_length
from pppo_megatron.methods.settings import AlgorithmSettings, NotNegative, Share
from pppo_megatron.types import Group


class PPPO(Method):
    """Train only the opening of each output, and score it by how often it leads to a right answer.

    Sun et al., arXiv 2512.15274. Output o_i's prefix is its first ⌊η·|o_i|⌋ tokens (Eq. 5 and 8), from which G
    continuations are sampled (Eq. 9). Its reward R_i is the sum of their scores and its own (Eq. 10), and A_i is R_i
    standardised within the question (Eq. 4). The objective (Eq. 2) is the mean over questions of

        Σ_i Σ_{t in the prefix} min(r_it A_i, clip(r_it, 1 − ε_low, 1 + ε_high) A_i) / Σ_i |o_i|

    η rises when validation stalls (Eq. 6).
    """

    class Settings(AlgorithmSettings):
        continuations: int = Field(default=8, ge=0)
        """PPPO: G, the continuations sampled from each prefix. With 0 a prefix is scored by its own output alone."""
        budget: Share = 1.0
        """PPPO: below 1, decode only this share of the paper's tokens, by giving some questions fewer continuations."""
        prefix: PrefixSettings = PrefixSettings()
        suffix_weight: NotNegative = 0
        """PPPO: train the rest of each output too, on its own score, with this weight. The paper's is 0."""

    def trained_share(self, eta: float) -> float:
        if self.needs_reference or self.settings.suffix_weight or self.trains_continuations:
            return 1.0
        return eta

    @property
    def reads_only_prefixes(self) -> bool:
        # A subclass with rows or masks of its own may train any token.
        usual_rows = type(self).rows is PPPO.rows and type(self).token_masks is PPPO.token_masks
        reads_more = self.needs_scores or self.needs_reference or self.trains_continuations
        return usual_rows and not reads_more and not self.settings.suffix_weight

    @property
    def decoded_share(self) -> float:
        return self.settings.budget

    @property
    def etas(self) -> tuple[float, float]:
        return self.settings.prefix.start, self.settings.prefix.end

    def next_schedule(self, schedule: Schedule, validation_score: float) -> Schedule:
        return schedule.after(validation_score, self.settings.prefix)

    def cut(self, ids: list[int], log_probs: list[float], eta: float) -> int:
        return prefix_length(eta, len(ids))

    @property
    def continuations(self) -> int:
        return self.settings.continuations

    @property
    def allots_continuations(self) -> bool:
        return self.settings.budget < 1 and self.continuations > 0

    def continuation_counts(self, groups: list[Group]) -> list[int]:
        outputs = [group.outputs for group in groups]
        return budget.continuation_counts(outputs, self.continuations, self.settings.budget)

    def rewards(self, group: Group) -> np.ndarray:
        """Eq. 10. With scores of 1 and 0 it counts the right answers."""
        return np.array(
            [output.score + sum(c.score for c in output.continuations) for output in group.outputs]
        )

    def token_masks(self, groups: list[Group]) -> list[list[np.ndarray]]:
        """Eq. 5."""
        if self.settings.suffix_weight:
            return super().token_masks(groups)
        return [[np.arange(len(o.ids)) < o.prefix_length for o in group.outputs] for group in groups]

    def token_advantages(self, group: Group) -> list[np.ndarray]:
        """The tokens after a prefix had no part in its continuations, so they answer for their own output alone."""
        by_token = super().token_advantages(group)
        if self.settings.suffix_weight:
            own_advantages = self.advantages(np.array([output.score for output in group.outputs], float))
            for values, output, own in zip(by_token, group.outputs, own_advantages, strict=True):
                values[output.prefix_length :] = self.settings.suffix_weight * own
        return by_token

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        figures = lock_in_metrics(groups)
        if self.allots_continuations:
            figures |= budget.savings([group.outputs for group in groups], self.continuations)
        return figures
