"""Every one-GPU check and benchmark, the most telling first: `python tools/bench/gpu.py [PART ...]`.

Each part runs in a process of its own, with a time limit and a log file, so that one failure costs no other. It
needs no network and no file outside the repository, which need not be installed. Without a GPU the same parts run
at tiny sizes, which tries the scripts and measures nothing. Run engine.py by itself: it needs real samples.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[2]
TESTS = "tests/test_kernels.py tests/test_embedded_engine.py tests/test_trainer.py"
TIMED_OUT = 124


class Part(NamedTuple):
    command: str
    """Python's arguments."""
    without_a_gpu: str = ""
    """More arguments, for a machine with no GPU."""


PARTS = {
    "toy": Part("tools/bench/whole_run.py toy"),
    "qwen3": Part("tools/bench/whole_run.py qwen3", "--shrink 32"),
    "doctor": Part("-m pppo_megatron doctor"),
    "tests": Part(f"-m pytest -q -m 'not slow' {TESTS}", "--collect-only"),
    "decode": Part("tools/bench/decode.py", "--shrink 32 --tokens 400"),
    "head": Part("tools/bench/head.py", "--shrink 16 --tokens 4"),
    "train": Part("tools/bench/train.py --repeats 1", "--shrink 32"),
    "train-4b": Part("tools/bench/train.py --size 4B --alone --recompute --questions 4", "--shrink 32"),
    "step": Part("tools/bench/step.py", "--shrink 16 --cases qwen3-20-1"),
}


def run_part(arguments: list[str], log: Path, seconds: float) -> int:
    """The exit status of Python with these arguments. If time runs out, all that it started is killed."""
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
    if not torch.cuda.is_available() and arguments[0].endswith(("decode.py", "head.py")):
        env["TRITON_INTERPRET"] = "1"
    with log.open("w") as file:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env, cwd=ROOT, process_group=0)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--seconds", type=float, default=600, help="the limit for each part (%(default)s)")
    parser.add_argument("--workload", type=Path, help="other length statistics than those that ship")
    parser.add_argument("--te-wheel", type=Path, help="an unpacked wheel of transformer-engine, for `head`")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"), help="for the logs (%(default)s)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is killed too
    failed = []
    for name in options.parts or PARTS:
        arguments = shlex.split(PARTS[name].command)
        if not torch.cuda.is_available():
            arguments += shlex.split(PARTS[name].without_a_gpu)
        if options.te_wheel and name == "head":
            arguments.append(f"--te-wheel={options.te_wheel.absolute()}")
        if options.workload and name in ("decode", "train", "train-4b"):
            arguments.append(f"--workload={options.workload.absolute()}")
        log = options.output / f"{name}.log"
        start = time.monotonic()
        status = run_part(arguments, log, options.seconds)
        if status:
            failed.append(name)
        print(f"== {name}: status {status}, {time.monotonic() - start:.0f} s")
        print(*log.read_text(errors="replace").splitlines()[-14:], sep="\n", flush=True)
    print(f"failed or out of time: {', '.join(failed)}" if failed else "all parts passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
