"""`pppo launch`: submit a run to Slurm through NeMo-Run."""

import importlib.util
import itertools
import re
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pppo_megatron.cli.arguments import is_setting
from pppo_megatron.cluster.launch.jobs import exit_as, follow
from pppo_megatron.cluster.launch.remote import LoginNode
from pppo_megatron.cluster.launch.settings import Cluster, load_cluster
from pppo_megatron.config import Config, load_config
from pppo_megatron.errors import InputError

if TYPE_CHECKING:
    from pppo_megatron.cluster.launch.work import Work

OTHER_COMMANDS = ("eval", "probe", "convert")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="+",
        metavar="RECIPE|key=value",
        help=f"recipes and settings for all of them; or one of {', '.join(OTHER_COMMANDS)} with its arguments",
    )
    parser.add_argument("--cluster", required=True, help="a cluster file, or `local` for this machine")
    parser.add_argument(
        "--each",
        action="append",
        default=[],
        metavar="key=a,b",
        help="a run for each value, in its own folder under output_dir",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the plan and the sbatch script, and stop"
    )
    parser.add_argument("--detach", action="store_true", help="return once the jobs are queued")


def run(arguments: Namespace) -> None:
    cluster = None if arguments.cluster == "local" else load_cluster(arguments.cluster)
    words = arguments.words
    other = words[0] in OTHER_COMMANDS
    if other and arguments.each:
        raise InputError(f"--each is for recipes, not for {words[0]}")
    if arguments.detach and not cluster:
        raise InputError("--detach needs a Slurm cluster")
    configs = [] if other else _configs(words, arguments.each)
    if cluster and cluster.ssh_host:
        return _launch_over_ssh(cluster, arguments, configs)
    if not importlib.util.find_spec("nemo_run"):
        raise InputError("launching needs NeMo-Run: install this package with its `launch` extra")
    if cluster and not arguments.dry_run and not shutil.which("sbatch"):
        raise InputError(
            "there is no sbatch here: launch on a login node, or set ssh_host in the cluster file"
        )

    from pppo_megatron.cluster.launch.kinds import training

    works = [_other_work(words, cluster)] if other else [training(config, cluster) for config in configs]
    if arguments.dry_run:
        for work in works:
            _rehearse(work, cluster)
    else:
        _launch(works, cluster, arguments.detach)


def _launch_over_ssh(cluster: Cluster, arguments: Namespace, configs: list[Config]) -> None:
    login = LoginNode(cluster)
    if configs:
        words = [login.send_recipe(config) for config in configs]
    else:
        words = [login.send_named_file(word) for word in arguments.words]
    if arguments.dry_run:
        words.append("--dry-run")
    if arguments.detach:
        words.append("--detach")
    login.run("launch", words)


def _other_work(words: list[str], cluster: Cluster | None) -> "Work":
    from pppo_megatron.cluster.launch.kinds import conversion, evaluation

    command = importlib.import_module(f"pppo_megatron.cli.{words[0]}")
    parser = ArgumentParser(prog=f"pppo launch {words[0]}")
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(words[1:])
    if words[0] == "convert":
        return conversion(words, arguments.source, arguments.target, cluster)
    return evaluation(words, arguments.model, command.read_config(arguments), cluster)


def _configs(words: list[str], sweeps: list[str]) -> list[Config]:
    overrides = [word for word in words if is_setting(word)]
    if not (recipes := [word for word in words if not is_setting(word)]):
        raise InputError("name a recipe to launch")
    configs = [config for recipe in recipes for config in _sweep(recipe, overrides, sweeps)]
    folders = [Path(config.output_dir).expanduser().resolve() for config in configs]
    if twice := [folder for folder in folders if folders.count(folder) > 1]:
        raise InputError(f"two of the runs have the output_dir {twice[0]}")
    return configs


def _sweep(recipe: str, overrides: list[str], sweeps: list[str]) -> Iterator[Config]:
    """A run for each combination of the sweeps' values, each in a folder that is named after them."""
    if odd := [sweep for sweep in sweeps if not is_setting(sweep)]:
        raise InputError(f"--each {odd[0]} is not of the form key=a,b")
    axes = []
    for sweep in sweeps:
        key, _, values = sweep.partition("=")
        axes.append([f"{key}={value}" for value in values.split(",")])
    for choice in itertools.product(*axes):
        config = load_config(recipe, [*overrides, *choice])
        folder = Path(config.output_dir, *(re.sub(r"[=/]", "-", setting) for setting in choice))
        yield config.model_copy(update={"output_dir": str(folder)}) if choice else config


def _rehearse(work: "Work", cluster: Cluster | None) -> None:
    """Print what a launch would do, after the checks that need no download and no Slurm."""
    from pppo_megatron.cluster.launch.submit import sbatch_script

    script = sbatch_script(work, cluster) if cluster else ""
    if not work.absent:
        work.stage()
    print(work.plan or f"Command     pppo {' '.join(work.task.arguments)}")
    if cluster:
        nodes = str(work.task.nodes)
        if work.task.fleet_nodes:
            nodes += f" + {work.task.fleet_nodes} sampling"
        print(
            f"\nEach job    {nodes} node(s) of {work.task.gpus_per_node} GPU(s), for up to {cluster.time_limit}"
        )
    unchecked = []
    if work.absent:
        unchecked.append(f"the contents of {', '.join(work.sources)} (a dry run fetches nothing)")
    if cluster:
        unchecked.append("whether Slurm accepts the job")
    print(f"Not checked {'; '.join(unchecked) or 'this machine has the GPUs'}\n\n{script}")


def _launch(works: list["Work"], cluster: Cluster | None, detach: bool) -> None:
    from pppo_megatron.cluster.launch.submit import run_here, sbatch_script, submit

    for work in works:  # all are checked before any is queued
        if cluster:
            sbatch_script(work, cluster)
        work.stage()
    if not cluster:
        return exit_as({str(work.output): run_here(work) for work in works})
    launches = [submit(work, cluster) for work in works]
    if detach:
        print(*(launch.name for launch in launches), sep="\n")
    else:
        follow(launches)
