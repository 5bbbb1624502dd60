"""Beyond the paper: a step's continuations go to the questions where a token should buy most learning signal."""

from collections.abc import Sequence

import numpy as np

from pppo_megatron.types import Output

# These three were fitted to Qwen3-1.7B's and 4B's accuracies and lengths.
NOISE = 5.0
"""The variance of one grade about its prefix's value, over the variance of those values."""
AGREED = 0.12
"""The signal that endless continuations would find in a group whose outputs agree, against 1 for an even split."""
ALL_CUT_OFF = 0.05
"""The same for a group whose outputs all ran into the cap."""


def continuation_counts(groups: Sequence[Sequence[Output]], most: int, budget: float) -> list[int]:
    """For each question, how many continuations every one of its prefixes gets, from its outputs alone.

    A round is one continuation for each of a question's prefixes. Rounds are bought in the order of their gain for
    each token, until outputs and rounds together would pass `budget` of the tokens that `most` rounds for every
    question would take.
    """
    prices = np.array([round_tokens(outputs) for outputs in groups])
    spent = sum(len(output.ids) for outputs in groups for output in outputs)
    room = budget * (spent + most * prices.sum()) - spent
    gains = np.diff([signal(outputs, most) for outputs in groups]) / np.maximum(prices, 1)[:, None]
    buyers = np.argsort(-gains, axis=None, kind="stable") // most  # each round's question, best round first
    affordable = prices[buyers].cumsum() <= room
    return np.bincount(buyers[affordable], minlength=len(groups)).tolist()


def round_tokens(outputs: Sequence[Output]) -> int:
    """The estimated tokens of one round: a continuation is taken to be as long as the rest of its own output."""
    return sum(len(output.ids) - output.prefix_length for output in outputs)


def signal(outputs: Sequence[Output], most: int) -> np.ndarray:
    """How well the advantages should follow the prefixes' true values, after 0 to `most` rounds."""
    rounds = np.arange(most + 1)
    scores = np.array([output.score for output in outputs])
    if scores.min() < scores.max():
        # The values' spread, times their correlation with the rewards. Scores of 1 and 0 have variance p(1 − p).
        return 2 * np.sqrt(scores.var() * (1 + rounds) / (1 + rounds + NOISE))
    ceiling = ALL_CUT_OFF if all(output.truncated for output in outputs) else AGREED
    return ceiling * rounds / (rounds + 2)


def savings(groups: Sequence[Sequence[Output]], most: int) -> dict[str, float]:
    """The tokens that a step did not decode. An estimate, as what was not sampled has no length."""
    saved = sum((most - len(outputs[0].continuations)) * round_tokens(outputs) for outputs in groups)
    decoded = sum(output.decoded_tokens for outputs in groups for output in outputs)
    return {"saved_tokens": saved, "saved_share": saved / (saved + decoded)}
