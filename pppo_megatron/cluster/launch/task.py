"""What each task of a job runs: `python -m pppo_megatron.cluster.launch.task LAUNCH_FOLDER`.

A job is one `srun`, whose first nodes train while any others only sample. In a NeMo-Run task group, whichever
part ended first would decide the job's result.
"""

import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from pppo_megatron import cli

SETTINGS, TASK, LOG = "settings.yaml", "task.json", "log.out"


class Task(BaseModel):
    """Users' text reaches the nodes in this file and the settings, and never through a shell."""

    arguments: list[str]
    """Those of `pppo`."""
    cwd: Path
    environment: dict[str, str]
    nodes: int = 1
    """Those that run `arguments`. On one node, the command starts its own ranks."""
    tasks_per_node: int = 1
    gpus_per_node: int = 1
    fleet_nodes: int = 0
    fleet_arguments: list[str] = []
    last_checkpoint: Path | None = None
    """Training also ends well when its deadline is near, and then this is not there."""


def run(task: Task, folder: Path) -> int:
    env = os.environ
    node = int(env["SLURM_NODEID"]) if task.nodes + task.fleet_nodes > 1 else 0
    if node >= task.nodes:
        return serve(task) if env["SLURM_LOCALID"] == "0" else 0
    rank = join_ranks(task) if task.nodes > 1 else 0
    arguments = task.arguments
    if task.last_checkpoint:
        arguments = [*arguments, str(folder / SETTINGS), f"deadline={env.get('PPPO_DEADLINE', 'null')}"]
    status = cli.main(arguments)
    if status == rank == 0 and (task.last_checkpoint is None or task.last_checkpoint.exists()):
        (folder / "finished").touch()
    return status


def join_ranks(task: Task) -> int:
    """Set what torchrun would. Slurm has already started the ranks, and torchrun would hide their statuses."""
    env = os.environ
    rank = int(env["SLURM_NODEID"]) * task.tasks_per_node + int(env["SLURM_LOCALID"])
    env.update(RANK=str(rank), WORLD_SIZE=str(task.nodes * task.tasks_per_node))
    env.update(LOCAL_RANK=env["SLURM_LOCALID"], LOCAL_WORLD_SIZE=str(task.tasks_per_node))
    env["MASTER_ADDR"] = env["PPPO_HEAD_NODE"]
    env["MASTER_PORT"] = str(20000 + int(env["SLURM_JOB_ID"]) % 10000)  # below those that Linux hands out
    env.setdefault("OMP_NUM_THREADS", "1")
    return rank


def serve(task: Task) -> int:
    from pppo_megatron.rollout.sglang import node

    sys.argv[1:] = task.fleet_arguments
    node.main()
    return 0


def main(folder: Path) -> None:
    task = Task.model_validate_json((folder / TASK).read_bytes())
    os.environ.update(task.environment)
    with suppress(FileNotFoundError):  # a container has it only where the run names a relative path
        os.chdir(task.cwd)
    try:
        status = run(task, folder)
    except Exception as error:
        traceback.print_exc()
        print(f"pppo: {type(error).__name__}: {error}", file=sys.stderr)
        status = 1
    if status:
        # The first failure is the job's. `srun` gives the highest status, which is of a task that it killed.
        with suppress(FileExistsError), (folder / "status").open("x") as file:
            file.write(str(status))
        sys.stdout.flush()
        os._exit(status)  # an orderly exit could wait for ranks that are stuck


if __name__ == "__main__":
    main(Path(sys.argv[1]))
