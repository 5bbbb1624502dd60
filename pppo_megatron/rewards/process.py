"""The parent's hold on one worker: starts it, meters each job, and replaces it when it is spent or lost."""

import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import psutil

from pppo_megatron.errors import RunError
from pppo_megatron.rewards.settings import GradingSettings

logger = logging.getLogger(__name__)

Job = tuple[str, tuple[str, ...]]
"""The name of a function in the worker, and its arguments."""

_TICK = 0.05
_START_SECONDS = 300
_ATTEMPTS = 3


class Worker:
    """Use it from one thread that outlives it: the process dies with the thread that started it."""

    def __init__(self, settings: GradingSettings, closing: threading.Event) -> None:
        self._settings, self._closing = settings, closing
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job | None) -> bool | None:
        """The verdict, or None if the job ran into a limit. With no job, only starts the process."""
        for _ in range(_ATTEMPTS):
            self._check_open()
            try:
                pid = self._process.pid if self._process else self._start()
                if job is None:
                    return None
                self._connection.send(job)
                kind, value = self._watch(psutil.Process(pid))
            except (EOFError, OSError, psutil.Error) as error:
                cause = f"exit status {self.stop()}" if self._process else str(error)
                logger.warning("A grading worker was lost (%s).", cause)
                continue
            if kind == "error":
                raise RunError(f"The verifier {self._settings.verifier or 'math-verify'} failed: {value}")
            if kind == "exhausted":
                self.stop()
            return value
        raise RunError(
            f"A grading worker was lost {_ATTEMPTS} times running ({cause}). "
            "Check that the machine has memory to spare and that the verifier does not crash."
        )

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever a verifier started
        self._connection.close()
        return process.wait()

    def _start(self) -> int:
        self._connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(os.getpid())]
        if self._settings.verifier is not None:
            arguments.append(self._settings.verifier)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pppo_megatron.rewards.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a verifier's prints must not mix with results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent alone
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0"},
            )
        answered = any(self._poll() for _ in range(int(_START_SECONDS / _TICK)))
        kind, reason = self._connection.recv() if answered else ("error", f"no sign in {_START_SECONDS} s")
        if kind == "error":
            self.stop()
            raise RunError(f"Cannot load {self._settings.verifier or 'math-verify'}: {reason}")
        return self._process.pid

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise RunError("The grader was closed before this response was graded.")

    def _poll(self) -> bool:
        self._check_open()
        return self._connection.poll(_TICK)

    def _watch(self, process: psutil.Process) -> tuple[str, Any]:
        """Charges the job for computing and for sleeping, but not for waiting its turn on a busy CPU."""
        spent, cpu, memory = 0.0, sum(process.cpu_times()[:2]), process.memory_info().rss
        while not self._poll():
            status, before, cpu = process.status(), cpu, sum(process.cpu_times()[:2])
            if status == psutil.STATUS_STOPPED:
                raise EOFError
            spent += _TICK if status == psutil.STATUS_SLEEPING else cpu - before
            grown = (process.memory_info().rss - memory) / 2**20
            if spent > self._settings.time_limit_seconds or grown > self._settings.memory_limit_mb:
                return "exhausted", None
        return self._connection.recv()
