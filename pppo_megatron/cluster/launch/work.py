"""What a launch is to run, on how many nodes, and what must be checked and fetched before it is queued."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pppo_megatron.cluster.launch.settings import Cluster
from pppo_megatron.cluster.launch.task import Task
from pppo_megatron.errors import InputError
from pppo_megatron.rollout.settings import RolloutSettings
from pppo_megatron.rollout.sglang.plan import assign_gpus, find_python


@dataclass(frozen=True)
class Work:
    name: str
    task: Task
    sources: list[str]
    """The files, folders and Hub ids that it reads."""
    output: Path
    """The folder that it writes in."""
    stage: Callable[[], object]
    """Checks the sources, and brings those on the Hub into the cache that the nodes will read."""
    progress: Path | None = None
    """A folder whose files change when work is saved."""
    plan: str = ""
    settings: str = ""

    @property
    def absent(self) -> list[str]:
        """Sources that have to be downloaded or generated."""
        return [source for source in self.sources if not os.path.exists(os.path.expanduser(source))]

    @property
    def paths(self) -> list[Path]:
        """All that the nodes must see."""
        named = [self.output, *(Path(s).expanduser() for s in self.sources if s not in self.absent)]
        # The files of a model in the Hub's cache are links to another folder.
        linked = [file.resolve().parent for path in named[1:] for file in path.glob("*") if file.is_symlink()]
        caches = map(Path, hub_caches().values()) if self.absent else []
        return [
            *named,
            *linked,
            *caches,
            *([] if all(path.is_absolute() for path in named) else [self.task.cwd]),
        ]


def hub_caches() -> dict[str, str]:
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
