"""Tables, as Markdown and as HTML, and those that show evaluations and probes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from pppo_megatron.evaluation.benchmarks import benchmark_title
from pppo_megatron.evaluation.results import Evaluation, LockIn, Result, Transfer
from pppo_megatron.evaluation.statistics import Estimate, suggested_range

INTERVALS = "Per cent, with 95% confidence intervals over questions."


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    rows: list[dict[str, str]]
    """Plain text by column. A row may lack some."""

    def cells(self) -> list[list[str]]:
        """The header, and then the rows."""
        header: list[str] = []
        for row in self.rows:
            header += [column for column in row if column not in header]
        lines = [header]
        for row in self.rows:
            lines.append([row.get(column, "–") for column in header])
        return lines

    def markdown(self) -> str:
        header, *rows = self.cells()
        lines = [f"## {_as_markdown(self.title)}", ""]
        for row in (header, ["---"] * len(header), *rows):
            lines.append(f"| {' | '.join(map(_as_markdown, row))} |")
        lines += ["", _as_markdown(self.note), ""]
        return "\n".join(lines)

    def html(self) -> str:
        header, *rows = self.cells()
        head = f"<tr><th>{'<th>'.join(map(escape, header))}"
        body = "".join(f"<tr><td>{'<td>'.join(map(escape, row))}" for row in rows)
        table = f"<div class=wide><table>{head}{body}</table></div>"
        return f"<h2>{escape(self.title)}</h2>{table}<p class=note>{escape(self.note)}</p>"


def _as_markdown(text: str) -> str:
    """On one line, with whatever Markdown would interpret escaped."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def percent(value: float | Estimate, sign: str = "") -> str:
    """A fraction in per cent, with its interval if it has one. With `sign="+"`, a gain shows its sign."""
    if isinstance(value, Estimate):
        return f"{100 * value.mean:{sign}.1f} ({100 * value.low:.1f} to {100 * value.high:.1f})"
    return f"{100 * value:{sign}.2f}"


def evaluation_table(results: list[Evaluation]) -> Table:
    """One row a result. A column that would say nothing of any result is left out."""
    rows = []
    for result in results:
        row = {"Model": result.model}
        if any(other.step is not None for other in results):
            row["Step"] = "–" if result.step is None else str(result.step)
        row["Benchmark"] = benchmark_title(result.benchmark)
        row["Questions × k"] = f"{result.questions} × {result.samples}"
        row["Cap"] = f"{result.cap:,}"
        row["avg@k"] = percent(result.accuracy)
        if result.short_cap < result.cap:
            row[f"avg@k at {result.short_cap:,}"] = percent(result.short_accuracy)
        if result.score is not None and not math.isclose(result.score, result.accuracy.mean):
            row["Mean score"] = f"{result.score:.4g}"
        row["pass@k"] = percent(result.pass_at[result.samples])
        row["Mean length"] = f"{result.mean_length:,.0f}"
        row["Cut off"] = percent(result.truncation_rate)
        if result.exhausted:
            row["Answers timed out"] = str(result.exhausted)
        if result.trained_questions is not None:
            row["Questions trained on"] = str(result.trained_questions)
        rows.append(row | _conditions(result))
    return Table("Evaluations", f"{INTERVALS} Lengths and caps are in tokens.", rows)


def _conditions(result: Result) -> dict[str, str]:
    conditions = result.conditions
    if conditions is None:
        return {}
    sampling = f"T {conditions.temperature:g}, top-p {conditions.top_p:g}"
    if conditions.top_k:
        sampling += f", top-k {conditions.top_k}"
    if conditions.kv_dtype == "fp8":
        sampling += ", FP8 KV"
    return {"Grader": conditions.grader, "Sampling": sampling, "Prompts": conditions.prompts[:6]}


def _with_step(model: str, step: int | None) -> str:
    return model if step is None else f"{model} at step {step}"


def lock_in_tables(results: Sequence[LockIn]) -> list[Table]:
    """One table for all results, and one for each sweep over η."""
    rows = []
    for result in results:
        cut = result.cuts[result.eta]
        row = {
            "Model": _with_step(result.model, result.step),
            "Benchmark": benchmark_title(result.benchmark),
            "Questions": str(result.questions),
            "η": f"{result.eta:g}",
            "No prefix": percent(result.unprompted),
            "Right prefix": percent(cut.right),
            "Wrong prefix": percent(cut.wrong),
        }
        for word, gain in result.recovery.items():
            row[f"Gain from “{word}”"] = percent(gain, "+")
        rows.append(row)
    note = f"Accuracy when continuing the prefixes of right and of wrong outputs. {INTERVALS}"
    sweeps = [_sweep_table(result) for result in results if len(result.cuts) > 1]
    return [Table("Lock-in (Fig. 1b and 2a)", note, rows), *sweeps]


def _sweep_table(result: LockIn) -> Table:
    rows = [
        {
            "η": f"{eta:g}",
            "Right prefix": percent(cut.right),
            "Wrong prefix": percent(cut.wrong),
            "Gap": percent(cut.gap, "+"),
        }
        for eta, cut in result.cuts.items()
    ]
    suggested = suggested_range({eta: cut.gap for eta, cut in result.cuts.items()})
    if suggested:
        start, end = suggested
        advice = f"Suggested: algorithm.prefix.start={start:g} algorithm.prefix.end={end:g}"
    else:
        advice = "At no η is the gap clearly above 0, so no range is suggested; more questions may show one."
    title = f"Sweep over η (Fig. 2b): {result.model} on {benchmark_title(result.benchmark)}"
    return Table(title, advice, rows)


def transfer_table(results: Sequence[Transfer]) -> Table:
    rows = [
        {
            "Opener": _with_step(result.model, result.step),
            "Finisher": _with_step(result.finisher, result.finisher_step),
            "Benchmark": benchmark_title(result.benchmark),
            "η": f"{result.eta:g}",
            "Opener alone": percent(result.opener_alone),
            "Finisher alone": percent(result.finisher_alone),
            "Together": percent(result.together),
            "Gain for the finisher": percent(result.gain, "+"),
        }
        for result in results
    ]
    note = f"The finisher continues the opener's prefixes. {INTERVALS}"
    return Table("Prefix transfer (Fig. 5)", note, rows)
