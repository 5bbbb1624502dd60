"""The parent's handle on one grading process: starts it, talks to it, meters it and ends it."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import ForkingPickler
from typing import Any

import psutil

TICK_SECONDS = 0.05
"""How often a busy process is metered."""


class WorkerProcess:
    """Create it on a thread that outlives it: the process dies with the thread that started it."""

    def __init__(self, verifier: str) -> None:
        self.connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(os.getpid()), verifier]
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", "pppo_megatron.rewards.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a verifier's prints must not mix with results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent alone
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0"},
            )
        # A process that is stuck stops reading. Sending from another thread leaves ours free to notice.
        self._sender = ThreadPoolExecutor(1, "grader-sender")
        self._cpu_seconds = 0.0

    def send(self, message: Any) -> None:
        self._sender.submit(self.connection.send_bytes, ForkingPickler.dumps(message))

    def resident_mb(self) -> float:
        return self._process.memory_info().rss / 2**20

    def cpu_seconds_since_last_asked(self) -> float:
        times = self._process.cpu_times()
        before = self._cpu_seconds
        self._cpu_seconds = times.user + times.system
        return self._cpu_seconds - before

    def charge_for_tick(self) -> float:
        """The seconds that the last tick cost: computing and sleeping count, waiting for a CPU does not."""
        status = self._process.status()
        if status == psutil.STATUS_STOPPED:
            raise EOFError("the process was stopped")
        computed = self.cpu_seconds_since_last_asked()
        return TICK_SECONDS if status == psutil.STATUS_SLEEPING else computed

    def stop(self) -> int | None:
        """Kills the process, with whatever a verifier started, and returns its exit status."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._sender.shutdown(cancel_futures=True)
        self.connection.close()
        return self._process.wait()
