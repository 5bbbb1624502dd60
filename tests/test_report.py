"""`pppo report`: its figures, and its page in a real browser."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from test_train import lines

from pppo_megatron.cli import main
from pppo_megatron.config import load_config
from pppo_megatron.evaluation.benchmarks import BENCHMARKS
from pppo_megatron.evaluation.results import Evaluation
from pppo_megatron.report.charts import line_chart
from pppo_megatron.training.folder import RunFolder

# Table 1's accuracies; then Table 2's AAI, POT and LE.
PAPER = {
    "1.7B": {
        None: [25.83, 18.33, 76.05, 56.93, 28.16],
        "grpo": [27.50, 20.00, 82.10, 60.24, 29.80, 2.87, 100, 2.87],
        "dapo": [30.83, 23.33, 83.60, 63.03, 31.82, 5.46, 100, 5.46],
        "intuitor": [27.29, 17.71, 78.13, 60.99, 29.96, 1.76, 100, 1.76],
        "dapo_ft": [31.25, 23.96, 83.93, 62.80, 31.44, 5.62, 20, 28.08],
        "pppo": [38.65, 28.96, 87.80, 62.89, 39.52, 10.52, 29.19, 36.05],
    },
    "4B": {
        None: [48.75, 35.42, 84.46, 72.67, 43.59],
        "grpo": [52.08, 37.71, 88.40, 76.77, 46.78, 3.37, 100, 3.37],
        "dapo": [56.46, 42.08, 92.33, 81.63, 49.37, 7.39, 100, 7.39],
        "intuitor": [51.04, 35.42, 88.26, 75.83, 46.43, 2.42, 100, 2.42],
        "dapo_ft": [56.25, 42.08, 92.38, 82.00, 49.21, 7.39, 20, 37.02],
        "pppo": [63.54, 53.44, 94.60, 83.06, 52.07, 12.36, 26.17, 47.24],
    },
    "8B": {
        None: [52.29, 38.75, 86.06, 75.08, 46.12],
        "grpo": [58.75, 42.29, 91.00, 79.44, 50.51, 4.74, 100, 4.74],
        "dapo": [63.13, 48.75, 93.21, 83.96, 55.18, 9.19, 100, 9.19],
        "intuitor": [55.42, 40.83, 91.20, 78.24, 49.31, 3.34, 100, 3.34],
        "dapo_ft": [63.75, 49.38, 93.65, 84.11, 54.77, 9.47, 20, 47.36],
        "pppo": [72.19, 59.69, 94.73, 86.75, 58.13, 14.64, 24.83, 58.95],
    },
}
MARKUP = "</pre><script>document.title='ran'</script><img/src=x>&amp;"


def write_run(folder, overrides, rows):
    run = RunFolder(folder)
    folder.mkdir()
    run.write_settings(load_config("quickstart", overrides))
    usual = {
        "eta": 0.15,
        "output_tokens": 640,
        "decoded_tokens": 1000,
        "trained_tokens": 9,
        "questions": 1,
        "kept_questions": 1,
    }
    for row in rows:
        run.add_metrics(usual | row if row["step"] else row)
    return str(folder)


def write_evaluations(folder, model, accuracies, **changes):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, value in zip(BENCHMARKS, accuracies, strict=False):
        shared = {
            "questions": 30,
            "sample_files": [],
            "samples": 32,
            "cap": 32768,
            "short_cap": 10240,
        } | changes
        others = {"accuracy": (1, 1, 1), "pass_at": {4: 1, 32: 1}, "mean_length": 7000, "truncation_rate": 0}
        Evaluation(model=model, benchmark=name, short_accuracy=(value / 100, 0, 1), **shared, **others).save(
            folder
        )
    return str(folder)


def report(folders, tmp_path):
    """Each table's rows, by the first word of its title."""
    assert main(["report", *map(str, folders), "--output", str(tmp_path / "report")]) == 0
    tables = {}
    for section in (tmp_path / "report/report.md").read_text().split("## ")[1:]:
        header, _, *rows = (line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("|"))
        tables[section.split()[0]] = [dict(zip(header, row, strict=True)) for row in rows]
    return tables


def test_the_papers_table_1_gives_its_table_2(tmp_path):
    folders, want = [], []
    for size, methods in PAPER.items():
        folders.append(write_evaluations(tmp_path / size, size, methods[None]))
        for name, figures in list(methods.items())[1:]:
            folder, step = tmp_path / f"{size}-{name}", {"step": 1, "optimized_share": figures[6] / 100}
            folders.append(write_run(folder, [f"model.path={size}", f"algorithm.name={name}"], [step]))
            write_evaluations(folder / "eval", str(folder), figures, step=1)
            want += figures[5:]
    tables = report(folders, tmp_path)
    got = [float(row[column]) for row in tables["Training"] for column in ("AAI", "POT", "LE")]
    assert got == pytest.approx(want, abs=0.1) and got[12:15] == [10.50, 29.19, 35.98]
    assert list(tables["Accuracy"][6].values()) == [
        "–",
        "4B",
        "untrained",
        *map(str, PAPER["4B"][None]),
        "56.98",
    ]


