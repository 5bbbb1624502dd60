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
from pppo_megatron.errors import InputError, Interrupted, RunError
from pppo_megatron.model.settings import ParallelSettings
from pppo_megatron.world import joined_world, started_as_rank

GRACE_SECONDS = 10


def local_ranks(parallel: ParallelSettings, gpus: int) -> int:
    """How many ranks a layout needs on a machine with `gpus` GPUs."""
    ranks = parallel.ranks(gpus)
    if torch.cuda.is_available() and ranks > gpus:
        raise InputError(f"the parallel settings need {ranks} GPUs, and this machine has {gpus} for training")
    return ranks


def run_ranks[T](count: Callable[[], int], work: Callable[..., T], *arguments: Any) -> T:
    """Call `work(world, *arguments)` on every rank: those that torchrun started, or `count()` new ones.

    Returns what `work` returned in this process or, if new ranks were started, in the first of them.
    """
    if started_as_rank() or (size := count()) == 1:
        with joined_world() as world:
            return work(world, *arguments)
    context = multiprocessing.get_context("forkserver")
    preloaded = ["pppo_megatron.forkserver"]
    if not torch.cuda.is_available():  # with a GPU, importing could start CUDA before the fork
        preloaded.append("pppo_megatron.loop")
    context.set_forkserver_preload(preloaded)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ranks = [context.Process(target=_rank, args=(r, size, folder, work, arguments)) for r in range(size)]
        try:
            for rank in ranks:
                rank.start()
            _wait_for_all_or_a_failure(ranks)
            statuses = [rank.exitcode or 0 for rank in ranks]
        except (KeyboardInterrupt, SystemExit):  # Ctrl-C or SIGTERM: the ranks may take their time to save
            for rank in _alive(ranks):
                rank.terminate()
            _wait_for_all_or_a_failure(ranks)
            raise
        finally:
            _stop(_alive(ranks))
        _raise_first_failure(statuses, folder)
        return pickle.loads((folder / "result").read_bytes())


def _rank(rank: int, size: int, folder: Path, work: Callable[..., Any], arguments: tuple) -> None:
    """A rank's process. Its result or its exception reaches the parent as a file in `folder`."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and tells every rank
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["PPPO_RENDEZVOUS"] = f"file://{folder}/store"  # a TCP store would listen on every interface
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    start_logging()
    try:
        with joined_world() as world:
            result = work(world, *arguments)
        if rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result))
    except (Exception, Interrupted) as error:
        if not isinstance(error, InputError | RunError | OSError | Interrupted):
            error = RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}")
        (folder / str(rank)).write_bytes(pickle.dumps(error))
        (folder / str(rank)).rename(folder / f"failure-{time.time_ns()}")
        os._exit(1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _alive(ranks: list[Any]) -> list[Any]:
    return [rank for rank in ranks if rank.is_alive()]


def _wait_for_all_or_a_failure(ranks: list[Any]) -> None:
    while (alive := _alive(ranks)) and not any(rank.exitcode for rank in ranks):
        wait([rank.sentinel for rank in alive])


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
