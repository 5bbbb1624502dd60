"""What it costs, in real training on a toy task, to reach the final accuracy of the paper's recipe."""

import argparse
import gc
import os
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, median, stdev

import measure
import spread_task

from pppo_megatron.cli import main
from pppo_megatron.report.runs import PastRun
from pppo_megatron.toy import make, task

ACCURACY = "validation_accuracy"
VALIDATION = ["validation.size=256", "validation.samples=3", "validation.every=5"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", nargs="+", choices=["quickstart", "spread"], help="train on these tasks")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--steps", type=int, default=60, help="the paper recipe's; the others get twice as many"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/budget"), help="run it again to resume")


def train(folder: Path, *settings: str) -> PastRun:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        status = main(["train", "quickstart", "logging.tensorboard=false", *settings, f"output_dir={folder}"])
    if status:
        raise SystemExit(status)
    gc.collect()
    return PastRun(folder, [])


def cost_to_reach(run: PastRun, accuracy: float, key: str) -> float:
    return next((cost for cost, reached in run.curve(ACCURACY, key) if reached >= accuracy), float("inf"))


def spread(values: list[float], form: str) -> str:
    """The median and the range. A seed that never got there counts as the costliest."""
    low, middle, high = (
        "never" if value == float("inf") else format(value, form)
        for value in (min(values), median(values), max(values))
    )
    return f"{middle} ({low} to {high})"


def compare(arguments: argparse.Namespace) -> None:
    longer = f"steps={2 * arguments.steps}"
    arms = {
        "paper": [f"steps={arguments.steps}"],
        "budget": [longer, f"algorithm.budget={arguments.budget}"],
        "G=4": [longer, "algorithm.continuations=4"],
        "G=0": [longer, "algorithm.continuations=0"],
    }
    ratios = []
    titles = "thousand tokens to reach it", "seconds to reach it", f"accuracy at step {arguments.steps}"
    measure.header("task", "recipe", *titles, "thousand tokens by then", "last accuracy")
    for name in arguments.runs:
        folder = arguments.output / name
        make.make_toy_task(folder / "task", spread_task if name == "spread" else task)
        common = [
            "toy_task=null",
            f"model.path={folder}/task/model",
            f"data.train={folder}/task/problems.jsonl",
        ]
        common += [*VALIDATION, "checkpoint.every=1000"]
        common += [f"rollout.max_response_tokens={spread_task.CAP}"] * (name == "spread")
        seeds = [
            {arm: train(folder / arm / str(seed), *common, *own, f"seed={seed}") for arm, own in arms.items()}
            for seed in range(arguments.seeds)
        ]
        marks, medians = [runs["paper"].curve(ACCURACY)[-1][1] for runs in seeds], {}
        for arm in arms:
            runs = [runs[arm] for runs in seeds]
            tokens, seconds = (
                [cost_to_reach(*pair, key) for pair in zip(runs, marks, strict=True)]
                for key in ("decoded_tokens", "step_seconds")
            )
            medians[arm] = median(tokens)
            then, last = (
                [100 * dict(r.curve(ACCURACY))[s or len(r.steps)] for r in runs] for s in (arguments.steps, 0)
            )
            spent = fmean(row["decoded_tokens"] for run in runs for row in run.steps[: arguments.steps])
            cells = [
                spread([count / 1000 for count in tokens], ".0f"),
                spread(seconds, ".1f"),
                mean_and_deviation(then),
            ]
            measure.row(name, arm, *cells, f"{spent * arguments.steps / 1000:.0f}", mean_and_deviation(last))
        ratios.append(medians["paper"] / medians["budget"])
    measure.verdict(min(ratios))


def mean_and_deviation(values: list[float]) -> str:
    return f"{fmean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")
