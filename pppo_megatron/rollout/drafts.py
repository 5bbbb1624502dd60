"""Guessing a sample's next tokens from the n-grams of its question's samples. There is no draft model.

PPPO samples one question 72 times, and those samples repeat each other and themselves. For each context, which
is a run of n tokens in one question's samples, a hash table holds the token that usually came next. A position
has contexts of several lengths, and they vote. What a vote weighs is learned as the text arrives, by multinomial
logistic regression, so no weight is fitted to any data beforehand.

A draft is only a guess: an engine accepts it if the model draws the same token. So the table may be lossy, and
its size is fixed. A new context overwrites the one in its place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ORDERS = (1, 2, 3, 4, 6, 9, 16)
"""The lengths of the contexts that vote."""
LONGEST = max(ORDERS)
CONTEXTS = len(ORDERS)
MOST_COUNTED = 3
LEARNING_RATE = 0.05

_ENTRY = np.dtype([("token", np.int32), ("check", np.uint16), ("lead", np.uint8), ("misses", np.uint8)])
"""A context's majority vote (Boyer and Moore): its token, by how much that leads, and how often another came.
`check` holds more bits of the context's hash, to tell it from others that have the same place."""


@dataclass(eq=False, slots=True)
class Text:
    """One sample as the drafter sees it. The engine appends to `tokens` as it decodes."""

    question: int
    """Any number below 2**63 that the samples of one question share."""
    tokens: list[int]
    """The prompt, the prefix and the sampled tokens."""
    learned: int = 0
    """How many of `tokens` the drafter has seen. Start past those that it knows from another sample."""


class Drafts(NamedTuple):
    tokens: np.ndarray
    """[texts, count]. Each is a token that the drafter has seen, or 0."""
    chances: np.ndarray
    """[texts, count]: the estimated probability that a draft and all those before it are right."""


class _Votes(NamedTuple):
    """What each context of each position proposes. Every array is [positions, CONTEXTS]."""

    places: np.ndarray
    checks: np.ndarray
    entries: np.ndarray
    known: np.ndarray
    kinds: np.ndarray
    """Which weight the vote has: there is one for each context length, lead and number of misses."""
    chances: np.ndarray
    """The estimated probability of the proposed token, given all the position's votes."""


class Drafter:
    """Call `learn` with the texts that grew, then `draft`. The same calls always give the same drafts.

    Args:
        table_bits: the table has 2**table_bits entries of 8 bytes. A token fills about four.

    Example:
        >>> drafter = Drafter(table_bits=16)
        >>> drafter.learn([Text(question=1, tokens=[5, 6, 7, 8, 9])])
        >>> drafter.draft([Text(question=1, tokens=[5, 6])], count=3).tokens.tolist()
        [[7, 8, 9]]
    """

    def __init__(self, table_bits: int = 24) -> None:
        self._table_bits = table_bits
        self._table = np.zeros(2**table_bits, _ENTRY)
        self._multipliers = _hash_multipliers()
        kinds = CONTEXTS * (MOST_COUNTED + 1) ** 2
        self._weights = np.full(kinds, 0.2, np.float32)
        self._squared_gradients = np.ones(kinds, np.float32)

    def learn(self, texts: Sequence[Text]) -> None:
        """Take in the tokens that each text has gained since it was last here."""
        windows = []
        tokens = []
        for text in texts:
            windows += [_window(text, end) for end in range(text.learned, len(text.tokens))]
            tokens += text.tokens[text.learned :]
            text.learned = len(text.tokens)
        if not windows:
            return
        votes = self._vote(np.array(windows, np.uint64))
        following = np.array(tokens)[:, None]
        right = votes.known & (votes.entries["token"] == following)
        self._update_weights(votes, right)
        self._update_table(votes, right, following)

    def draft(self, texts: Sequence[Text], count: int) -> Drafts:
        """The `count` likeliest next tokens of each text, each following the one before."""
        windows = np.array([_window(text, len(text.tokens)) for text in texts], np.uint64)
        rows = np.arange(len(texts))
        tokens = np.zeros((len(texts), count), np.int64)
        chances = np.zeros((len(texts), count))
        for depth in range(count):
            votes = self._vote(windows)
            best = votes.chances.argmax(1)
            tokens[:, depth] = votes.entries["token"][rows, best]
            chances[:, depth] = votes.chances[rows, best]
            windows[:, 1:-1] = windows[:, 2:]
            windows[:, -1] = tokens[:, depth]
        return Drafts(tokens, chances.cumprod(1))

    def _vote(self, windows: np.ndarray) -> _Votes:
        """`windows` is [positions, 1 + LONGEST], as `_window` makes them."""
        hashes = windows @ self._multipliers
        places = (hashes >> (64 - self._table_bits)).astype(np.intp)
        checks = (hashes >> (48 - self._table_bits)).astype(np.uint16) | 1  # an empty entry has 0
        entries = self._table.take(places)
        known = entries["check"] == checks
        kinds = (np.arange(CONTEXTS) * (MOST_COUNTED + 1) + entries["lead"]) * (MOST_COUNTED + 1)
        kinds += entries["misses"]

        # A softmax over the distinct proposed tokens and "none of them", whose logit is 0.
        tokens = np.where(known, entries["token"], -1)
        agree = (tokens[:, :, None] == tokens[:, None, :]).astype(np.float32)
        sums = agree @ np.stack([self._weights[kinds], np.ones(kinds.shape, np.float32)], axis=2)
        odds = np.where(known, np.exp(sums[:, :, 0].clip(max=30)), 0)
        chances = odds / (1 + (odds / sums[:, :, 1]).sum(1, keepdims=True))
        return _Votes(places, checks, entries, known, kinds, chances)

    def _update_weights(self, votes: _Votes, right: np.ndarray) -> None:
        """One AdaGrad step on the log-likelihood of the tokens that came."""
        errors = right - votes.chances
        gradient = np.bincount(votes.kinds.ravel(), errors.ravel(), len(self._weights))
        self._squared_gradients += gradient**2
        self._weights += LEARNING_RATE * gradient / np.sqrt(self._squared_gradients)

    def _update_table(self, votes: _Votes, right: np.ndarray, following: np.ndarray) -> None:
        entries = votes.entries
        lead = np.where(votes.known, entries["lead"], 0) + np.where(right, 1, -1)
        misses = np.where(votes.known, entries["misses"] + ~right, 0)
        entries["token"] = np.where(lead < 0, following, entries["token"])
        entries["check"] = votes.checks
        entries["lead"] = lead.clip(0, MOST_COUNTED)
        entries["misses"] = misses.clip(0, MOST_COUNTED)
        self._table.put(votes.places, entries)


def _window(text: Text, end: int) -> list[int]:
    """The text's question, then the LONGEST tokens before `end`, with zeros before the text's start."""
    tokens = text.tokens[max(0, end - LONGEST) : end]
    padding = [0] * (LONGEST - len(tokens))
    return [text.question, *padding, *tokens]


def _hash_multipliers() -> np.ndarray:
    """A window times this matrix is the multiply-shift hash of each of its contexts."""
    multipliers = np.random.default_rng(0).integers(2**64, size=(1 + LONGEST, CONTEXTS), dtype=np.uint64) | 1
    for context, order in enumerate(ORDERS):
        multipliers[1 : 1 + LONGEST - order, context] = 0
    return multipliers
