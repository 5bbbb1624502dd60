"""The continuation budget in real training: decoded tokens to reach the final accuracy of the paper's recipe.

Each recipe trains the toy model on two tasks. `ratio` is the paper recipe's median tokens over the first budget's, on
the worse task. With --model, nothing trains: the rule's signal is modelled on real Qwen3 lengths and accuracies.
"""

import argparse
import math
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import budget_model
import measure
import spread_task

import pppo_megatron
from pppo_megatron.config import load_config
from pppo_megatron.toy import make, task

TASKS = {"quickstart": task, "spread": spread_task}
VALIDATE_EVERY = 5


@dataclass(frozen=True)
class Log:
    """A run's `metrics.jsonl`, with a line for each step from 0."""

    lines: list[dict[str, Any]]

    def accuracy(self, step: int = -1) -> float:
        return self.lines[step]["validation_accuracy"]

    def cost_to_reach(self, accuracy: float, key: str) -> float:
        """The sum of `key` up to the first validation that reaches `accuracy`."""
        costs = accumulate(line.get(key, 0) for line in self.lines)
        for line, cost in zip(self.lines, costs, strict=True):
            if line.get("validation_accuracy", -1) >= accuracy:
                return cost
        return math.inf


def train_task(name: str, arguments: argparse.Namespace) -> dict[str, list[Log]]:
    """Each recipe's runs, one for each seed."""
    folder = arguments.output / name
    make.make_toy_task(folder / "task", TASKS[name])
    common = {
        "toy_task": None,
        "model.path": str(folder / "task" / "model"),
        "data.train": str(folder / "task" / "problems.jsonl"),
        "steps": 2 * arguments.steps,
        "validation.size": 256,
        "validation.samples": 3,
        "validation.every": VALIDATE_EVERY,
        "checkpoint.every": 1000,
        "logging.tensorboard": False,
    }
    if name == "spread":
        common["rollout.max_response_tokens"] = spread_task.CAP
    recipes = {
        "paper": {"steps": arguments.steps},
        **{f"budget={budget}": {"algorithm.budget": budget} for budget in arguments.budgets},
        "G=4": {"algorithm.continuations": 4},
        "G=0": {"algorithm.continuations": 0},
    }
    logs: dict[str, list[Log]] = {recipe: [] for recipe in recipes}
    for seed in range(arguments.seeds):
        for recipe, own in recipes.items():
            settings = common | own | {"seed": seed, "output_dir": str(folder / recipe / str(seed))}
            logs[recipe].append(Log(pppo_megatron.train("quickstart", settings).metrics))
    return logs


def tabulate(name: str, logs: dict[str, list[Log]], steps: int) -> dict[str, float]:
    """Print a row for each recipe, and return the paper recipe's tokens over each one's."""
    marks = [log.accuracy() for log in logs["paper"]]
    medians = {}
    for recipe, runs in logs.items():
        pairs = list(zip(runs, marks, strict=True))
        tokens = [run.cost_to_reach(mark, "decoded_tokens") / 1000 for run, mark in pairs]
        seconds = [run.cost_to_reach(mark, "step_seconds") for run, mark in pairs]
        medians[recipe] = median(tokens)
        measure.row(
            name,
            recipe,
            median_and_range(tokens),
            f"{medians['paper'] / medians[recipe]:.2f}×",
            median_and_range(seconds),
            mean_and_deviation([100 * run.accuracy(steps) for run in runs]),
            mean_and_deviation([100 * run.accuracy() for run in runs]),
        )
    return {recipe: medians["paper"] / tokens for recipe, tokens in medians.items()}


def median_and_range(values: list[float]) -> str:
    """A seed that never got there counts as the costliest."""
    figures = min(values), median(values), max(values)
    low, middle, high = ("never" if math.isinf(value) else f"{value:,.0f}" for value in figures)
    return f"{middle} ({low} to {high})"


def mean_and_deviation(values: list[float]) -> str:
    deviation = f" ± {stdev(values):.1f}" if len(values) > 1 else ""
    return f"{fmean(values):.1f}{deviation}"


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    shipped = load_config("qwen3-4b-fast").algorithm.method.decoded_share
    parser.add_argument(
        "--budgets", type=float, nargs="+", default=[shipped, 0.3], help="--model takes only the first"
    )
    parser.add_argument("--runs", nargs="+", choices=TASKS, default=list(TASKS), help="the tasks to train on")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--steps", type=int, default=60, help="the paper recipe's; the others get twice as many"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/budget"), help="run it again to resume")
    parser.add_argument(
        "--model",
        type=Path,
        metavar="WORKLOAD",
        help="JSONL with a line a question: `model` (1.7B, 4B, 8B), `accuracy_within_10240` and `length_quantiles`",
    )
    parser.add_argument(
        "--lock-in", type=float, nargs="+", default=[0.05, 0.1, 0.3, 0.5], help="with --model"
    )
    parser.add_argument(
        "--draws", type=int, default=1000, help="with --model: groups drawn for each question"
    )
    arguments = parser.parse_args()
    if arguments.steps % VALIDATE_EVERY:
        parser.error(f"--steps must be a multiple of {VALIDATE_EVERY}, the steps between validations")
    if arguments.model:
        budget_model.tabulate(arguments)
        return
    logs = {name: train_task(name, arguments) for name in arguments.runs}
    costs = "thousand tokens to the mark", "fewer", "seconds to the mark"
    measure.header("task", "recipe", *costs, f"accuracy at step {arguments.steps}", "at the last step")
    first = f"budget={arguments.budgets[0]}"
    ratios = {name: tabulate(name, logs[name], arguments.steps)[first] for name in logs}
    measure.verdict(min(ratios.values()), by_task=ratios)


if __name__ == "__main__":
    main()
