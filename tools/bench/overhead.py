"""How long sampling stands still in ten steps with one save, here and in a checkout of commit 87d82c2.

    git worktree add ../released 87d82c2
    python tools/bench/overhead.py --peer ../released

Each side runs `pppo train` on the same recipe, with real ranks and SGLang servers, and random weights of a shrunken
Qwen3-1.7B. Sampling stands still for all the wall-clock time between the lines of steps 1 and 11 that is not in their
`sample_seconds`. That includes the updates, so the table also gives the rest alone: syncs, the save and bookkeeping.
The method is INTUITOR without its KL term, because it updates at every step whatever a random model writes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import measure
import yaml
from step import write_random_model

from pppo_megatron.cluster.plan.shapes import Shape
from pppo_megatron.rollout.sglang.plan import find_python
from pppo_megatron.rollout.sglang.settings import SglangSettings
from pppo_megatron.training.folder import RunFolder

STEPS = 10
OURS = Path(__file__).resolve().parents[2]


class Timing(NamedTuple):
    sampling: float
    standing: float
    training: float
    tokens: int

    @property
    def overhead(self) -> float:
        return self.standing - self.training


def recipe(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """Settings that both sides know. The first step warms up, and the last step's save comes after the timed part."""
    paths = write_random_model(folder, arguments, questions=STEPS + 1)
    return {
        "steps": STEPS + 1,
        "model": {"path": paths["model.path"], "dtype": measure.DTYPE},
        "data": {"train": str(paths["data.train"]), "instruction": ""},
        "algorithm": {"name": "intuitor", "kl": 0, "outputs": 2},
        "parallel": {"data": arguments.ranks},
        "rollout": {
            "engine": "sglang",
            "questions_per_step": 1,
            "max_response_tokens": arguments.tokens,
            "sglang": {"python": str(find_python(SglangSettings(), measure.GPU))},
        },
        "validation": {"size": 0},
        "checkpoint": {"every": STEPS // 2 + 1},
        "logging": {"tensorboard": False},
    }


def time_run(checkout: Path, settings: dict[str, Any], folder: Path) -> Timing:
    file = folder.with_suffix(".yaml")
    file.write_text(yaml.safe_dump(settings | {"output_dir": str(folder)}))
    command = [sys.executable, "-m", "pppo_megatron", "train", str(file)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    ended = {}
    with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout or ():
            if line.startswith("step "):
                ended[int(line.split()[1])] = time.perf_counter()
    if run.returncode:
        raise SystemExit(f"the run of {checkout} failed")
    lines = [line for line in RunFolder(folder).read_metrics() if line["step"] > 1]
    if [line["updates"] for line in lines] != [1] * STEPS or len(os.listdir(folder / "checkpoints")) != 2:
        raise SystemExit(f"the run of {checkout} left out an update or a save")
    sampling = sum(line["sample_seconds"] for line in lines)
    return Timing(
        sampling=sampling,
        standing=ended[STEPS + 1] - ended[1] - sampling,
        training=sum(line["train_seconds"] for line in lines),
        tokens=sum(line["decoded_tokens"] for line in lines),
    )


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument("--peer", type=Path, required=True, help="a checkout of commit 87d82c2")
    parser.add_argument(
        "--shrinks",
        type=int,
        nargs=2,
        default=[2, 1] if measure.GPU else [8, 4],
        help="the two models: what Qwen3-1.7B's width and depth are divided by (%(default)s)",
    )
    parser.add_argument("--ranks", type=int, default=2, help="data-parallel ranks (%(default)s)")
    parser.add_argument("--tokens", type=int, default=1024 if measure.GPU else 32, help="of each output")
    arguments = parser.parse_args()
    arguments.size = "1.7B"
    sides = {"87d82c2": arguments.peer.resolve(), "ours": OURS}
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    measure.header("parameters", "side", "sampling, s", "standing still, s", "without the updates, s")
    for shrink in arguments.shrinks:
        arguments.shrink = shrink
        parameters = Shape.of(measure.qwen3(arguments.size, arguments.shrink)).total
        with tempfile.TemporaryDirectory() as scratch:
            settings = recipe(Path(scratch), arguments)
            for name, checkout in sides.items():
                timing = time_run(checkout, settings, Path(scratch) / name)
                timings[name].append(timing)
                seconds = (timing.sampling, timing.standing, timing.overhead)
                measure.row(f"{parameters / 1e6:.0f}M", name, *(f"{value:.2f}" for value in seconds))
    pairs = list(zip(timings["87d82c2"], timings["ours"], strict=True))
    if any(abs(ours.tokens / peer.tokens - 1) > 0.1 for peer, ours in pairs):
        raise SystemExit(f"they decoded too unequal numbers of tokens to compare: {timings}")
    measure.verdict(
        min(peer.standing / ours.standing for peer, ours in pairs),
        ratio_without_updates=min(peer.overhead / ours.overhead for peer, ours in pairs),
        growth={name: large.standing / small.standing for name, (small, large) in timings.items()},
    )


if __name__ == "__main__":
    main()
