"""Every one-GPU test and benchmark, in at most ten minutes. Run it from the checkout, which need not be installed.

Each part has a time limit, and its output goes to a file of its own too. Without a GPU it runs the same parts at
tiny sizes, which tries the scripts and measures nothing.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

SECONDS = 585
TESTS = "-m pytest -q -m 'not slow' tests/test_kernels.py tests/test_embedded_engine.py tests/test_trainer.py"
# A name, the most seconds, the arguments, and those to add without a GPU. The quickest and most telling go first.
PARTS = [
    ("decode", 50, "tools/bench/decode.py {workload}", "--shrink 32 --tokens 400"),
    ("head", 70, "tools/bench/head.py {wheel}", "--shrink 16 --tokens 4"),
    ("tests", 150, TESTS, "-k 'plain_attention or recorded'"),
    ("train", 80, "tools/bench/train.py {workload} --repeats 1", "--shrink 32"),
    (
        "train-4b",
        70,
        "tools/bench/train.py {workload} --size 4B --alone --recompute --questions 4",
        "--shrink 32",
    ),
    ("step", 260, "tools/bench/step.py {workload}", "--shrink 16 --cases qwen3-20-1"),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[name for name, *_ in PARTS], help="by default, all")
    parser.add_argument("--workload", default="../shared/data/qwen3_workload.jsonl")
    parser.add_argument(
        "--te-wheel", help="an unpacked wheel of transformer-engine, where it is not installed"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"))
    arguments, gpu, failed = parser.parse_args(), torch.cuda.is_available(), []
    given = {"{workload}": [f"--workload={arguments.workload}"], "{wheel}": []}
    if arguments.te_wheel:
        given["{wheel}"] = [f"--te-wheel={arguments.te_wheel}"]
    path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    env = (
        os.environ
        | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        | ({} if gpu else {"TRITON_INTERPRET": "1"})
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + SECONDS
    for name, limit, words, tiny in PARTS:
        if arguments.parts and name not in arguments.parts:
            continue
        command = [
            new
            for word in shlex.split(words if gpu else f"{words} {tiny}")
            for new in given.get(word, [word])
        ]
        log, start = arguments.output / f"{name}.log", time.monotonic()
        seconds = min(SECONDS if arguments.parts or not gpu else limit, deadline - start)
        with log.open("w") as file:
            try:
                status = subprocess.call(
                    [sys.executable, *command], stdout=file, stderr=file, env=env, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                status = 124
        failed += [name] * (status != 0)
        print(f"== {name}: status {status}, {time.monotonic() - start:.0f} s", flush=True)
        print(*log.read_text().splitlines()[-14:], sep="\n", flush=True)
    print(f"failed or out of time: {', '.join(failed)}" if failed else "all parts ran")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
