"""The tables and charts that compare training runs."""

from collections.abc import Callable, Iterator
from itertools import groupby
from statistics import fmean, variance

import numpy as np

from pppo_megatron.evaluation.benchmarks import benchmark_title
from pppo_megatron.evaluation.statistics import learning_effectiveness
from pppo_megatron.evaluation.tables import Table, percent
from pppo_megatron.report.charts import Chart, Points, bar_chart, line_chart
from pppo_megatron.report.runs import Arm, PastRun, mean_curve

ACCURACY = "validation_accuracy"


def accuracy_table(arms: list[Arm], benchmarks: list[str]) -> Table:
    def cells(scores: list[dict[str, float]]) -> dict[str, str]:
        columns = {benchmark_title(name): percent(fmean(run[name] for run in scores)) for name in benchmarks}
        return columns | ({"Average": percent(fmean(averages(scores)))} if len(benchmarks) > 1 else {})

    def averages(scores: list[dict[str, float]]) -> list[float]:
        return [fmean(run[name] for name in benchmarks) for run in scores]

    rows = []
    for model, members in groupby(arms, lambda arm: arm.model):
        mine = list(members)
        if before := [run.before for arm in mine for run in arm.runs if run.before.keys() >= set(benchmarks)]:
            rows.append({"Model": model, "Method": "untrained"} | cells(before))
        for arm in mine:
            after = [run.after for run in arm.runs]
            rows.append({"Model": model, "Method": arm.method} | cells(after))
            if len(after) > 1:
                rows[-1]["Variance"] = f"{1e4 * variance(averages(after)):.2f}"
                rows[-1]["Each seed"] = ", ".join(f"{100 * value:.1f}" for value in averages(after))
    note = "Per cent, after the last step; benchmarks at evaluation.short_cap. The mean and sample variance over seeds."
    return Table("Accuracy (Tables 1 and 3)", note, rows)


def effectiveness_table(arms: list[Arm], benchmarks: list[str]) -> Table:
    rows = []
    for arm in arms:
        rows.append({"Model": arm.model, "Method": arm.method})
        shares = [share for run in arm.runs if (share := run.optimized_share())]
        if shares and all(run.before.keys() >= set(benchmarks) for run in arm.runs):
            before = [run.before[name] for run in arm.runs for name in benchmarks]
            after = [run.after[name] for run in arm.runs for name in benchmarks]
            increase, effectiveness = learning_effectiveness(before, after, fmean(shares))
            rows[-1] |= {
                "AAI": percent(increase),
                "POT": percent(fmean(shares)),
                "LE": percent(effectiveness),
            }
    note = (
        "Average accuracy increase in points, proportion of optimized tokens in per cent, and 100 × AAI / POT. "
        "They need the untrained model's accuracy on the same benchmarks."
    )
    return Table("Training effectiveness (Table 2)", note, rows)


def cost_table(arms: list[Arm]) -> Table:
    budget = min(run.total("decoded_tokens") for arm in arms for run in arm.runs)
    rows = []
    for arm in arms:
        row = {"Model": arm.model, "Method": arm.method}
        for title, key in (("Decoded tokens", "decoded_tokens"), ("Trained tokens", "trained_tokens")):
            row[title] = f"{fmean(run.total(key) for run in arm.runs):,.0f}"
        if saved := fmean(run.total("saved_tokens") for run in arm.runs):
            row["Saved tokens, estimated"] = f"{saved:,.0f}"
        if all(curves := [run.curve(ACCURACY, "decoded_tokens") for run in arm.runs]):
            row["Validation at equal tokens"] = percent(
                fmean(np.interp(budget, *np.array(c).T) for c in curves)
            )
            row["Best validation"] = percent(fmean(max(y for _, y in curve) for curve in curves))
            row["Last validation"] = percent(fmean(curve[-1][1] for curve in curves))
        rows.append(row)
    note = (
        f"Means over seeds. Equal tokens: interpolated at {budget:,.0f} decoded, the least of any run. "
        "Where the last validation is below the best by more than the curve's noise, the untrained rest of the "
        "solution may be eroding; a prefix transfer from the trained model to the untrained one tells."
    )
    return Table("Cost and erosion", note, rows)


def run_charts(arms: list[Arm], benchmarks: list[str]) -> Iterator[Chart]:
    several = len({arm.model for arm in arms}) > 1
    labelled = {f"{arm.model}: " * several + arm.method: arm.runs for arm in arms}

    def lines(name: str, title: str, x_label: str, curve: Callable[[PastRun], Points]) -> Iterator[Chart]:
        means = {label: mean_curve(list(map(curve, runs))) for label, runs in labelled.items()}
        if any(means.values()):
            yield line_chart(
                name, title, x_label, {k: [(x, 100 * y) for x, y in v] for k, v in means.items()}
            )

    def by_tokens(run: PastRun) -> Points:
        return [(x / 1e6, y) for x, y in run.curve(ACCURACY, "decoded_tokens")]

    def eta(run: PastRun) -> Points:
        return run.curve("eta") if any(value < 1 for _, value in run.curve("eta")) else []

    yield from lines("by-step", "Validation accuracy, %", "step", lambda run: run.curve(ACCURACY))
    yield from lines("by-tokens", "Validation accuracy, %", "decoded tokens, millions", by_tokens)
    yield from lines("eta", "η, %", "step", eta)
    yield from lines("training", "Training accuracy, %", "step", lambda run: run.smoothed("accuracy"))
    title = "Accuracy from the prefixes of right outputs, %"
    yield from lines("finish", title, "step", lambda run: run.smoothed("finish_accuracy"))
    lengths = {
        label: fmean(run.output_length(benchmarks) for run in runs) for label, runs in labelled.items()
    }
    yield bar_chart("lengths", "Mean output length after training, tokens (Fig. 4)", lengths)
