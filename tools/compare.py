#!/usr/bin/env python
"""The paper's comparisons: train each arm of a study over several seeds, then report. Run it again to resume."""

import argparse
from pathlib import Path
from typing import Any

import yaml

import pppo_megatron
from pppo_megatron.methods.loading import BUILT_IN
from pppo_megatron.report.report import write_report

Settings = dict[str, Any]


def fixed(eta: float) -> Settings:
    return {"algorithm.prefix.start": eta, "algorithm.prefix.end": eta}


# Arms of the same name are the same runs, and are trained once.
STUDIES: dict[str, dict[str, Settings]] = {
    "methods": {name: {"algorithm.name": name} for name in BUILT_IN},
    "methods-4-updates": {
        f"{name}-4-updates": {"algorithm.name": name, "algorithm.updates": 4} for name in BUILT_IN
    },
    "continuations": {f"g-{g}": {"algorithm.continuations": g} for g in (1, 4, 8, 16)},
    "schedules": {
        "pppo": {},
        "eta-every-stall": {"algorithm.prefix.patience": 1},
        **{f"eta-{eta:.2f}": fixed(eta) for eta in (0.15, 0.25, 0.35, 1)},
    },
    "erosion": {
        "long": {},
        "long-suffix": {"algorithm.suffix_weight": 0.1},
        "long-kl": {"algorithm.kl": 0.04},
    },
}
# The quickstart, cut down to a sixteenth of its samples a step.
TOY: Settings = {
    "steps": 20,
    "rollout.questions_per_step": 4,
    "optimizer.lr": 3e-4,
    "logging.tensorboard": False,
    "validation.size": 128,
    "validation.samples": 3,
    "validation.every": 5,
}
TOY_PROBE: Settings = {
    "evaluation.benchmarks": ["runs/toy-task/problems.jsonl"],
    "evaluation.questions": 48,
    "evaluation.max_response_tokens": 28,
    "model.dtype": "float32",
    "data.instruction": "",
    "probe.words": [],
}


def toy_settings(study: str, method: str) -> Settings:
    settings = dict(TOY)
    if method == "pppo":
        settings |= {"algorithm.outputs": 4, "algorithm.continuations": 4}
    else:
        settings |= {"algorithm.outputs": 16}
    if study == "erosion":
        settings |= {"steps": 100, "validation.every": 20, "checkpoint.every": 100}
    return settings


def train(study: str, arguments: argparse.Namespace) -> list[Path]:
    folders = []
    for seed in range(arguments.seeds):
        for arm, own in STUDIES[study].items():
            settings: Settings = {}
            if arguments.recipe == "quickstart":
                settings = toy_settings(study, own.get("algorithm.name", "pppo"))
            settings |= dict(arguments.overrides) | own
            folder = arguments.output / arm / f"seed-{seed}"
            pppo_megatron.train(arguments.recipe, settings | {"seed": seed, "output_dir": str(folder)})
            folders.append(folder)
    return folders


def probe_toy(output: Path) -> list[Path]:
    """The untrained model's lock-in; then it and each long run finish each other's openings."""
    base = "runs/toy-task/model"
    probes: dict[str, tuple[str, str | None]] = {"lock-in": (base, None)}
    for trained in sorted(output.glob("long/seed-*/hf")):
        probes[f"{trained.parent.name}-opens"] = str(trained), base
        probes[f"{trained.parent.name}-finishes"] = base, str(trained)
    for name, (opener, finisher) in probes.items():
        own = {"probe.finisher": finisher, "output_dir": str(output / "probes" / name)}
        pppo_megatron.probe(opener, TOY_PROBE | own)
    return [output / "probes" / name for name in probes]


def run(arguments: argparse.Namespace) -> None:
    for study in arguments.study or STUDIES:
        folders = train(study, arguments)
        if study == "erosion" and arguments.recipe == "quickstart":
            folders += probe_toy(arguments.output)
        print(write_report(folders, arguments.output / "reports" / study))


def setting(word: str) -> tuple[str, Any]:
    """The key and the value of `key=value`, which is read as YAML."""
    key, value = word.split("=", 1)
    return key, yaml.safe_load(value) if value else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "overrides", nargs="*", type=setting, metavar="key=value", help="settings for every run"
    )
    parser.add_argument("--recipe", default="quickstart")
    parser.add_argument("--study", action="append", choices=STUDIES, help="may be repeated; by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/compare"))
    run(parser.parse_intermixed_args())
