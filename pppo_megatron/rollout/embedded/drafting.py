"""The drafts of each pass: how many pay, and what they are."""

import math
from collections import Counter

import numpy as np

from pppo_megatron.kernels.reads import READERS
from pppo_megatron.rollout.costs import MOST_DRAFTS, Batch, PassCost
from pppo_megatron.rollout.drafts import Drafter
from pppo_megatron.rollout.embedded.scheduler import Generation

PROBE_EVERY = 16
"""Every so many passes the longest drafts are made, to estimate what each number of them would gain."""


class Drafting:
    """Drafts for the samples of one step.

    Args:
        count: drafts for each row, or None to choose the number for each pass by `cost`.
        shared_reads: whether a pass reads a prefix once for all its rows.
    """

    def __init__(self, count: int | None, cost: PassCost, shared_reads: bool) -> None:
        self._count = count
        self._cost = cost
        self._shared_reads = shared_reads
        self._drafter = Drafter()
        self._passes = 0
        self._gains: list[float] = []

    def learn(self, rows: list[Generation]) -> None:
        """Show the drafter these rows' newest tokens."""
        self._drafter.learn([row.text for row in rows])

    def propose(self, rows: list[Generation]) -> np.ndarray:
        """The next pass's drafts: [rows, drafts], which may be none."""
        probing = self._count is None and self._passes % PROBE_EVERY == 0
        self._passes += 1
        if probing:
            tokens, chances = self._draft(rows, MOST_DRAFTS)
            self._gains = np.cumsum([1, *chances.mean(0)]).tolist()
            return tokens[:, : self._best_count(rows)]
        count = self._best_count(rows) if self._count is None else self._count
        if not count:
            return np.zeros((len(rows), 0), np.int64)
        tokens, _ = self._draft(rows, count)
        return tokens

    def _draft(self, rows: list[Generation], count: int) -> tuple[np.ndarray, np.ndarray]:
        return self._drafter.draft([row.text for row in rows], count)

    def _best_count(self, rows: list[Generation]) -> int:
        own = sum(row.own.length for row in rows)
        shared = 0
        for prefix, readers in Counter(row.prefix for row in rows).items():
            if self._shared_reads and readers > 1:
                shared += prefix.length * math.ceil(readers / READERS)
            else:
                own += prefix.length * readers
        return self._cost.best_drafts(Batch(len(rows), own, shared), self._gains)
