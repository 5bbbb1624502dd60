"""The tables that compare training runs."""

from itertools import groupby
from statistics import fmean, variance

import numpy as np

from pppo_megatron.evaluation.benchmarks import benchmark_title
from pppo_megatron.evaluation.statistics import learning_effectiveness
from pppo_megatron.evaluation.tables import Table, percent
from pppo_megatron.report.runs import Arm, Column, PastRun

Accuracies = dict[Column, float]


def accuracy_table(arms: list[Arm], columns: list[Column]) -> Table:
    rows = []
    for model, members in groupby(arms, lambda arm: arm.model):
        of_model = list(members)
        untrained = [run.before for arm in of_model for run in arm.runs if run.before.keys() >= set(columns)]
        if untrained:
            rows.append(
                {"Runs": "–", "Model": model, "Method": "untrained"} | _mean_cells(untrained, columns)
            )
        for arm in of_model:
            row = _first_cells(arm) | _mean_cells([run.after for run in arm.runs], columns)
            if len(arm.runs) > 1:
                averages = [_average(run.after, columns) for run in arm.runs]
                row["Variance"] = f"{1e4 * variance(averages):.2f}"
                row["Each seed"] = ", ".join(f"{100 * average:.1f}" for average in averages)
            rows.append(row)
    note = (
        "Per cent, after the last step; benchmarks at evaluation.short_cap. The mean and sample variance over seeds. "
        "A column holds only evaluations with the same questions, prompts, sampling and grader."
    )
    if not any(row["Method"] == "untrained" for row in rows):
        note += " To see the gain, evaluate the untrained model in the same way, and give the report that folder too."
    return Table("Accuracy (the paper's Tables 1 and 3)", note, rows)


def effectiveness_table(arms: list[Arm], columns: list[Column]) -> Table | None:
    """None if no arm has these figures."""
    rows = []
    for arm in arms:
        row = _first_cells(arm)
        shares = [share for run in arm.runs if (share := run.optimized_share())]
        if shares and all(run.before.keys() >= set(columns) for run in arm.runs):
            before = [_average(run.before, columns) for run in arm.runs]
            after = [_average(run.after, columns) for run in arm.runs]
            increase, effectiveness = learning_effectiveness(before, after, fmean(shares))
            row |= {"AAI": percent(increase), "POT": percent(fmean(shares)), "LE": percent(effectiveness)}
        rows.append(row)
    if not any("AAI" in row for row in rows):
        return None
    note = (
        "Average accuracy increase in points, proportion of optimized tokens in per cent, and 100 × AAI / POT. "
        "They need the untrained model's accuracy on the same benchmarks, evaluated in the same way."
    )
    return Table("Training effectiveness (the paper's Table 2)", note, rows)


def cost_table(arms: list[Arm]) -> Table:
    curves = {run: run.curve("validation_accuracy", "decoded_tokens") for arm in arms for run in arm.runs}
    equal_tokens = min((curve[-1][0] for curve in curves.values() if curve), default=0)
    rows = []
    for arm in arms:
        row = _first_cells(arm)
        for title, key in (("Decoded tokens", "decoded_tokens"), ("Trained tokens", "trained_tokens")):
            row[title] = f"{fmean(run.total(key) for run in arm.runs):,.0f}"
        if saved := fmean(run.total("saved_tokens") for run in arm.runs):
            row["Saved tokens, estimated"] = f"{saved:,.0f}"
        if all(curves[run] for run in arm.runs):
            by_run = [np.array(curves[run]).T for run in arm.runs]
            row["Validation at equal tokens"] = percent(
                fmean(np.interp(equal_tokens, x, y) for x, y in by_run)
            )
            row["Best validation"] = percent(fmean(y.max() for _, y in by_run))
            row["Last validation"] = percent(fmean(y[-1] for _, y in by_run))
        rows.append(row)
    note = (
        f"Means over seeds. Equal tokens: interpolated at {equal_tokens:,.0f} decoded, the least of any run. "
        "Where the last validation is below the best by more than the curve's noise, the untrained rest of the "
        "solution may be eroding; a prefix transfer from the trained model to the untrained one tells."
    )
    return Table("Cost and erosion", note, rows)


def changes_table(runs: list[PastRun]) -> Table:
    rows = []
    for run in runs:
        for step, key, value in run.changes():
            rows.append({"Run": run.name, "From step": str(step), "Setting": key, "Value": str(value)})
    return Table("Changes at a resume", "", rows)


def _first_cells(arm: Arm) -> dict[str, str]:
    return {"Runs": arm.names, "Model": arm.model, "Method": arm.method}


def _mean_cells(runs: list[Accuracies], columns: list[Column]) -> dict[str, str]:
    cells = {
        benchmark_title(column.benchmark): percent(fmean(run[column] for run in runs)) for column in columns
    }
    if len(columns) > 1:
        cells["Average"] = percent(fmean(_average(run, columns) for run in runs))
    return cells


def _average(accuracies: Accuracies, columns: list[Column]) -> float:
    return fmean(accuracies[column] for column in columns)
