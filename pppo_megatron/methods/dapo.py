"""Decoupled Clip and Dynamic Sampling Policy Optimization."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pydantic import Field

from pppo_megatron.methods.base import Method
from pppo_megatron.methods.settings import AlgorithmSettings, OutputCount
from pppo_megatron.types import Group


class DAPO(Method):
    """Train whole outputs, only on questions whose outputs' scores differ, with a penalty for nearing the cap.

    Yu et al., arXiv 2503.14476. The objective is `Method`'s. R_i is 2 × score − 1, which is ±1 for a right or a wrong
    answer, less a penalty that grows from 0 to 1 over the last `overlong_share` of the cap.
    """

    class Settings(AlgorithmSettings):
        name: str = "dapo"
        outputs: OutputCount = 64
        sampling_rounds: int = Field(default=10, ge=1)
        """DAPO and DAPO-FT: the most rounds of questions in a step. After them it trains on what it has."""
        overlong_share: float = Field(default=0.2, ge=0, le=1)
        """DAPO and DAPO-FT: the length penalty grows from 0 to 1 over this last share of the response cap."""

    def collect(self, sample: Callable[[int], list[Group]], questions: int) -> list[Group]:
        """Dynamic sampling. At most `questions` groups are kept; fewer if the rounds run out."""
        groups: list[Group] = []
        kept = 0
        for _ in range(self.settings.sampling_rounds):
            count = questions
            if kept:  # as many as should fill the step at the yield so far, so that little is decoded in vain
                count = min(questions, math.ceil((questions - kept) * len(groups) / kept))
            for group in sample(count):
                scores_differ = len({output.score for output in group.outputs}) > 1
                if scores_differ and kept < questions:
                    groups.append(group)
                    kept += 1
                else:
                    groups.append(replace(group, kept=False))
            if kept == questions:
                break
        return groups

    def rewards(self, group: Group) -> np.ndarray:
        rewards = 2.0 * super().rewards(group) - 1
        if penalised_tokens := self.settings.overlong_share * group.cap:
            lengths = np.array([len(output.ids) for output in group.outputs])
            rewards -= np.maximum(0, lengths - (group.cap - penalised_tokens)) / penalised_tokens
        return rewards
