"""Training runs as a report reads them. Runs that differ only in their seed form one arm."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.results import Evaluation
from pppo_megatron.parsing import flatten
from pppo_megatron.report.charts import Points
from pppo_megatron.training.changes import OPERATIONAL
from pppo_megatron.training.checkpoints import saved_steps
from pppo_megatron.training.folder import RunFolder

VALIDATION = "Validation"
WINDOWS = 10


class PastRun:
    def __init__(self, path: Path, others: list[Evaluation]) -> None:
        """`others` may hold evaluations of the model that the run began with."""
        self.folder = RunFolder(path)
        self.config = self.folder.read_settings()
        try:
            self.metrics = self.folder.read_metrics()
        except ValueError as error:
            raise InputError(f"{self.folder.metrics} is damaged: {error}") from error
        self.steps = [row for row in self.metrics if row["step"]]
        if not self.steps:
            raise InputError(f"the run in {path} has not finished a step yet")
        during = {step: Evaluation.all_in(f) for step, f in saved_steps(self.folder.evaluations).items()}
        self.evaluations = {
            e.benchmark: e for e in during.get(self.steps[-1]["step"], []) + Evaluation.all_in(path / "eval")
        }
        self.after = {name: evaluation.short_accuracy.mean for name, evaluation in self.evaluations.items()}
        self.before = {
            e.benchmark: e.short_accuracy.mean
            for e in during.get(0, []) + [e for e in others if Path(e.model) == Path(self.config.model.path)]
            if (later := self.evaluations.get(e.benchmark))
            and (later.short_cap, later.questions) == (e.short_cap, e.questions)
        }
        if curve := self.curve("validation_accuracy"):
            self.before[VALIDATION], self.after[VALIDATION] = curve[0][1], curve[-1][1]

    def curve(self, key: str, by: str = "step") -> Points:
        """`by` is `step`, or a count, which is summed over the steps so far."""
        counts = [row.get(by, 0) for row in self.metrics]
        places = counts if by == "step" else accumulate(counts)
        return [
            (x, row[key]) for x, row in zip(places, self.metrics, strict=True) if row.get(key) is not None
        ]

    def smoothed(self, key: str) -> Points:
        points = self.curve(key)
        size = max(1, len(points) // WINDOWS)
        windows = [points[max(0, end - size) : end] for end in range(len(points), size - 1, -size)]
        return [(fmean(x for x, _ in window), fmean(y for _, y in window)) for window in reversed(windows)]

    def total(self, key: str) -> float:
        return sum(row.get(key, 0) for row in self.steps)

    def optimized_share(self) -> float | None:
        """Table 2's POT, over the steps that made an update."""
        rows = [row for row in self.steps if "optimized_share" in row]
        tokens = [row["output_tokens"] * row["kept_questions"] / row["questions"] for row in rows]
        return fmean([row["optimized_share"] for row in rows], tokens) if rows else None

    def output_length(self, benchmarks: list[str]) -> float:
        """On the benchmarks, or else in the last tenth of training."""
        if benchmarks and benchmarks != [VALIDATION]:
            return fmean(self.evaluations[name].mean_length for name in benchmarks)
        late, usual = (
            self.steps[-max(1, len(self.steps) // WINDOWS) :],
            self.config.rollout.questions_per_step,
        )
        return (
            fmean(r["output_tokens"] / r.get("questions", usual) for r in late)
            / self.config.algorithm.outputs
        )

    def settings(self) -> dict[str, Any]:
        """Those that decide the result, less the seed and the method's own defaults."""
        algorithm = self.config.algorithm
        usual = dict(flatten(type(algorithm)(name=algorithm.name).model_dump(mode="json"), "algorithm."))
        values = {
            key: value
            for key, value in flatten(self.config.model_dump(mode="json"))
            if not key.startswith((*OPERATIONAL, "seed", "model.path", "evaluation."))
            and not (key in usual and usual[key] == value)
        }
        return values | {"steps": self.steps[-1]["step"]}


@dataclass(frozen=True)
class Arm:
    model: str
    method: str
    """Its title, with the settings that tell it from the other arms."""
    runs: list[PastRun]


def arms(runs: list[PastRun]) -> list[Arm]:
    settings = [run.settings() for run in runs]
    grouped: dict[tuple[str, str], list[PastRun]] = defaultdict(list)
    for run, mine in zip(runs, settings, strict=True):
        telling = [
            f"{k.removeprefix('algorithm.')}={v}"
            for k, v in mine.items()
            if any(s.get(k) != v for s in settings)
        ]
        grouped[run.config.model.path, " ".join([run.config.algorithm.method.title, *telling])].append(run)
    models = [model for model, _ in grouped]
    return sorted(
        (Arm(*key, members) for key, members in grouped.items()), key=lambda arm: models.index(arm.model)
    )


def shared_benchmarks(runs: list[PastRun]) -> list[str]:
    """Those that every run was evaluated on; failing that, validation, if every run had it."""
    shared = [name for name in runs[0].after if all(name in run.after for run in runs)]
    return [name for name in shared if name != VALIDATION] or shared


def mean_curve(curves: list[Points]) -> Points:
    return [
        (fmean(x for x, _ in points), fmean(y for _, y in points)) for points in zip(*curves, strict=False)
    ]
