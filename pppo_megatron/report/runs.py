"""Training runs as a report reads them. Runs that differ only in their seed form one arm."""

import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate, batched
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.results import OTHERS, Evaluation
from pppo_megatron.methods.loading import BUILT_IN
from pppo_megatron.parsing import flatten
from pppo_megatron.report.charts import Points
from pppo_megatron.training.changes import OPERATIONAL, is_in
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.provenance import Provenance

VALIDATION = "Validation"
SMOOTHED_POINTS = 50


class Column(NamedTuple):
    """Accuracies that may stand side by side: the same questions, asked, sampled and graded in the same way."""

    benchmark: str
    basis: Hashable
    samples: int
    """In all. Of two columns for one benchmark, the report shows the larger."""


class PastRun:
    def __init__(self, path: Path, name: str, elsewhere: list[Evaluation]) -> None:
        """`elsewhere` may hold evaluations of the model that the run began with."""
        self.name = name
        self.folder = RunFolder(path)
        self.config = self.folder.read_settings()
        self.metrics = self.folder.read_metrics()
        self.steps = [line for line in self.metrics if line["step"]]
        if not self.steps:
            raise InputError(f"the run in {path} has not finished a step yet")
        self.last_step = self.steps[-1]["step"]
        for line in self.steps:
            line["output_length"] = self._output_length(line)
        checkpoint = self.folder.latest_checkpoint()
        self.provenance = Provenance.read(checkpoint) if checkpoint else None

        self.evaluations = {_column(result): result for result in self._evaluations_of_the_last_step()}
        self.after = {column: result.short_accuracy.mean for column, result in self.evaluations.items()}
        """Accuracies after the last step."""
        self.before = {_column(result): result.short_accuracy.mean for result in self._untrained(elsewhere)}
        """Accuracies of the model that the run began with."""
        self._add_validation()

    @property
    def method(self) -> str:
        """Its title. A user's class is not imported to ask for it."""
        name = self.config.algorithm.name
        return BUILT_IN[name].title if name in BUILT_IN else name.rpartition(":")[2]

    def curve(self, key: str, by: str = "step") -> Points:
        """`by` is `step`, or a count, which is summed over the steps so far."""
        counts = [line.get(by, 0) for line in self.metrics]
        places = counts if by == "step" else accumulate(counts)
        return [
            (x, line[key]) for x, line in zip(places, self.metrics, strict=True) if line.get(key) is not None
        ]

    def smoothed(self, key: str) -> Points:
        points = self.curve(key)
        windows = batched(points, max(1, len(points) // SMOOTHED_POINTS))
        return [(fmean(x for x, _ in window), fmean(y for _, y in window)) for window in windows]

    def total(self, key: str) -> float:
        return sum(line.get(key, 0) for line in self.steps)

    def changes(self) -> list[tuple[int, str, Any]]:
        """Each setting that was changed at a resume: the first step with it, its key and its new value."""
        changes = []
        for line in self.steps:
            changes += [(line["step"], key, value) for key, value in line.get("changed_settings", {}).items()]
        return changes

    def optimized_share(self) -> float | None:
        """Table 2's POT, over the steps that made an update."""
        lines = [line for line in self.steps if "optimized_share" in line]
        tokens = [line["output_tokens"] * line["kept_questions"] / line["questions"] for line in lines]
        return fmean([line["optimized_share"] for line in lines], tokens) if lines else None

    def output_length(self, columns: list[Column]) -> float:
        """On the benchmarks, or else in the last tenth of training."""
        if lengths := [
            self.evaluations[column].mean_length for column in columns if column in self.evaluations
        ]:
            return fmean(lengths)
        late = self.steps[-max(1, len(self.steps) // 10) :]
        return fmean(line["output_length"] for line in late)

    def settings(self) -> dict[str, Any]:
        """Those that decide the result, less the seed and the method's own defaults."""
        values = dict(flatten(self.config.model_dump(mode="json")))
        name = self.config.algorithm.name
        defaults = {"algorithm.name": name}
        if name in BUILT_IN:
            defaults |= flatten(BUILT_IN[name].Settings().model_dump(mode="json"), "algorithm.")
        settings = {"steps": self.last_step}
        for key, value in values.items():
            is_default = key in defaults and defaults[key] == value
            if not is_default and not is_in(key, (*OPERATIONAL, "seed", "model.path", "evaluation.")):
                settings[key] = value
        if self.provenance and self.config.grading.user_verifier:  # its content, wherever the file lay
            settings["grading.verifier"] = self.provenance.sources.verifier
        if changes := self.changes():
            settings["changed at step"] = ",".join(sorted({str(step) for step, _, _ in changes}))
        return settings

    def _output_length(self, line: dict[str, Any]) -> float:
        """A line of format 1 has only the step's total."""
        return (
            line.get("output_length")
            or line["output_tokens"] / line["questions"] / self.config.algorithm.outputs
        )

    def _evaluations_of_the_last_step(self) -> list[Evaluation]:
        results = Evaluation.all_in(self.folder.evaluation(self.last_step))
        for result in evaluations_in(self.folder.path / "eval"):
            if result.step == self.last_step or (
                result.weights is None and self._is_newer_than_the_run(result)
            ):
                results.append(result)
        return results

    def _is_newer_than_the_run(self, result: Evaluation) -> bool:
        """An evaluation of format 1 names no step, so only the files' dates can show that no step followed it."""
        path = self.folder.path / "eval" / f"{result.benchmark}.eval.json"
        last_samples = self.folder.rollouts_of(self.last_step)
        if self.last_step != self.config.steps or not (path.exists() and last_samples.exists()):
            return False
        return path.stat().st_mtime > last_samples.stat().st_mtime + 0.2  # a copy's dates lie closer together

    def _untrained(self, elsewhere: list[Evaluation]) -> list[Evaluation]:
        results = Evaluation.all_in(self.folder.evaluation(0))
        for result in elsewhere:
            if self.provenance and result.weights:
                is_the_same_model = result.weights == self.provenance.sources.weights
            else:
                is_the_same_model = Path(result.model) == Path(self.config.model.path)
            if is_the_same_model:
                results.append(result)
        return results

    def _add_validation(self) -> None:
        config, accuracies = self.config, dict(self.curve("validation_accuracy"))
        how = config.validation.model_dump_json(exclude={"every"})
        verifier = self.settings()["grading.verifier"]
        basis = (config.data.model_dump_json(), how, verifier, config.rollout.max_response_tokens)
        column = Column(VALIDATION, basis, 0)
        if self.last_step in accuracies:
            self.after[column] = accuracies[self.last_step]
        measured_alike = not any(key.startswith(("grading.", "rollout.max_")) for _, key, _ in self.changes())
        if 0 in accuracies and measured_alike:
            self.before[column] = accuracies[0]


def evaluations_in(folder: Path) -> list[Evaluation]:
    """The quicker and the displaced ones too."""
    return Evaluation.all_in(folder / OTHERS) + Evaluation.all_in(folder)


def _column(result: Evaluation) -> Column:
    return Column(result.benchmark, result.basis, result.questions * result.samples)


def shared_columns(runs: list[PastRun]) -> list[Column]:
    """The benchmarks on which every run's last step was evaluated alike; failing that, validation, if alike."""
    shared = [column for column in runs[0].after if all(column in run.after for run in runs)]
    fullest = {column.benchmark: column for column in sorted(shared, key=lambda column: column.samples)}
    benchmarks = [column for name, column in fullest.items() if name != VALIDATION]
    return benchmarks or list(fullest.values())


def short_names(folders: list[Path]) -> list[str]:
    """Each folder's name, with as much of its path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


@dataclass(frozen=True)
class Arm:
    model: str
    method: str
    """Its title, with the settings that tell it from the other arms."""
    runs: list[PastRun]

    @property
    def names(self) -> str:
        """Such as `grpo/{seed-0, seed-1}`."""
        paths = [Path(run.name) for run in self.runs]
        parent = paths[0].parent
        if len(paths) > 1 and parent.name and all(path.parent == parent for path in paths):
            return f"{parent}/{{{', '.join(path.name for path in paths)}}}"
        return ", ".join(run.name for run in self.runs)

    @property
    def label(self) -> str:
        """For a chart."""
        return f"{self.names} ({self.runs[0].method})"


def arms(runs: list[PastRun]) -> list[Arm]:
    """In the order of the runs, with each model's arms together."""
    settings = [run.settings() for run in runs]
    grouped: dict[tuple[str, str], list[PastRun]] = defaultdict(list)
    for run, mine in zip(runs, settings, strict=True):
        words = [run.method]
        for key, value in mine.items():
            if any(other.get(key) != value for other in settings):
                words.append(f"{key.removeprefix('algorithm.')}={value}")
        grouped[run.config.model.path, " ".join(words)].append(run)
    models = [model for model, _ in grouped]
    found = [Arm(model, method, members) for (model, method), members in grouped.items()]
    return sorted(found, key=lambda arm: models.index(arm.model))
