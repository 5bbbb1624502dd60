"""Each command as a user calls it, on a small and a large input: seconds and peak memory. It has no peer.

The last case trains the toy model for 500 steps, and gives its memory along the way.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import measure
import psutil
import pyarrow
from pyarrow import parquet

from pppo_megatron.toy.make import make_toy_task

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHASES = ("sample", "train", "sync", "save", "validation")


def pppo(title: str, *words: object) -> list[float]:
    """Time one command as a user types it, and print its row. Returns the resident MiB at each training step."""
    command = [sys.executable, "-m", "pppo_megatron", *map(str, words)]
    sizes = []
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors, ThreadPoolExecutor() as threads:
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors)
        watching = threads.submit(measure.peak_bytes, process, "VmRSS")
        for line in process.stdout:
            if line.startswith(b"step "):
                sizes.append(process.memory_info().rss / 2**20)
        peak = watching.result() / 2**20
        if process.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    measure.row(words[0], title, f"{time.perf_counter() - start:.1f}", f"{peak:,.0f}")
    return sizes


def phases(folder: Path) -> str:
    """The median seconds of each phase of a run's steps."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    medians = []
    for name in PHASES:
        if seconds := [row[f"{name}_seconds"] for row in rows if f"{name}_seconds" in row]:
            medians.append(f"{name} {median(seconds):.2g}")
    return ", ".join(medians)


def light_commands(folder: Path, problems: Path, arguments: argparse.Namespace) -> None:
    """Those that load no model."""
    pppo("", "--help")
    pppo("Qwen3-235B-A22B", "plan", "qwen3-235b-a22b")
    pppo("30 rows", "data", problems)
    if arguments.dapo:
        for copies in (10, 100):
            table = pyarrow.concat_tables([parquet.read_table(arguments.dapo)] * copies)
            parquet.write_table(table, folder / "dapo.parquet")
            pppo(f"DAPO, {len(table):,} rows", "data", folder / "dapo.parquet")
    if arguments.responses:
        pppo(arguments.responses.name, "grade", arguments.responses)


def model_commands(folder: Path, problems: Path, toy: Path) -> list[float]:
    """Returns the resident MiB at each step of the long toy run."""
    pppo("SmolLM2-135M to Megatron", "convert", SMOL, folder / "mcore")
    pppo("and back", "convert", folder / "mcore", folder / "hf")
    few = ["evaluation.questions=8", "evaluation.samples=4", "evaluation.max_response_tokens=64"]
    pppo("SmolLM2-135M, 32 × 64 tokens", "eval", SMOL, problems, *few, f"output_dir={folder}/eval")
    smol = [f"data.train={problems}", "steps=2", "validation.size=0", "checkpoint.every=1"]
    pppo("SmolLM2-135M, 2 steps", "train", "smollm2-135m", *smol, f"output_dir={folder}/smol")
    make_toy_task(toy)
    long = ["toy_task=null", f"model.path={toy}/model", f"data.train={toy}/problems.jsonl", "steps=500"]
    long += ["rollout.questions_per_step=2", "validation.size=16", f"output_dir={folder}/toy"]
    sizes = pppo("the toy model, 500 steps", "train", "quickstart", *long)
    pppo("that run", "report", folder / "toy", "--output", folder / "report")
    print(f"Median seconds by phase. SmolLM2: {phases(folder / 'smol')}. Toy: {phases(folder / 'toy')}.")
    return sizes


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument(
        "--dapo", type=Path, help="DAPO-Math-17K as one parquet file, for `pppo data` at scale"
    )
    parser.add_argument("--responses", type=Path, help="a file of responses, for `pppo grade`")
    parser.add_argument("--toy-task", type=Path, default=Path("runs/toy-task"))
    parser.add_argument("--light", action="store_true", help="only the commands that load no model")
    arguments = parser.parse_args()
    measure.header("command", "input", "seconds", "peak MiB")
    resident = {}
    with tempfile.TemporaryDirectory() as scratch:
        problems = Path(scratch) / "sums.json"
        rows = [
            {"question": f"Tom has {n} pens and buys 3 more. How many has he now?", "answer": n + 3}
            for n in range(30)
        ]
        problems.write_text(json.dumps(rows))
        light_commands(Path(scratch), problems, arguments)
        if not arguments.light:
            sizes = model_commands(Path(scratch), problems, arguments.toy_task)
            resident = {step: round(sizes[step]) for step in (50, 100, 200, 300, 400, 490)}
    measure.verdict(None, resident_mib=resident)


if __name__ == "__main__":
    main()
