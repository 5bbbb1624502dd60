"""What a launch is to run, on how many nodes, and what must be checked and fetched before it is queued."""

import glob
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pppo_megatron.cluster.launch.settings import Cluster
from pppo_megatron.cluster.launch.task import Task
from pppo_megatron.cluster.launch.user_files import UserFiles, is_loose_file
from pppo_megatron.errors import InputError
from pppo_megatron.rollout.settings import RolloutSettings
from pppo_megatron.rollout.sglang.plan import assign_gpus, find_python


@dataclass
class Work:
    """One command of `pppo`, ready to be queued."""

    name: str
    task: Task
    sources: list[str]
    """The files, folders, globs and Hub ids that it reads."""
    output: Path
    """The folder that it writes in."""
    stage: Callable[[], object]
    """Checks the sources, and brings those on the Hub into the cache that the nodes will read."""
    progress: Path | None = None
    """A folder whose files change when work is saved."""
    plan: str = ""
    settings: dict[str, Any] | None = None
    """A training run's, by dotted key. Other commands have theirs among the task's arguments."""
    user_files: UserFiles = field(default_factory=UserFiles)
    copied_code: dict[str, str] = field(default_factory=dict)
    """For each setting that names code in `user_files`, its reference within their copy."""

    def take_along(self, key: str, reference: str | None) -> None:
        """Let the jobs find the code that the setting `key` names, if it is the user's."""
        if not reference or ":" not in reference:
            return
        module = reference.rpartition(":")[0]
        if is_loose_file(reference):
            self.copied_code[key] = self.user_files.add(reference)
        elif module.endswith(".py"):
            raise InputError(f"{key}: cannot load {module}: No such file")
        elif os.path.isdir(package := module.partition(".")[0]):  # in the working folder, where it is read
            self.sources.append(package)

    @property
    def absent(self) -> list[str]:
        """Sources that have to be downloaded or generated."""
        return [source for source in self.sources if not _local_paths(source)]

    @property
    def paths(self) -> list[Path]:
        """All that the nodes must see."""
        inputs = [path for source in self.sources for path in _local_paths(source)]
        paths = [self.output, *inputs]
        if not all(path.is_absolute() for path in paths):
            paths.append(self.task.cwd)
        for path in inputs:  # the files of a model in the Hub's cache are links to another folder
            paths += [file.resolve().parent for file in path.glob("*") if file.is_symlink()]
        if self.absent:
            paths += map(Path, hub_caches().values())
        return paths + [target.parent for target in self.user_files.links.values()]


def _local_paths(source: str) -> list[Path]:
    """The file or folder of that name, or the folders that hold a glob's matches."""
    name = os.path.expanduser(source)
    if os.path.exists(name):
        return [Path(name)]
    return sorted({Path(match).parent for match in glob.glob(name, recursive=True)})


def hub_caches() -> dict[str, str]:
    """The folders that downloads go to here, by the variable that names each."""
    from datasets.config import HF_DATASETS_CACHE
    from huggingface_hub.constants import HF_HUB_CACHE

    return {
        "HF_HUB_CACHE": os.path.abspath(HF_HUB_CACHE),
        "HF_DATASETS_CACHE": os.path.abspath(HF_DATASETS_CACHE),
    }


def place(
    arguments: list[str], rollout: RolloutSettings, ranks: int, output: Path, cluster: Cluster | None
) -> Task:
    """`ranks` on as few nodes as hold them, with the fleet beside them or on more nodes."""
    sglang = rollout.sglang
    fleet = _starts_fleet(rollout)
    # A container may have another home folder, and `~` in a setting must mean the same as it does here.
    environment = hub_caches() | {"HF_HUB_OFFLINE": "1", "HOME": str(Path.home())}
    task = Task(arguments=arguments, cwd=Path.cwd(), environment=environment)
    if fleet and sglang.nodes:
        if not cluster:
            raise InputError(f"rollout.sglang.nodes={sglang.nodes} needs a cluster")
        task.fleet_nodes = sglang.nodes
        task.fleet_arguments = [f"--wait={sglang.start_seconds}", str(output.absolute())]
    if cluster:
        task.nodes = math.ceil(ranks / cluster.gpus_per_node)
        on_each, spare = divmod(ranks, task.nodes)
        if spare:
            raise InputError(
                f"tensor × pipeline × data is {ranks} ranks, which do not divide evenly among {task.nodes} nodes "
                f"of {cluster.gpus_per_node} GPUs; change the parallel settings"
            )
        task.tasks_per_node = on_each if task.nodes > 1 else 1
        task.gpus_per_node = cluster.gpus_per_node if fleet and not sglang.colocated else on_each
        if fleet:
            assign_gpus(sglang, task.gpus_per_node, 0 if sglang.nodes else on_each)
    return task


def sglang_python(rollout: RolloutSettings, cluster: Cluster | None) -> list[str]:
    """As a setting, because the job runs a copy of the code, which has no `.venv-sglang` beside it."""
    if _starts_fleet(rollout) and not (cluster and cluster.image):
        return [f"rollout.sglang.python={find_python(rollout.sglang, cuda=False)}"]
    return []


def _starts_fleet(rollout: RolloutSettings) -> bool:
    return rollout.engine == "sglang" and not rollout.sglang.urls
