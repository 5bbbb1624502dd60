"""What SmolLM2-135M learns from word problems: its recipe, the paper's PPPO and GRPO, at equal decoded tokens.

The recipe runs first, and the other two get as many steps as should decode the same number of tokens. They share its
optimizer, temperature and validation questions. Run it again to resume: finished runs are only read.

`ratio` is GRPO's decoded tokens for a point of accuracy over the recipe's. It is null if either gained nothing.
"""

import argparse
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import measure
import numpy as np

import pppo_megatron
from pppo_megatron.config import load_config
from pppo_megatron.evaluation.statistics import Estimate, accuracy, difference
from pppo_megatron.training.folder import RunFolder

RECIPE = "smollm2-135m"
SETTINGS: dict[str, dict[str, Any]] = {
    "short": {},
    # Of the candidates in docs/learning.md, `pppo probe` found the most lock-in in this one.
    "long": {
        "data.instruction": "",
        "rollout.max_response_tokens": 80,
        "rollout.questions_per_step": 6,
        "steps": 8,
        "validation.every": 8,
        "validation.size": 64,
        "validation.samples": 2,
    },
}
PEERS: dict[str, dict[str, Any]] = {
    "paper": {
        "algorithm.outputs": 8,
        "algorithm.continuations": 8,
        "algorithm.budget": 1,
        "algorithm.suffix_weight": 0,
        "algorithm.prefix.start": 0.15,
    },
    "grpo": {"algorithm.name": "grpo", "algorithm.outputs": 16, "algorithm.kl": 0},
}
TITLES = {"recipe": "the recipe", "paper": "the paper's PPPO", "grpo": "GRPO"}


@dataclass(frozen=True)
class Curve:
    """A finished run's validations."""

    folder: RunFolder
    lines: list[dict[str, Any]]
    """Its `metrics.jsonl`."""
    tokens: list[int]
    """Decoded in training before each validation."""
    grades: list[list[list[bool]]]
    """[validation, question, sample]"""

    @classmethod
    def read(cls, path: Path) -> "Curve":
        folder = RunFolder(path)
        lines = folder.read_metrics()
        tokens = []
        grades = []
        totals = accumulate(line.get("decoded_tokens", 0) for line in lines)
        for line, total in zip(lines, totals, strict=True):
            if "validation_accuracy" in line:
                by_question = defaultdict(list)
                for sample in read_lines(folder.validation_of(line["step"])):
                    by_question[sample["question_id"]].append(sample["correct"])
                tokens.append(total)
                grades.append(list(by_question.values()))
        return cls(folder, lines, tokens, grades)

    def at(self, tokens: float) -> list[list[Any]]:
        """Each question's accuracy, on a straight line between the two nearest validations, as its one grade."""
        by_question = np.mean(self.grades, axis=2).T
        return [[float(np.interp(tokens, self.tokens, values))] for values in by_question]

    def training_accuracy(self) -> tuple[np.ndarray, np.ndarray]:
        """Decoded tokens, and the outputs' accuracy, each as a moving mean over steps."""
        steps = self.lines[1:]
        width = min(6, len(steps))
        window = np.full(width, 1 / width)
        tokens = np.cumsum([line["decoded_tokens"] for line in steps])
        right = [line["accuracy"] for line in steps]
        return np.convolve(tokens, window, "valid"), np.convolve(right, window, "valid")


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def train(folder: Path, settings: dict[str, Any]) -> Curve:
    if not RunFolder(folder).final.exists():
        pppo_megatron.train(RECIPE, settings | {"output_dir": str(folder)})
    return Curve.read(folder)


def sized_like(recipe: Curve, settings: dict[str, Any], validations: int) -> dict[str, Any]:
    """Settings with which a peer should decode as many tokens as `recipe` did before its `validations`-th."""
    config = recipe.folder.read_settings()
    steps = min(validations * config.validation.every, config.steps)
    lines = recipe.lines[1 : steps + 1]
    length = fmean(line["output_tokens"] / line["questions"] for line in lines) / config.algorithm.outputs
    method = load_config(RECIPE, settings).algorithm.method
    responses = method.settings.outputs * (1 + method.continuations * (1 - method.etas[0]))
    questions = recipe.tokens[validations] / (responses * length)
    a_step = max(1, round(questions / steps))
    own_steps = math.ceil(questions / a_step)
    return {
        "rollout.questions_per_step": a_step,
        "steps": own_steps,
        "optimizer.min_lr": config.optimizer.rate(steps + 1, config.steps),
        "validation.every": math.ceil(own_steps / validations),
        "checkpoint.every": own_steps,
    }


def train_setting(name: str, arguments: argparse.Namespace) -> dict[str, list[Curve]]:
    """Each method's runs, one for each seed."""
    curves = defaultdict(list)
    for seed in range(arguments.seeds):
        common = {"data.train": arguments.data, "seed": seed} | SETTINGS[name]
        recipe = train(arguments.output / name / "recipe" / f"seed-{seed}", common)
        curves["recipe"].append(recipe)
        validations = 1 if arguments.half else len(recipe.tokens) - 1
        for peer, own in PEERS.items():
            settings = common | own
            folder = arguments.output / name / peer / f"seed-{seed}"
            curves[peer].append(train(folder, settings | sized_like(recipe, settings, validations)))
    return curves


