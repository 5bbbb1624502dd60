"""The continuation budget's rule on real Qwen3 lengths and accuracies, for `budget.py --model`.

In the model, each prefix has a true value drawn about its question's accuracy, and the lock-in is the share of a
grade's variance that those values explain. A sample that is cut off is wrong. Signal is Σ advantage × (value −
accuracy), and noise is Σ advantage². Figures are relative to the paper's 8 × 8.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import measure
import numpy as np
from measure import CAP, G, N

from pppo_megatron.methods.budget import continuation_counts
from pppo_megatron.rewards.verdict import Verdict
from pppo_megatron.types import Output

QUESTIONS = 32
ETA = 0.15


class Draws(NamedTuple):
    """Each is [groups, N, 1 + G], but `excess`, which is [groups, N]: a prefix's value less the accuracy."""

    right: np.ndarray
    lengths: np.ndarray
    excess: np.ndarray


def draw(question: dict[str, Any], lock_in: float, count: int, rng: np.random.Generator) -> Draws:
    accuracy = np.clip(question["accuracy_within_10240"], 0.002, 0.998)
    quantiles = question["length_quantiles"]
    weight = 1 / lock_in - 1
    values = rng.beta(accuracy * weight, (1 - accuracy) * weight, (count, N))
    right = rng.random((count, N, 1 + G)) < values[..., None]
    ended = [length for length in quantiles if length < CAP]
    cut = ~right & (rng.random(right.shape) < (1 - len(ended) / len(quantiles)) / (1 - accuracy))
    return Draws(right, np.where(cut, CAP, rng.choice(ended or [CAP - 1], right.shape)), values - accuracy)


def our_counts(draws: Draws, budget: float) -> np.ndarray:
    def output(right: bool, length: int) -> Output:
        ids: Any = range(length)  # only their number matters
        return Output(ids, int(ETA * length), verdict=Verdict(float(right), right), truncated=length == CAP)

    firsts = zip(draws.right[..., 0].tolist(), draws.lengths[..., 0].tolist(), strict=True)
    groups = [list(map(output, *first)) for first in firsts]
    steps = (groups[start : start + QUESTIONS] for start in range(0, len(groups), QUESTIONS))
    return np.concatenate([continuation_counts(step, G, budget) for step in steps])


def outcome(draws: Draws) -> Callable[[Any], np.ndarray]:
    """From each group's number of continuations to the totals of tokens, signal and noise."""
    prefixes = np.zeros_like(draws.lengths)  # an output is decoded whole, and a continuation after its prefix
    prefixes[..., 1:] = (ETA * draws.lengths[..., :1]).astype(int)
    rewards = draws.right.cumsum(2)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    tokens = np.maximum(draws.lengths - prefixes, 1).cumsum(2)
    table = np.stack([tokens, advantages * draws.excess[..., None], advantages**2]).sum(2)
    return lambda counts: table[:, np.arange(len(rewards)), counts].sum(1)


def compare(draws: Draws, budget: float) -> dict[str, np.ndarray]:
    totals = outcome(draws)
    ours = totals(our_counts(draws, budget))
    fixed = np.array([totals(count) for count in range(1 + G)])
    split = [np.ptp(draws.right[..., : 1 + rounds].astype(int), axis=(1, 2)) for rounds in (0, 1)]
    rules = {
        "ours": ours,
        "lower G, same cost": np.array([np.interp(ours[0], fixed[:, 0], column) for column in fixed.T]),
        "stop if 8 agree": totals(np.where(split[0], G, 0)),
        "stop if 16 agree": totals(np.where(split[1], G, 1)),
    }
    return {name: figures / fixed[G] for name, figures in rules.items()}


def tabulate(arguments: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    signals = []
    measure.header("size", "lock-in", "rule", "tokens", "signal", "signal² / noise")
    for size in ("1.7B", "4B", "8B"):
        for lock_in in arguments.lock_in:
            each = [draw(q, lock_in, arguments.draws, rng) for q in measure.questions(arguments.model, size)]
            order = rng.permutation(len(each) * arguments.draws)
            draws = Draws(*(np.concatenate(parts)[order] for parts in zip(*each, strict=True)))
            for name, (tokens, signal, noise) in compare(draws, arguments.budgets[0]).items():
                measure.row(size, lock_in, name, f"{tokens:.1%}", f"{signal:.1%}", f"{signal**2 / noise:.0%}")
                if name == "ours":
                    signals.append(signal)
    # The share of the tokens is the budget's own setting, so it is no result and gives no ratio.
    measure.verdict(None, signal=min(signals))