def test_seeds_are_pooled_and_arms_are_compared_at_equal_tokens(tmp_path):
    def run(g, seed, last):
        rows = [
            {"step": 0, "validation_accuracy": 0.3},
            {"step": 1, "decoded_tokens": 100 * g, "validation_accuracy": last},
        ]
        return write_run(tmp_path / f"{g}-{seed}", [f"algorithm.continuations={g}", f"seed={seed}"], rows)

    folders = [run(4, 0, 0.5), run(8, 0, 0.6), run(4, 1, 0.54), run(8, 1, 0.8)]
    tables = report([*folders, folders[0]], tmp_path)
    assert [(row["Method"], row["Validation"], row["Variance"]) for row in tables["Accuracy"]] == [
        ("untrained", "30.00", "–"),
        ("PPPO continuations=4", "52.00", "8.00"),
        ("PPPO", "70.00", "200.00"),
    ]
    assert [row["Validation at equal tokens"] for row in tables["Cost"]] == ["52.00", "50.00"]


def test_only_results_are_read_and_only_reports_are_replaced(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2 and "is not the output folder" in capsys.readouterr().err
    folder = write_evaluations(tmp_path / "base", "a|b", [50])
    assert report([folder], tmp_path) == report([folder], tmp_path)
    (tmp_path / "report.md").write_text("mine")
    assert main(["report", folder, "--output", str(tmp_path)]) == 2
    assert (tmp_path / "report.md").read_text() == "mine" and not (tmp_path / "report.html").exists()


def test_an_evaluation_of_an_earlier_step_or_of_another_kind_is_never_the_result(tmp_path):
    lines = [
        {"step": 0, "validation_accuracy": 0.3},
        {"step": 40, "validation_accuracy": 0.566, "optimized_share": 1},
    ]
    runs = [write_run(tmp_path / name, [f"seed={seed}"], lines) for seed, name in enumerate("ab")]
    for run in runs:
        write_evaluations(Path(run, "eval"), run, [42.5], step=4)
    tables = report([*runs, Path(runs[0], "eval")], tmp_path)
    assert tables["Accuracy"][-1]["Validation"] == "56.60" and "AIME'24" not in tables["Accuracy"][-1]
    assert len(tables["Evaluations"]) == 2

    write_evaluations(Path(runs[0], "eval"), runs[0], [60], step=40)
    write_evaluations(Path(runs[1], "eval"), runs[1], [100], step=40, questions=2)
    assert "AIME'24" not in report(runs, tmp_path)["Accuracy"][-1]
    untrained = write_evaluations(tmp_path / "base", "runs/toy-task/model", [0], samples=4)
    tables = report([runs[0], untrained], tmp_path)
    assert [row["AIME'24"] for row in tables["Accuracy"]] == ["60.00"] and "Training" not in tables
    assert "evaluate the untrained model" in (tmp_path / "report/report.md").read_text()


@pytest.mark.parametrize(("seconds_after_the_last_step", "shown"), [(60, True), (-60, False)])
def test_an_evaluation_of_format_1_counts_only_if_no_step_followed_it(
    tmp_path, seconds_after_the_last_step, shown
):
    run = shutil.copytree(Path(__file__).parent / "data/format-1/run", tmp_path / "run")
    shutil.rmtree(run / "evaluations")
    when = (run / "rollouts/step-000002.jsonl").stat().st_mtime + seconds_after_the_last_step
    os.utime(run / "eval/benchmark.eval.json", (when, when))
    tables = report([run], tmp_path)
    assert ("benchmark" in tables["Accuracy"][-1]) == shown and len(tables["Evaluations"]) == 1


def test_a_chart_keeps_its_labels_as_text_and_grows_to_hold_them():
    def drawn(count):
        series = {f"_{number} $x^$ {MARKUP}": [[(0, 1), (9, 2)], [(0, 2), (5, 3)]] for number in range(count)}
        return ElementTree.fromstring(line_chart("name", "title", "step", series).svg)

    one, ten = drawn(1), drawn(10)
    assert "".join(ten.itertext()).count("$x^$") == "".join(ten.itertext()).count("<img/src=x>") == 10
    assert not any(element.tag.endswith(("script", "img")) for element in ten.iter())
    assert float(ten.get("height").removesuffix("pt")) > float(one.get("height").removesuffix("pt")) + 90


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_a_browser_shows_the_page_and_model_text_stays_text(small_run, tmp_path):
    if not (
        browser := next(
            filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
        )
    ):
        pytest.skip("no Chromium is on the PATH")
    assert main(["train", *small_run, "steps=2"]) == 0
    for path in (tmp_path / "run").rglob("tokenizer.json"):  # every prefix holds a plus sign
        path.write_text(path.read_text().replace('"+"', json.dumps(MARKUP)))
    report([tmp_path / "run", write_evaluations(tmp_path / "base", MARKUP, [50])], tmp_path)

    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    address = (tmp_path / "report/report.html").as_uri()
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", address], capture_output=True, check=True, timeout=120
    )
    page = Page(dom.stdout.decode())
    assert not {"script", "img", "link"} & set(page.tags) and "<title>PPPO report" in dom.stdout.decode()
    assert (page.tags.count("details"), page.tags.count("pre")) == (1 + 3, 3 * (1 + 2 * 8))
    for chart in (
        "reward",
        "by-step",
        "entropy",
        "gradient",
        "length",
        "truncation",
        "gap",
        "lock-in",
        "time",
    ):
        assert (tmp_path / f"report/{chart}.svg").exists()
    assert page.tags.count("svg") == len(list(tmp_path.glob("report/*.svg")))
    assert page.text.count(MARKUP) >= 3 * 9 + 1
    shown = {marks.count("●") for marks in re.findall("[●○]{8}", page.text)}
    assert len(shown) > 1 and shown <= {
        r["reward"] - r["score"] for r in lines(tmp_path / "run/rollouts/step-000002.jsonl")
    }
