"""Tables, as Markdown and as HTML, and those that show evaluations and probes."""

import re
from dataclasses import dataclass
from html import escape

from pppo_megatron.evaluation.benchmarks import benchmark_title
from pppo_megatron.evaluation.results import Evaluation, LockIn, Transfer
from pppo_megatron.evaluation.statistics import Estimate, suggested_range

INTERVALS = "Per cent, with 95% confidence intervals over questions."


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    rows: list[dict[str, str]]
    """Plain text by column. A row may lack some."""

    def cells(self) -> list[list[str]]:
        header = list(dict.fromkeys(column for row in self.rows for column in row))
        return [header, *([row.get(column, "–") for column in header] for row in self.rows)]

    def markdown(self) -> str:
        header, *rows = ([_as_markdown(cell) for cell in row] for row in self.cells())
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"## {_as_markdown(self.title)}", "", *lines, "", _as_markdown(self.note), ""])

    def html(self) -> str:
        header, *rows = ([escape(cell) for cell in row] for row in self.cells())
        body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
        table = f"<table><tr><th>{'<th>'.join(header)}{body}</table>"
        return (
            f"<h2>{escape(self.title)}</h2><div class=wide>{table}</div><p class=note>{escape(self.note)}</p>"
        )


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def percent(value: float | Estimate, sign: str = "") -> str:
    if isinstance(value, Estimate):
        return f"{100 * value.mean:{sign}.1f} ({100 * value.low:.1f} to {100 * value.high:.1f})"
    return f"{100 * value:{sign}.2f}"


def evaluation_table(results: list[Evaluation]) -> Table:
    rows = [
        {
            "Model": result.model,
            "Benchmark": benchmark_title(result.benchmark),
            "Questions × k": f"{result.questions} × {result.samples}",
            "Cap": f"{result.cap:,}",
            "avg@k": percent(result.accuracy),
            **(
                {f"avg@k at {result.short_cap:,}": percent(result.short_accuracy)}
                if result.short_cap < result.cap
                else {}
            ),
            "pass@k": percent(result.pass_at[result.samples]),
            "Mean length": f"{result.mean_length:,.0f}",
            "Cut off": percent(result.truncation_rate),
        }
        for result in results
    ]
    return Table("Evaluations", f"{INTERVALS} Lengths and caps are in tokens.", rows)


def lock_in_tables(results: list[LockIn]) -> list[Table]:
    rows = [
        {
            "Model": result.model,
            "Benchmark": benchmark_title(result.benchmark),
            "Questions": str(result.questions),
            "η": f"{result.eta:g}",
            "No prefix": percent(result.unprompted),
            "Right prefix": percent(result.cuts[result.eta].right),
            "Wrong prefix": percent(result.cuts[result.eta].wrong),
        }
        | {f"Gain from “{word}”": percent(gain, "+") for word, gain in result.recovery.items()}
        for result in results
    ]
    note = f"Accuracy when continuing the prefixes of right and of wrong outputs. {INTERVALS}"
    return [
        Table("Lock-in (Fig. 1b and 2a)", note, rows),
        *(_sweep_table(r) for r in results if len(r.cuts) > 1),
    ]


def _sweep_table(result: LockIn) -> Table:
    rows = [
        {
            "η": f"{eta:g}",
            "Right prefix": percent(c.right),
            "Wrong prefix": percent(c.wrong),
            "Gap": percent(c.gap, "+"),
        }
        for eta, c in result.cuts.items()
    ]
    advice = "At no η is the gap clearly above 0, so no range is suggested; more questions may show one."
    if found := suggested_range({eta: cut.gap for eta, cut in result.cuts.items()}):
        advice = "Suggested: algorithm.prefix.start={:g} algorithm.prefix.end={:g}".format(*found)
    return Table(
        f"Sweep over η (Fig. 2b): {result.model} on {benchmark_title(result.benchmark)}", advice, rows
    )


def transfer_table(results: list[Transfer]) -> Table:
    rows = [
        {
            "Opener": result.model,
            "Finisher": result.finisher,
            "Benchmark": benchmark_title(result.benchmark),
            "η": f"{result.eta:g}",
            "Opener alone": percent(result.opener_alone),
            "Finisher alone": percent(result.finisher_alone),
            "Together": percent(result.together),
            "Gain for the finisher": percent(result.gain, "+"),
        }
        for result in results
    ]
    return Table(
        "Prefix transfer (Fig. 5)", f"The finisher continues the opener's prefixes. {INTERVALS}", rows
    )
