"""Each command as a user calls it, on a small and a large input: seconds and peak memory. It has no peer.

The last case trains the toy model for 500 steps, and gives its memory along the way.
"""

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
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = {name: [row[f"{name}_seconds"] for row in rows if f"{name}_seconds" in row] for name in PHASES}
    return ", ".join(f"{name} {median(values):.2g}" for name, values in seconds.items() if values)


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument(
        "--dapo", type=Path, help="DAPO-Math-17K as one parquet file, for `pppo data` at scale"
    )
    parser.add_argument("--responses", type=Path, help="a file of responses, for `pppo grade`")
    parser.add_argument("--toy-task", type=Path, default=Path("runs/toy-task"))
    arguments = parser.parse_args()
    toy = arguments.toy_task
    make_toy_task(toy)
    measure.header("command", "input", "seconds", "peak MiB")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pppo("", "--help")
        pppo("Qwen3-235B-A22B", "plan", "qwen3-235b-a22b")
        sums = folder / "sums.json"
        rows = [
            {"question": f"Tom has {n} pens and buys {n % 7} more. How many has he now?", "answer": n + n % 7}
            for n in range(30)
        ]
        sums.write_text(json.dumps(rows))
        pppo("30 rows", "data", sums)
        for copies in (10, 100) if arguments.dapo else ():
            table = pyarrow.concat_tables([parquet.read_table(arguments.dapo)] * copies)
            parquet.write_table(table, folder / "dapo.parquet")
            pppo(f"DAPO, {len(table):,} rows", "data", folder / "dapo.parquet")
        if arguments.responses:
            pppo(arguments.responses.name, "grade", arguments.responses)
        pppo("SmolLM2-135M to Megatron", "convert", SMOL, folder / "mcore")
        pppo("and back", "convert", folder / "mcore", folder / "hf")
        few = ["evaluation.questions=8", "evaluation.samples=4", "evaluation.max_response_tokens=64"]
        pppo(
            "SmolLM2-135M, 32 × 64 tokens",
            "eval",
            SMOL,
            sums,
            *few,
            f"output_dir={folder}/eval",
        )
        smol = [
            f"data.train={sums}",
            "steps=2",
            "rollout.questions_per_step=4",
            "validation.size=0",
            "checkpoint.every=1",
            f"output_dir={folder}/smol",
        ]
        pppo("SmolLM2-135M, 2 steps", "train", "smollm2-135m", *smol)
        long = ["toy_task=null", f"model.path={toy}/model", f"data.train={toy}/problems.jsonl", "steps=500"]
        long += ["rollout.questions_per_step=2", "validation.size=16", f"output_dir={folder}/toy"]
        sizes = pppo("the toy model, 500 steps", "train", "quickstart", *long)
        pppo("that run", "report", folder / "toy", "--output", folder / "report")
        print(f"Median seconds by phase. SmolLM2: {phases(folder / 'smol')}. Toy: {phases(folder / 'toy')}.")
    measure.verdict(None, resident_mib={step: round(sizes[step]) for step in (50, 100, 200, 300, 400, 490)})


if __name__ == "__main__":
    main()
