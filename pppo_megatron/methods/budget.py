"""Beyond the paper: a step's continuations go to the questions where a token should buy most learning signal."""

from collections.abc import Sequence

import numpy as np

from pppo_megatron.types import Output

# Fitted to Qwen3-1.7B's and 4B's accuracies and lengths.
NOISE = 5.0
"""The variance of one grade about its prefix's value, over the variance of those values."""
AGREED, ALL_CUT_OFF = 0.12, 0.05
"""What endless continuations would find in a group whose outputs agree, against 1 for an even split."""


def continuation_counts(groups: Sequence[Sequence[Output]], most: int, budget: float) -> list[int]:
    """For each question, how many continuations every one of its prefixes gets, from its outputs alone.

    Rounds of one continuation a prefix are bought in the order of their gain for each token, until outputs and
    rounds together would pass `budget` of the tokens that `most` rounds for every question would take.
    """
    prices = np.array([round_tokens(outputs) for outputs in groups])
    spent = sum(len(output.ids) for outputs in groups for output in outputs)
    room = budget * (spent + most * prices.sum()) - spent
    gains = np.diff([signal(outputs, most) for outputs in groups]) / prices[:, None]
    questions = np.argsort(-gains, axis=None, kind="stable") // most
    return np.bincount(questions[prices[questions].cumsum() <= room], minlength=len(groups)).tolist()


def round_tokens(outputs: Sequence[Output]) -> int:
    """An estimate: a continuation is taken to be as long as the rest of its own output."""
    return sum(len(output.ids) - output.prefix_length for output in outputs)


def signal(outputs: Sequence[Output], most: int) -> np.ndarray:
    """How well the advantages should follow the prefixes' true values, after 0 to `most` rounds."""
    rounds, right = np.arange(most + 1), sum(output.correct for output in outputs) / len(outputs)
    if 0 < right < 1:  # the values' spread, times their correlation with the rewards
        return 2 * np.sqrt(right * (1 - right) * (1 + rounds) / (1 + rounds + NOISE))
    return (ALL_CUT_OFF if all(output.truncated for output in outputs) else AGREED) * rounds / (rounds + 2)
