"""The charts of training runs: what they learnt, whether they were healthy, and where their time went."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from pppo_megatron.report.charts import Chart, Points, bar_chart, line_chart
from pppo_megatron.report.runs import Arm, Column, PastRun


class Curve(NamedTuple):
    name: str
    title: str
    key: str
    """In `metrics.jsonl`."""
    scale: float = 1


TRAINING_CURVES = (
    Curve("reward", "Reward", "reward"),
    Curve("training", "Training accuracy, %", "accuracy", 100),
    Curve("finished", "Accuracy among finished outputs, %", "accuracy_when_finished", 100),
    Curve("finish", "Accuracy from the prefixes of right outputs, %", "finish_accuracy", 100),
    Curve("lock-in", "Lock-in ρ", "lock_in"),
    Curve("length", "Mean output length, tokens", "output_length"),
    Curve("truncation", "Outputs cut off, %", "truncation_rate", 100),
    Curve("failures", "Failures that are cut-offs, %", "cut_off_share_of_failures", 100),
    Curve("entropy", "Entropy, nats a token", "entropy"),
    Curve("gradient", "Gradient norm", "grad_norm"),
    Curve("kl", "KL to the starting model", "kl"),
    Curve("gap", "Log-prob gap between trainer and engine, nats", "log_prob_gap"),
)
PHASES = ("sample", "train", "sync", "validation", "evaluation", "save")


def run_charts(arms: list[Arm], columns: list[Column]) -> Iterator[Chart]:
    for name, title, x_label, series in _line_charts(arms):
        if any(curve for curves in series.values() for curve in curves):
            yield line_chart(name, title, x_label, series)
    labels = [arm.label for arm in arms]
    seconds = {}
    for phase in PHASES:
        by_arm = [fmean(run.total(f"{phase}_seconds") / len(run.steps) for run in arm.runs) for arm in arms]
        if any(by_arm):
            seconds[phase] = by_arm
    if seconds:
        yield bar_chart("time", "Seconds a step", labels, seconds)
    lengths = [fmean(run.output_length(columns) for run in arm.runs) for arm in arms]
    yield bar_chart(
        "lengths", "Mean output length after training, tokens (Fig. 4)", labels, {"length": lengths}
    )


def _line_charts(arms: list[Arm]) -> Iterator[tuple[str, str, str, dict[str, list[Points]]]]:
    """The arguments of `line_chart` for every chart that these runs might have."""

    def series(key: str, scale: float, by: str = "step", smooth: bool = False) -> dict[str, list[Points]]:
        def points(run: PastRun) -> Points:
            curve = run.smoothed(key) if smooth else run.curve(key, by)
            x_unit = 1 if by == "step" else 1e6
            return [(x / x_unit, y * scale) for x, y in curve]

        return {arm.label: [points(run) for run in arm.runs] for arm in arms}

    title = "Validation accuracy, %"
    yield "by-step", title, "step", series("validation_accuracy", 100)
    by_tokens = series("validation_accuracy", 100, by="decoded_tokens")
    yield "by-tokens", title, "decoded tokens, millions", by_tokens
    if any(run.config.grading.user_verifier for arm in arms for run in arm.runs):
        yield "score", "Validation score", "step", series("validation_score", 1)
    for curve in TRAINING_CURVES:
        yield curve.name, curve.title, "step", series(curve.key, curve.scale, smooth=True)
    etas = series("eta", 100)
    for label, curves in etas.items():  # a method that cuts nothing has an η of 100%
        etas[label] = [curve for curve in curves if any(eta < 100 for _, eta in curve)]
    yield "eta", "η, %", "step", etas
