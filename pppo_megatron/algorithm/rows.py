"""The sequences that reach the trainer, and how much each of their tokens counts."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from pppo_megatron.algorithm.groups import Group
from pppo_megatron.algorithm.rewards import accumulated_reward, advantages


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    tokens: list[int]
    """The tokens whose log-probs are wanted. Never empty."""
    terms: dict[str, ArrayLike] = field(default_factory=dict)
    """What the objective needs besides log-probs: for each name, one value, or one for each token."""


def prefix_rows(groups: list[Group]) -> list[Row]:
    """The terms of Eq. 2's sum that are not zero.

    Attention is causal, so leaving out all that Eq. 5 masks, and every output with no advantage, changes
    no gradient. Both still count in the normaliser: a question's full output lengths × the questions.
    """
    rows = []
    for group in groups:
        weight = 1 / (len(groups) * sum(len(output.ids) for output in group.outputs))
        scores = advantages([accumulated_reward(output) for output in group.outputs])
        for output, advantage in zip(group.outputs, scores, strict=True):
            if advantage and output.prefix_length:
                assert output.log_probs is not None
                sampled = np.array(output.log_probs[: output.prefix_length])
                terms: dict[str, ArrayLike] = {"advantage": advantage, "weight": weight, "sampled": sampled}
                rows.append(Row(group.prompt.ids, output.ids[: output.prefix_length], terms))
    return rows
