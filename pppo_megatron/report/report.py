"""One page that needs no other file and runs no script, the same tables as Markdown, and each chart as SVG."""

from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import BENCHMARKS, benchmark_title
from pppo_megatron.evaluation.results import LockIn, Result, Transfer
from pppo_megatron.evaluation.tables import Table, evaluation_table, lock_in_tables, transfer_table
from pppo_megatron.report.charts import Chart, line_chart
from pppo_megatron.report.comparison import accuracy_table, changes_table, cost_table, effectiveness_table
from pppo_megatron.report.curves import run_charts
from pppo_megatron.report.runs import PastRun, arms, evaluations_in, shared_columns, short_names
from pppo_megatron.report.viewer import viewer
from pppo_megatron.training.folder import RunFolder, replace_text

MARK = "<!-- Written by pppo report, which replaces this file. -->\n"


def write_report(folders: list[Path], output: Path) -> str:
    """Write the report's files into `output`, and return its Markdown.

    Args:
        folders: Output folders of `pppo train`, `pppo eval` and `pppo probe`.
    """
    run_folders = [folder for folder in folders if RunFolder(folder).metrics.exists()]
    for folder in folders:
        if folder not in run_folders and not (
            evaluations_in(folder) or LockIn.all_in(folder) or Transfer.all_in(folder)
        ):
            raise InputError(f"{folder} is not the output folder of pppo train, eval or probe")
    searched = [*folders, *(run / name for run in run_folders for name in ("eval", "probe"))]
    evaluations = _once_each(map(evaluations_in, searched))
    lock_ins = _once_each(map(LockIn.all_in, searched))
    transfers = _once_each(map(Transfer.all_in, searched))
    names = short_names(run_folders)
    runs = [PastRun(folder, name, evaluations) for folder, name in zip(run_folders, names, strict=True)]

    tables, charts = _compare(runs) if runs else ([], [])
    if evaluations:
        tables.append(evaluation_table(evaluations))
    if lock_ins:
        tables += lock_in_tables(lock_ins)
    if transfers:
        tables.append(transfer_table(transfers))
    charts += [
        _sweep_chart(number, result) for number, result in enumerate(lock_ins, 1) if len(result.cuts) > 1
    ]

    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    viewers = [found for run in runs if (found := viewer(run))]
    page = templates.get_template("page.html").render(tables=tables, charts=charts, viewers=viewers)
    markdown = "\n".join(table.markdown() for table in tables)
    _write(output, {"report.html": page, "report.md": markdown} | {f"{c.name}.svg": c.svg for c in charts})
    return markdown


def _once_each[R: Result](by_folder: Iterable[list[R]]) -> list[R]:
    """A result may be reached both through its run and through its own folder."""
    distinct: dict[str, R] = {}
    for results in by_folder:
        distinct |= {result.model_dump_json(): result for result in results}
    return list(distinct.values())


def _compare(runs: list[PastRun]) -> tuple[list[Table], list[Chart]]:
    compared, tables = arms(runs), []
    order = {name: place for place, name in enumerate(BENCHMARKS)}
    columns = sorted(shared_columns(runs), key=lambda column: order.get(column.benchmark, len(order)))
    if columns:
        tables.append(accuracy_table(compared, columns))
        if effectiveness := effectiveness_table(compared, columns):
            tables.append(effectiveness)
    tables.append(cost_table(compared))
    if any(run.changes() for run in runs):
        tables.append(changes_table(runs))
    return tables, list(run_charts(compared, columns))


def _sweep_chart(number: int, result: LockIn) -> Chart:
    cuts = {100 * eta: cut for eta, cut in result.cuts.items()}
    series = {
        f"right outputs of {result.model}": [[(eta, 100 * cut.right.mean) for eta, cut in cuts.items()]],
        "wrong outputs": [[(eta, 100 * cut.wrong.mean) for eta, cut in cuts.items()]],
        "no prefix": [[(eta, 100 * result.unprompted.mean) for eta in cuts]],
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
