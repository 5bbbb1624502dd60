#!/usr/bin/env python
"""The paper's comparisons: train each arm of a study over several seeds, then report. Run it again to resume."""

import argparse
import gc
import sys
from pathlib import Path

from pppo_megatron.cli import main
from pppo_megatron.methods.methods import METHODS


def fixed(eta: float) -> list[str]:
    return [f"algorithm.prefix.start={eta}", f"algorithm.prefix.end={eta}"]


def methods(updates: int) -> dict[str, list[str]]:
    suffix = f"-{updates}-updates" * (updates > 1)
    return {name + suffix: [f"algorithm.name={name}", f"algorithm.updates={updates}"] for name in METHODS}


# Arms of the same name are the same runs, and are trained once.
STUDIES: dict[str, dict[str, list[str]]] = {
    "methods": methods(1),
    "methods-4-updates": methods(4),
    "continuations": {f"g-{g}": [f"algorithm.continuations={g}"] for g in (1, 4, 8, 16)},
    "schedules": {"pppo": [], "eta-every-stall": ["algorithm.prefix.patience=1"]}
    | {f"eta-{eta:.2f}": fixed(eta) for eta in (0.15, 0.25, 0.35, 1)},
    "erosion": {
        "long": [],
        "long-suffix": ["algorithm.suffix_weight=0.1"],
        "long-kl": ["algorithm.kl=0.04"],
    },
}
# The quickstart, cut down to a sixteenth of its samples a step.
TOY = ["steps=20", "rollout.questions_per_step=4", "optimizer.lr=3e-4", "logging.tensorboard=false"]
TOY += ["validation.size=128", "validation.samples=3", "validation.every=5"]
TOY_PPPO, TOY_BASELINE = ["algorithm.outputs=4", "algorithm.continuations=4"], ["algorithm.outputs=16"]
TOY_EROSION = ["steps=100", "validation.every=20", "checkpoint.every=100"]
TOY_PROBE = ["runs/toy-task/problems.jsonl", "evaluation.questions=48", "evaluation.max_response_tokens=28"]
TOY_PROBE += ["model.dtype=float32", "data.instruction=", "probe.words=[]"]


def pppo(*words: object) -> None:
    if status := main([str(word) for word in words]):
        sys.exit(status)
    gc.collect()  # a finished run's model and process groups are held in cycles


def toy_settings(study: str, arm: str) -> list[str]:
    baseline = study.startswith("methods") and not arm.startswith("pppo")
    return TOY + (TOY_BASELINE if baseline else TOY_PPPO) + TOY_EROSION * (study == "erosion")


def train(study: str, arguments: argparse.Namespace) -> list[Path]:
    folders = []
    for seed in range(arguments.seeds):
        for arm, overrides in STUDIES[study].items():
            folders.append(arguments.output / arm / f"seed-{seed}")
            toy = toy_settings(study, arm) if arguments.recipe == "quickstart" else []
            settings = [*toy, *arguments.overrides, *overrides, f"seed={seed}", f"output_dir={folders[-1]}"]
            pppo("train", arguments.recipe, *settings)
    return folders


def probe_toy(output: Path) -> list[Path]:
    """The untrained model's lock-in; then it and each long run finish each other's openings."""
    base, folders = "runs/toy-task/model", [output / "probes" / "lock-in"]
    pppo("probe", base, *TOY_PROBE, f"output_dir={folders[0]}")
    for trained in sorted(output.glob("long/seed-*/hf")):
        for name, opener, finisher in (("opens", trained, base), ("finishes", base, trained)):
            folders.append(output / "probes" / f"{trained.parent.name}-{name}")
            pppo("probe", opener, *TOY_PROBE, f"probe.finisher={finisher}", f"output_dir={folders[-1]}")
    return folders


def run(arguments: argparse.Namespace) -> None:
    for study in arguments.study or STUDIES:
        folders = train(study, arguments)
        if study == "erosion" and arguments.recipe == "quickstart":
            folders += probe_toy(arguments.output)
        pppo("report", *folders, "--output", arguments.output / "reports" / study)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings for every run")
    parser.add_argument("--recipe", default="quickstart")
    parser.add_argument("--study", action="append", choices=STUDIES, help="may be repeated; by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/compare"))
    run(parser.parse_intermixed_args())
