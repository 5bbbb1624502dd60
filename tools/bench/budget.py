"""The continuation budget: its rule on real Qwen3 lengths and accuracies, or with --runs, in real training.

In the model, each prefix has a true value drawn about its question's accuracy, and the lock-in is the share of a
grade's variance that those values explain. A sample that is cut off is wrong. Signal is Σ advantage × (value −
accuracy), and noise is Σ advantage². Figures are relative to the paper's 8 × 8.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import budget_runs
import measure
import numpy as np
from measure import CAP, G, N

from pppo_megatron.config import load_config
from pppo_megatron.methods.budget import continuation_counts
from pppo_megatron.types import Output

QUESTIONS, ETA = 32, 0.15


class Draws(NamedTuple):
    """Each is [groups, N, 1 + G], but `excess`, which is [groups, N]: a prefix's value less the accuracy."""

    right: np.ndarray
    lengths: np.ndarray
    excess: np.ndarray


def draw(question: dict[str, Any], lock_in: float, count: int, rng: np.random.Generator) -> Draws:
    accuracy, quantiles = (
        np.clip(question["accuracy_within_10240"], 0.002, 0.998),
        question["length_quantiles"],
    )
    weight = 1 / lock_in - 1
    values = rng.beta(accuracy * weight, (1 - accuracy) * weight, (count, N))
    right = rng.random((count, N, 1 + G)) < values[..., None]
    ended = [length for length in quantiles if length < CAP]
    cut = ~right & (rng.random(right.shape) < (1 - len(ended) / len(quantiles)) / (1 - accuracy))
    return Draws(right, np.where(cut, CAP, rng.choice(ended or [CAP - 1], right.shape)), values - accuracy)


def our_counts(draws: Draws, budget: float) -> np.ndarray:
    def output(right: bool, length: int) -> Output:
        ids: Any = range(length)  # only their number matters
        return Output(ids, int(ETA * length), right, length == CAP)

    firsts = zip(draws.right[..., 0].tolist(), draws.lengths[..., 0].tolist(), strict=True)
    groups = [list(map(output, *first)) for first in firsts]
    steps = (groups[start : start + QUESTIONS] for start in range(0, len(groups), QUESTIONS))
    return np.concatenate([continuation_counts(step, G, budget) for step in steps])


def outcome(draws: Draws) -> Callable[[Any], np.ndarray]:
    """From each group's number of continuations to the totals of tokens, signal and noise."""
    prefixes = (ETA * draws.lengths[..., :1]).astype(int) * (np.arange(1 + G) > 0)
    rewards = draws.right.cumsum(2)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    tokens = np.maximum(draws.lengths - prefixes, 1).cumsum(2)
    table = np.stack([tokens, advantages * draws.excess[..., None], advantages**2]).sum(2)
    return lambda counts: table[:, np.arange(len(rewards)), counts].sum(1)


def compare(draws: Draws, budget: float) -> dict[str, np.ndarray]:
    totals = outcome(draws)
    ours, fixed = totals(our_counts(draws, budget)), np.array([totals(count) for count in range(1 + G)])
    split = [np.ptp(draws.right[..., : 1 + rounds].astype(int), axis=(1, 2)) for rounds in (0, 1)]
    rules = {
        "ours": ours,
        "lower G, same cost": np.array([np.interp(ours[0], fixed[:, 0], column) for column in fixed.T]),
        "stop if 8 agree": totals(G * split[0]),
        "stop if 16 agree": totals(np.where(split[1], G, 1)),
    }
    return {name: figures / fixed[G] for name, figures in rules.items()}


def model(arguments: argparse.Namespace) -> None:
    rng, savings, signals = np.random.default_rng(0), [], []
    measure.header("size", "lock-in", "rule", "fewer tokens", "signal", "signal² / noise")
    for size in ("1.7B", "4B", "8B"):
        for lock_in in arguments.lock_in:
            each = [
                draw(q, lock_in, arguments.draws, rng) for q in measure.questions(arguments.workload, size)
            ]
            order = rng.permutation(len(each) * arguments.draws)
            draws = Draws(*(np.concatenate(parts)[order] for parts in zip(*each, strict=True)))
            for name, (tokens, signal, noise) in compare(draws, arguments.budget).items():
                measure.row(
                    size, lock_in, name, f"{1 / tokens:.2f}×", f"{signal:.1%}", f"{signal**2 / noise:.0%}"
                )
                if name == "ours":
                    savings.append(1 / tokens)
                    signals.append(signal)
    measure.verdict(min(savings), signal=min(signals))


def main() -> None:
    parser = measure.parser(__doc__)
    parser.set_defaults(workload="../shared/data/qwen3_workload.jsonl")  # the summary has no accuracies
    parser.add_argument("--budget", type=float, default=load_config("qwen3-4b-fast").algorithm.budget)
    parser.add_argument("--lock-in", type=float, nargs="+", default=[0.05, 0.1, 0.3, 0.5])
    parser.add_argument("--draws", type=int, default=1000, help="groups drawn for each question")
    budget_runs.add_arguments(parser)
    arguments = parser.parse_args()
    (budget_runs.compare if arguments.runs else model)(arguments)


if __name__ == "__main__":
    main()
