"""One page that needs no other file and runs no script, the same tables as Markdown, and each chart as SVG."""

from pathlib import Path

from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import BENCHMARKS, benchmark_title
from pppo_megatron.evaluation.results import Evaluation, LockIn, Result, Transfer
from pppo_megatron.evaluation.tables import Table, evaluation_table, lock_in_tables, transfer_table
from pppo_megatron.report.charts import Chart, line_chart
from pppo_megatron.report.comparison import accuracy_table, cost_table, effectiveness_table, run_charts
from pppo_megatron.report.runs import PastRun, arms, shared_benchmarks
from pppo_megatron.report.viewer import prefix_viewer
from pppo_megatron.training.folder import RunFolder, replace_text

MARK = "<!-- Written by pppo report, which replaces this file. -->\n"
HEAD = """<!doctype html><html lang=en><meta charset=utf-8><title>PPPO report</title>
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<meta name=viewport content="width=device-width"><style>
body { font: 15px/1.4 sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; color: #222 }
h2 { font-size: 1.15em; margin: 1.8em 0 .5em } .note { color: #555; font-size: 13px } .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } svg { max-width: 100%; vertical-align: top }
th, td { padding: .3em .7em; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14em; overflow-y: auto; margin: 0 }
details > pre { background: #f4f4f4; padding: .6em; margin: .5em 0 } summary { cursor: pointer }
.prefix { width: 55% } .right { color: #007a58 } .wrong { color: #c24e00 }
</style><h1>PPPO report</h1>
"""


def write_report(folders: list[Path], output: Path) -> str:
    """Returns the Markdown. Each folder is a training run's, an evaluation's or a probe's."""
    for folder in folders:
        if not (
            RunFolder(folder).metrics.exists()
            or any(k.all_in(folder) for k in (Evaluation, LockIn, Transfer))
        ):
            raise InputError(f"{folder} is not the output folder of pppo train, eval or probe")

    def found[R: Result](kind: type[R], inside: str) -> list[R]:
        return [result for folder in folders for f in (folder, folder / inside) for result in kind.all_in(f)]

    evaluations, lock_ins, transfers = (
        found(Evaluation, "eval"),
        found(LockIn, "probe"),
        found(Transfer, "probe"),
    )
    runs = [PastRun(folder, evaluations) for folder in folders if RunFolder(folder).metrics.exists()]
    tables: list[Table] = []
    charts: list[Chart] = []
    if compared := arms(runs):
        benchmarks = sorted(shared_benchmarks(runs), key=lambda name: [*BENCHMARKS, name].index(name))
        if benchmarks:
            tables += [accuracy_table(compared, benchmarks), effectiveness_table(compared, benchmarks)]
        tables.append(cost_table(compared))
        charts += run_charts(compared, benchmarks)
    tables += [evaluation_table(evaluations)] if evaluations else []
    tables += lock_in_tables(lock_ins) if lock_ins else []
    tables += [transfer_table(transfers)] if transfers else []
    charts += [
        _sweep_chart(number, result) for number, result in enumerate(lock_ins, 1) if len(result.cuts) > 1
    ]

    drawn = "<h2>Charts</h2>" * bool(charts) + "".join(chart.svg() for chart in charts)
    page = HEAD + "".join(table.html() for table in tables) + drawn + "".join(map(prefix_viewer, compared))
    markdown = "\n".join(table.markdown() for table in tables)
    _write(output, {"report.html": page, "report.md": markdown} | {f"{c.name}.svg": c.svg() for c in charts})
    return markdown


def _sweep_chart(number: int, result: LockIn) -> Chart:
    cuts = {100 * eta: cut for eta, cut in result.cuts.items()}
    series = {
        f"right outputs of {result.model}": [(eta, 100 * cut.right.mean) for eta, cut in cuts.items()],
        "wrong outputs": [(eta, 100 * cut.wrong.mean) for eta, cut in cuts.items()],
        "no prefix": [(eta, 100 * result.unprompted.mean) for eta in cuts],
    }
    title = f"Accuracy from prefixes on {benchmark_title(result.benchmark)}, % (Fig. 2b)"
    return line_chart(f"sweep-{number}", title, "η, %", series)


def _write(folder: Path, files: dict[str, str]) -> None:
    for path in (folder / name for name in files):
        if path.exists() and not path.read_bytes().startswith(MARK.encode()):
            raise InputError(
                f"{path} is not from an earlier report, and would be overwritten; choose another --output"
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        replace_text(folder / name, MARK + text)
