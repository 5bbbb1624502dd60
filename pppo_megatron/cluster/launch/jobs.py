"""A launch that has been queued: its state, its log, and cancelling it. Slurm's accounting is never needed."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pppo_megatron.cluster.launch.settings import Cluster
from pppo_megatron.cluster.launch.task import LOG, TASK
from pppo_megatron.errors import InputError, RunError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A chain of jobs, all named as their folder is."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    def queued(self) -> list[str]:
        """A line for each of its jobs that is waiting or running."""
        return _slurm(
            "squeue", "--me", "--all", "--noheader", f"--name={self.name}", "--format=job %i is %T on %R"
        )

    def history(self) -> list[tuple[int | None, str]]:
        """How each job ended, with the launch's exit status if it was the last."""
        path = self.folder / "history"
        lines = path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []
        endings = []
        for line in lines:
            job, status, text = line.split("\t", 2)
            endings.append((None if status == "-" else int(status), f"job {job} {text}"))
        return endings

    def outcome(self) -> tuple[int, str]:
        """The exit status of a launch with nothing left in the queue, and how its last job ended."""
        for status, text in self.history()[-1:]:
            if status is not None:
                return status, text
        return 143, "its last job left no record: it was cancelled before it began, or its node was lost"

    def describe(self) -> str:
        """Its name, how each job ended, and what is still in the queue."""
        queued = self.queued()
        lines = [text for _, text in self.history()]
        if not queued and (last := self.outcome()[1]) not in lines:
            lines.append(last)
        return "\n  ".join([self.name, *lines, *queued])

    def is_active(self) -> bool:
        try:
            return bool(self.queued())
        except RunError as error:  # jobs outlive a controller that is down
            log.warning("%s", error)
            return True

    def show_log(self, goes_on: Callable[[], bool] = lambda: False) -> None:
        """Print the log, and what is added to it for as long as `goes_on()`."""
        started = time.monotonic()
        with (self.folder / LOG).open(errors="replace") as file:
            while True:
                more = goes_on()
                sys.stdout.writelines(file)
                sys.stdout.flush()
                if not more:
                    return
                time.sleep(min(0.5 + (time.monotonic() - started) / 100, 15))  # gentle on the controller

    def cancel(self) -> None:
        (self.folder / "cancelled").touch()  # stops a successor that is being queued just now
        _slurm("scancel", f"--user={os.getuid()}", f"--name={self.name}")


def find_launches(cluster: Cluster, name: str | None) -> list[Launch]:
    """The launch of that name, or all of them, oldest first."""
    tasks = sorted(cluster.folder.glob(f"*/{TASK}"), key=lambda path: path.stat().st_mtime)
    if found := [Launch(task.parent) for task in tasks if name in (None, task.parent.name)]:
        return found
    raise InputError(f"there is no launch{f' named {name!r}' if name else ''} in {cluster.folder}")


def exit_as(outcomes: dict[str, tuple[int, str]]) -> None:
    """Exit as the first launch that failed did, if any did."""
    failed = {name: outcome for name, outcome in outcomes.items() if outcome[0]}
    for name, (_, text) in failed.items():
        print(f"pppo: {name}: {text}", file=sys.stderr)
    for status, _ in failed.values():
        sys.exit(status)


def follow(launches: list[Launch]) -> None:
    """Print each launch's log until it ends, and then exit as the first that failed did."""
    try:
        for launch in launches:
            launch.show_log(launch.is_active)
    except KeyboardInterrupt:
        log.warning("the jobs go on; `pppo job` shows or cancels them")
        raise
    exit_as({launch.name: launch.outcome() for launch in launches})


def _slurm(*command: str) -> list[str]:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.splitlines()
