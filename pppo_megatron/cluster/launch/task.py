"""What each task of a job runs: `python -m pppo_megatron.cluster.launch.task LAUNCH_FOLDER`.

A job is one `srun`, whose first nodes train while any others only sample. In a NeMo-Run task group, whichever
part ended first would decide the job's result.
"""

import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from pppo_megatron import cli
from pppo_megatron.errors import NoProgress

SETTINGS = "settings.yaml"
TASK = "task.json"
LOG = "log.out"
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
CACHE_VARIABLES = (
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "SGLANG_CACHE_DIR",
    "SGLANG_JIT_CACHE_DIR",
    "XDG_CACHE_HOME",
)
"""Where compiled kernels are kept, by default in the home folder. SGLang puts its libraries' under its own."""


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
    """Do this task's part of the job, and return its exit status."""
    env = os.environ
    node = int(env["SLURM_NODEID"]) if task.nodes + task.fleet_nodes > 1 else 0
    if node >= task.nodes:
        return serve(task) if env["SLURM_LOCALID"] == "0" else 0
    rank = join_ranks(task) if task.nodes > 1 else 0
    arguments = task.arguments
    if task.last_checkpoint:
        arguments = [*arguments, str(folder / SETTINGS), f"deadline={env.get('PPPO_DEADLINE', 'null')}"]

    def end_the_chain_if_hopeless(error: Exception) -> None:
        if isinstance(error, NoProgress):
            (folder / "no-progress").touch()

    status = cli.main(arguments, on_error=end_the_chain_if_hopeless)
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
    """Run this node's SGLang servers until the trainer ends."""
    from pppo_megatron.rollout.sglang import node

    # If Slurm's SIGTERM ended this task, `srun` would kill the trainer while that is saving.
    signal.signal(signal.SIGTERM, lambda *_: None)
    sys.argv[1:] = task.fleet_arguments
    node.main()
    return 0


def prepare_environment(task: Task, folder: Path) -> None:
    """Undo what a container or the launching shell may have left that would mislead the run."""
    env = os.environ
    env.update(task.environment)
    for name in RANK_VARIABLES:  # Pyxis and enroot set some for any task in an NGC image
        env.pop(name, None)
    if not os.access(os.path.expanduser("~"), os.W_OK):
        caches = folder / "caches" / env.get("SLURM_NODEID", "0")  # nodes that shared one would race
        caches.mkdir(parents=True, exist_ok=True)
        for name in CACHE_VARIABLES:
            env.setdefault(name, str(caches / name.lower()))


def main(folder: Path) -> None:
    task = Task.model_validate_json((folder / TASK).read_bytes())
    prepare_environment(task, folder)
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