def points(estimate: Estimate, sign: str = "") -> str:
    return "{:{sign}.1f} ({:{sign}.1f} to {:{sign}.1f})".format(
        *(100 * value for value in estimate), sign=sign
    )


def tabulate(name: str, curves: dict[str, list[Curve]]) -> float | None:
    """Print a row for each method at the fewest tokens that any run decoded. Returns the setting's ratio."""
    tokens = min(curve.tokens[-1] for runs in curves.values() for curve in runs)

    def pooled(method: str, tokens: float) -> list[list[Any]]:
        return [question for curve in curves[method] for question in curve.at(tokens)]

    gains = {}
    for method, runs in curves.items():
        gains[method] = difference(pooled(method, tokens), pooled(method, 0))
        by_seed = [difference(curve.at(tokens), curve.at(0)).mean for curve in runs]
        lead = difference(pooled(method, tokens), pooled("grpo", tokens))
        measure.row(
            name,
            TITLES[method],
            f"{tokens:,}",
            f"{100 * np.mean(pooled(method, 0)):.1f}",
            points(gains[method], "+"),
            ", ".join(f"{100 * gain:+.1f}" for gain in by_seed),
            "" if method == "grpo" else points(lead, "+"),
        )
    if min(gains["recipe"].mean, gains["grpo"].mean) <= 0:
        return None
    return gains["recipe"].mean / gains["grpo"].mean


def plot(name: str, curves: dict[str, list[Curve]], path: Path) -> None:
    """Validations with their 95% intervals and, faintly, the accuracy of the training samples."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for colour, (method, runs) in enumerate(curves.items()):
        for seed, curve in enumerate(runs):
            tokens, right = curve.training_accuracy()
            axes.plot(tokens / 1000, 100 * right, color=f"C{colour}", linewidth=0.8, alpha=0.35)
            mean, low, high = 100 * np.array([accuracy(grades) for grades in curve.grades]).T
            axes.errorbar(
                np.array(curve.tokens) / 1000,
                mean,
                [mean - low, high - mean],
                color=f"C{colour}",
                linestyle=["-", "--", ":"][seed % 3],
                marker="o",
                elinewidth=0.6,
                capsize=2,
                label=f"{TITLES[method]}, seed {seed}",
            )
    axes.set(title=f"SmolLM2-135M, {name} answers", xlabel="thousand decoded tokens", ylabel="accuracy, %")
    axes.set_ylim(bottom=0)
    axes.legend(fontsize="small", loc="upper left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pppo"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def test(folders: list[Path], arguments: argparse.Namespace) -> None:
    """Score the untrained model and the recipe's final ones on another set, as the recipe words and caps it."""
    config = load_config(RECIPE)

    def grades(model: str | Path, label: str) -> list[list[bool]]:
        settings = {
            "evaluation.benchmarks": [arguments.test],
            "evaluation.samples": 2,
            "evaluation.questions": arguments.test_questions,
            "evaluation.max_response_tokens": config.rollout.max_response_tokens,
            "data.instruction": config.data.instruction,
            "rollout.embedded.kv_gib": config.rollout.embedded.kv_gib,
            "output_dir": str(arguments.output / "test" / label),
        }
        result = pppo_megatron.evaluate(model, settings)
        files = result.metrics[0]["sample_files"]
        return [line["correct"] for file in files for line in read_lines(result.output_dir / file)]

    before = grades(config.model.path, "untrained")
    rows = [("untrained", points(accuracy(before)), "")]
    for folder in folders:
        after = grades(folder, folder.name)
        rows.append((folder.name, points(accuracy(after)), points(difference(after, before), "+")))
    measure.header("model", "test accuracy", "gain")
    for row in rows:
        measure.row(*row)


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument("--data", required=True, help="word problems to train on, such as MAWPS")
    parser.add_argument(
        "--test", help="a second set, such as SVAMP, on which to score the recipe's final models"
    )
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--test-questions", type=int, help="use only its first so many questions")
    parser.add_argument(
        "--half", action="store_true", help="stop the peers at the recipe's first validation after step 0"
    )
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("runs/learning"), help="runs and plots go here")
    arguments = parser.parse_args()
    results = {name: train_setting(name, arguments) for name in arguments.settings}
    if arguments.test:
        finished = sorted(path.parent for path in arguments.output.glob("short/recipe/seed-*/hf"))
        test(finished, arguments)

    titles = "decoded tokens", "at the start", "gain", "gain by seed", "lead over GRPO"
    measure.header("answers", "method", *titles)
    ratios = {}
    for name, curves in results.items():
        ratios[name] = tabulate(name, curves)
        plot(name, curves, arguments.output / f"learning-{name}.svg")
    known = [ratio for ratio in ratios.values() if ratio is not None]
    measure.verdict(min(known) if known and len(known) == len(ratios) else None, by_setting=ratios)


if __name__ == "__main__":
    main()
