"""Starting a run's ranks on this machine, and stopping all of them when one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from pppo_megatron.console import start_logging
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.model.settings import ParallelSettings
from pppo_megatron.world import joined_world

GRACE_SECONDS = 10


def local_ranks(parallel: ParallelSettings, gpus: int) -> int:
    ranks = parallel.ranks(gpus)
    if torch.cuda.is_available() and ranks > gpus:
        raise InputError(f"the parallel settings need {ranks} GPUs, and this machine has {gpus} for training")
    return ranks


def run_ranks(count: Callable[[], int], work: Callable[..., None], *arguments: Any) -> None:
    """Call `work(world, *arguments)` on every rank: those that torchrun started, or `count()` new ones."""
    if "RANK" in os.environ or (size := count()) == 1:
        with joined_world() as world:
            work(world, *arguments)
        return
    context = multiprocessing.get_context("forkserver")
    # Import once for all ranks, except on a GPU, where that could start CUDA before the fork.
    context.set_forkserver_preload(
        ["pppo_megatron.quiet"] + ["pppo_megatron.loop"] * (not torch.cuda.is_available())
    )
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(r, size, Path(folder), work, arguments)) for r in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            while not any(r.exitcode for r in ranks) and (
                alive := [r.sentinel for r in ranks if r.is_alive()]
            ):
                wait(alive)
            statuses = [rank.exitcode or 0 for rank in ranks]
        finally:
            _stop([rank for rank in ranks if rank.is_alive()])
        _raise_first_failure(statuses, Path(folder))


def _rank(rank: int, size: int, folder: Path, work: Callable[..., None], arguments: tuple) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent hears Ctrl-C too, and stops every rank
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["PPPO_RENDEZVOUS"] = f"file://{folder}/store"  # a TCP store would listen on every interface
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    start_logging()
    try:
        with joined_world() as world:
            work(world, *arguments)
    except Exception as error:
        if not isinstance(error, InputError | RunError | OSError):
            error = RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}")
        (folder / str(rank)).write_bytes(pickle.dumps(error))
        (folder / str(rank)).rename(folder / f"failure-{time.time_ns()}")
        os._exit(1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _stop(ranks: list[Any]) -> None:
    for rank in ranks:
        rank.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
        rank.kill()  # one that is stuck in a collective never gets to handle the signal
        rank.join()


def _raise_first_failure(statuses: list[int], folder: Path) -> None:
    """The other ranks' failures only follow from the first."""
    for rank, status in enumerate(statuses):
        if status < 0:
            raise RunError(f"rank {rank} was killed by {signal.Signals(-status).name}; run again to resume")
    if failures := sorted(folder.glob("failure-*")):
        raise pickle.loads(failures[0].read_bytes())
    if any(statuses):
        raise RunError("a rank was stopped; run again to resume")
