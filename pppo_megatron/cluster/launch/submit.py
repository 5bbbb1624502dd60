"""Handing work to NeMo-Run, for Slurm or for this machine."""

import logging
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nemo_run as run
import yaml
from invoke.exceptions import UnexpectedExit
from torchx.specs.api import is_terminal

from pppo_megatron.cluster.launch.jobs import Launch
from pppo_megatron.cluster.launch.settings import Cluster, plain
from pppo_megatron.cluster.launch.task import LOG, SETTINGS, TASK
from pppo_megatron.cluster.launch.work import Work
from pppo_megatron.errors import InputError

log = logging.getLogger(__name__)
PACKAGE = Path(__file__).parents[2]


def sbatch_script(work: Work, cluster: Cluster) -> str:
    """The script that `submit` would queue. Nothing is left on disk."""
    folder = _new_folder(work, cluster)
    with tempfile.TemporaryDirectory() as scratch:
        with _experiment(folder, _executor(work, cluster, folder), Path(scratch)) as experiment:
            experiment.dryrun(log=False, delete_exp_dir=False)
        return next(Path(scratch).rglob("*_sbatch.sh")).read_text()


def submit(work: Work, cluster: Cluster) -> Launch:
    """Write the launch's folder, and queue its first job."""
    folder = _new_folder(work, cluster)
    executor = _executor(work, cluster, folder)
    for path in work.paths:
        if not path.exists():  # which could not be mounted
            path.mkdir(parents=True)
    _write(work, folder, "python3" if cluster.image else sys.executable)
    try:
        with _experiment(folder, executor, folder) as experiment:
            experiment.run(detach=True)
    except UnexpectedExit as error:
        shutil.rmtree(folder)
        raise InputError(f"Slurm refused the job: {error.result.stderr.strip()}") from None
    log.info("queued %s; its scripts and log are in %s", folder.name, folder)
    return Launch(folder)


def run_here(work: Work) -> tuple[int, str]:
    """NeMo-Run's local executor. Returns the exit status, and what to say if it is not 0."""
    with tempfile.TemporaryDirectory(prefix="pppo-") as scratch:
        folder = Path(scratch) / "launch"
        _write(work, folder, sys.executable, f">>{shlex.quote(str(folder / LOG))} 2>&1")
        with _experiment(folder, run.LocalExecutor(), folder) as experiment:
            experiment.run()
            try:
                Launch(folder).show_log(lambda: not is_terminal(experiment.status(True)["job"]["status"]))
            finally:
                experiment.cancel("job")
        if (folder / "finished").exists():
            return 0, "finished"
        status = folder / "status"
        return (int(status.read_text()), "failed") if status.exists() else (1, "was killed")


@contextmanager
def _experiment(folder: Path, executor: run.Executor, home: Path) -> Iterator[run.Experiment]:
    quiet = {"clean_mode": True, "enable_goodbye_message": False, "skip_status_at_exit": True}
    with run.Experiment("pppo", base_dir=str(home), log_level="ERROR", **quiet) as experiment:
        experiment.add(run.Script(str(folder / "task.sh")), executor, name="job")
        yield experiment


def _executor(work: Work, cluster: Cluster, folder: Path) -> run.SlurmExecutor:
    options: dict[str, str | bool] = {}
    for option in cluster.sbatch:
        name, _, value = option.partition("=")
        options[name] = value or True
    return run.SlurmExecutor(
        account=cluster.account,
        partition=cluster.partition,
        time=cluster.time_limit,
        nodes=work.task.nodes + work.task.fleet_nodes,
        ntasks_per_node=work.task.tasks_per_node,
        gpus_per_node=work.task.gpus_per_node,
        additional_parameters=options | {"job_name": folder.name, "chdir": str(folder), "export": "ALL"},
        container_image=cluster.image,
        container_mounts=_mounts(cluster, [folder, *work.paths]) if cluster.image else [],
        setup_lines=f"source {folder}/code/{PACKAGE.name}/cluster/launch/chain.sh {folder}",
        srun_args=_srun_arguments(cluster, folder),
        job_name_prefix="pppo.",
        tunnel=run.LocalTunnel(job_dir=str(folder / "experiments")),
        packager=run.Packager(),  # the default would ship git's HEAD, without edits
        poll_estimated_start_time=False,
    )


def _srun_arguments(cluster: Cluster, folder: Path) -> list[str]:
    # A sampling node's spare tasks end at once, which NeMo-Run's `--wait=60` would make the end of the job.
    # Servers inherit their task's CPUs, so a task is bound to none.
    arguments = ["--wait=0", "--cpu-bind=none", f"--output={folder / LOG}", "--open-mode=append"]
    if cluster.image and "container-readonly" not in cluster.srun:
        arguments.append("--container-writable")  # Triton and SGLang compile kernels into the home folder
    return arguments + [f"--{option}" for option in cluster.srun]


def _mounts(cluster: Cluster, paths: list[Path]) -> list[str]:
    """Every path that the work names is the same inside the container as outside."""
    mounts = [mount if ":" in mount else f"{mount}:{mount}" for mount in cluster.mounts]
    shown = []
    for mount in mounts:
        source, target, *_ = mount.split(":")
        if source == target:
            shown.append(Path(source))
    needed = {Path(os.path.abspath(path)) for path in paths} | {path.resolve() for path in paths}
    for path in sorted(needed):
        if not any(path.is_relative_to(parent) for parent in shown):
            _check_plain(path, "cannot mount", "put a folder above it in the cluster file's `mounts`")
            shown.append(path)
            mounts.append(f"{path}:{path}")
    return mounts


def _new_folder(work: Work, cluster: Cluster) -> Path:
    _check_plain(cluster.folder, "cannot use job_dir", "choose another")
    name = re.sub(r"[^A-Za-z0-9.]+", "-", work.name).strip(".-")[:40]
    return cluster.folder / f"pppo-{name}-{time.strftime('%m%d')}-{secrets.token_hex(3)}"


def _check_plain(path: Path, problem: str, fix: str) -> None:
    try:
        if ":" in plain(str(path)):
            raise ValueError("a colon would divide it in two")
    except ValueError as error:
        raise InputError(f"{problem} {path}: {error}; {fix}") from None


def _write(work: Work, folder: Path, python: str, redirection: str = "") -> None:
    """With a copy of the code as it is now, so that later edits never reach a job that is still in the queue."""
    shutil.copytree(PACKAGE, folder / "code" / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    work.user_files.write(folder / "user")
    copied = {key: f"{folder}/user/{reference}" for key, reference in work.copied_code.items()}
    task = work.task.model_copy(deep=True)
    if work.settings:
        (folder / SETTINGS).write_text(
            yaml.safe_dump(work.settings | copied, sort_keys=False), encoding="utf-8"
        )
    else:
        task.arguments += [f"{key}={reference}" for key, reference in copied.items()]
    (folder / TASK).write_text(task.model_dump_json(indent=1), encoding="utf-8")
    if work.progress:
        (folder / "progress").symlink_to(work.progress.absolute())
    (folder / LOG).touch()
    command = shlex.join([python, "-P", "-u", "-m", f"{PACKAGE.name}.cluster.launch.task", str(folder)])
    (folder / "task.sh").write_text(
        f"export PYTHONPATH={shlex.quote(str(folder / 'code'))}${{PYTHONPATH:+:$PYTHONPATH}}\n"
        f"exec {command} {redirection}\n"
    )
