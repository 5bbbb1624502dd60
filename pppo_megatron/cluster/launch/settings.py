"""A cluster file: what belongs to the site, and nothing that belongs to a run."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from pppo_megatron.errors import InputError
from pppo_megatron.parsing import load_settings, read_yaml
from pppo_megatron.section import Section

OUR_OPTIONS = (
    "account",
    "array",
    "chdir",
    "container-image",
    "container-mounts",
    "container-workdir",
    "dependency",
    "export",
    "gpus-per-node",
    "job-name",
    "kill-on-bad-exit",
    "no-requeue",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "output",
    "partition",
    "time",
    "wait",
    "wrap",
)
"""Options of `sbatch` and `srun` that a launch sets or relies on."""


def plain(text: str) -> str:
    """NeMo-Run pastes these values into a shell script unquoted, and then rewrites parts of the script."""
    if odd := re.search(r"[^\w@+=:./#-]|^[#-]|/nemo_run", text):
        raise ValueError(f"NeMo-Run cannot pass {odd[0]!r} on to Slurm intact")
    return text


def _time_limit(text: str) -> str:
    if not re.fullmatch(r"(\d+-)?\d+:[0-5]\d:[0-5]\d", text) or not text.strip("0:-"):
        raise ValueError("write a limit as HOURS:MM:SS or DAYS-HH:MM:SS")
    return text


def _option(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z-]*(=[\w@+=:.,/&|*\[\]-]+)?", text):
        raise ValueError("write an option as `name` or `name=value`, with no leading dashes or spaces")
    if text.partition("=")[0] in OUR_OPTIONS:
        raise ValueError("the launch decides this option")
    return text


Plain = Annotated[str, Field(min_length=1), AfterValidator(plain)]
Option = Annotated[str, AfterValidator(_option)]


class Cluster(Section):
    """The keys of a cluster file."""

    job_dir: str = Field(min_length=1)
    """Each launch gets a folder here for its scripts and log. Every node must see it."""
    gpus_per_node: int = Field(ge=1)
    """With a recipe's parallel settings, this decides how many nodes it gets."""
    time_limit: Annotated[str, AfterValidator(_time_limit)]
    """For one job. A longer run goes on in further jobs."""
    account: Plain | None = None
    """By default, the user's own."""
    partition: Plain | None = None
    """By default, the cluster's own."""
    sbatch: tuple[Option, ...] = ()
    """More options for `sbatch`, such as `qos=high`."""
    srun: tuple[Option, ...] = ()
    """More options for `srun`, such as `mpi=pmix` or `no-container-mount-home`."""
    image: Plain | None = None
    """A container image for Pyxis. With none, jobs run in the launcher's own Python environment."""
    mounts: tuple[Plain, ...] = ()
    """`PATH` or `SOURCE:TARGET`, besides the paths that a run names, which are mounted anyway."""
    ssh_host: Plain | None = None
    """Launch from this login node, as `ssh` would name it."""
    ssh_python: str = "python3"
    """The Python on `ssh_host` that has this package with its `launch` extra."""

    @property
    def folder(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self.job_dir)))

    @property
    def time_limit_seconds(self) -> int:
        days, _, clock = self.time_limit.rpartition("-")
        hours, minutes, seconds = map(int, clock.split(":"))
        return int(timedelta(int(days or 0), seconds, hours=hours, minutes=minutes).total_seconds())


def load_cluster(path: str) -> Cluster:
    """Read and check a cluster file."""
    if not Path(path).is_file():
        raise InputError(f"there is no cluster file {path!r}; launch/clusters/h100.yaml is an example")
    values = read_yaml(Path(path))
    try:
        return load_settings(Cluster, [], values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
