"""Runs the calls of one reward function in worker processes, under limits of time and memory.

Each process has a supervising thread here. A fault never becomes a score: the call is tried again, and
then fails with RunError.
"""

import itertools
import logging
import math
import os
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import psutil

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rewards.fingerprint import describe
from pppo_megatron.rewards.process import TICK_SECONDS, WorkerProcess
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.signature import Signature
from pppo_megatron.rewards.verdict import EXHAUSTED, Verdict

log = logging.getLogger(__name__)

_START_SECONDS = 600
_ATTEMPTS = 3
_CLOSED = "The grader was closed before this response was graded."


@dataclass(frozen=True)
class Limits:
    """The settings' limits, with the defaults that suit the reward filled in."""

    workers: int
    seconds: float
    memory_mb: int
    exhausted_is_wrong: bool

    @classmethod
    def of(cls, settings: GradingSettings) -> "Limits":
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        share_of_cores = len(os.sched_getaffinity(0)) // ranks_here
        is_users = settings.user_verifier is not None
        built_in_seconds = 10 if settings.verifier == "math-verify" else 1.5
        return cls(
            workers=settings.workers or min(max(share_of_cores, 2), 16),
            seconds=settings.time_limit_seconds or (300 if is_users else built_in_seconds),
            memory_mb=settings.memory_limit_mb or (8192 if is_users else 1024),
            exhausted_is_wrong=settings.timeout_is_wrong or not is_users,
        )


@dataclass
class _Call:
    arguments: tuple[Any, ...]
    columns: dict[str, Any]
    subject: str
    """The problem, as a message names it."""
    future: Future[Verdict] = field(default_factory=Future)
    failures: int = 0
    seconds: float = 0.0
    """What the current attempt has been charged."""


class WorkerPool:
    """Starts another process whenever the calls that wait need one, up to `grading.workers`."""

    def __init__(self, verifier: str, settings: GradingSettings) -> None:
        self.verifier = verifier
        self.limits = Limits.of(settings)
        self.waiting: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self.closing = threading.Event()
        self.calls_at_once = 1
        self._settings = settings
        self._fingerprint = ""
        self._threads: list[threading.Thread] = []
        self._unanswered: set[Future[Verdict]] = set()
        self._lock = threading.Lock()

    def load(self) -> Signature:
        """Starts the first process now, and waits for it. Raises InputError if the function is unfit."""
        loaded: Future[Signature] = Future()
        self._fingerprint = describe(self._settings)
        self._add_worker(loaded)
        try:
            signature = loaded.result()
        except InputError as error:
            raise InputError(f"grading.verifier={self.verifier}: {error}") from None
        if signature.is_async:
            self.calls_at_once = self._settings.async_calls
        return signature

    def submit(self, arguments: tuple[Any, ...], columns: dict[str, Any], subject: str) -> Future[Verdict]:
        call = _Call(arguments, columns, subject)
        with self._lock:
            if self.closing.is_set():
                raise RunError(_CLOSED)
            self._unanswered.add(call.future)
            call.future.add_done_callback(self._unanswered.discard)
            self.waiting.put(call)
            needed = math.ceil(len(self._unanswered) / self.calls_at_once)
            if len(self._threads) < min(needed, self.limits.workers):
                self._add_worker(None)
        return call.future

    def refuse_edited_verifier(self) -> None:
        """A process that starts late must not grade by other code than the earlier ones."""
        if self._fingerprint and describe(self._settings) != self._fingerprint:
            raise InputError("its file was edited during the run")

    def close(self) -> None:
        with self._lock:
            self.closing.set()
        for _ in self._threads:
            self.waiting.put(None)
        for thread in self._threads:
            thread.join()
        for future in self._unanswered.copy():
            if future.running() or future.set_running_or_notify_cancel():
                future.set_exception(RunError(_CLOSED))

    def _add_worker(self, loaded: Future[Signature] | None) -> None:
        thread = threading.Thread(target=_Supervisor(self).run, args=[loaded], name="grader", daemon=True)
        self._threads.append(thread)
        thread.start()


class _Supervisor:
    """Feeds one process with calls, and replaces it when it is lost or runs into a limit."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._process: WorkerProcess | None = None
        self._numbers = itertools.count()
        self._running: dict[int, _Call] = {}
        self._retries: list[_Call] = []
        """Calls to run again, each alone, so that the next fault is known to be that call's."""

    def run(self, loaded: Future[Signature] | None) -> None:
        try:
            if loaded is not None:
                self._report_signature(loaded)
            while not self._pool.closing.is_set():
                is_retry = bool(self._retries)
                call = self._retries.pop() if is_retry else self._next_call(wait=True)
                if call is not None:
                    self._attempt(call, alone=is_retry)
        finally:
            self._stop()

    def _report_signature(self, loaded: Future[Signature]) -> None:
        try:
            loaded.set_result(self._start())
        except (EOFError, OSError):
            loaded.set_exception(InputError(f"its process ended on loading it (exit status {self._stop()})"))
        except Exception as error:
            loaded.set_exception(error)

    def _next_call(self, wait: bool) -> _Call | None:
        """The next call that has not been cancelled. None if there is none yet, or the pool is closing."""
        while True:
            try:
                call = self._pool.waiting.get(block=wait)
            except queue.Empty:
                return None
            if call is None:
                self._pool.waiting.put(None)  # for whichever thread is still blocked
                return None
            if call.future.running() or call.future.set_running_or_notify_cancel():
                return call

    def _attempt(self, call: _Call, alone: bool) -> None:
        number = next(self._numbers)
        self._running[number] = call
        try:
            if self._process is None:
                self._start()
            self._serve(number, alone)
        except (EOFError, OSError, psutil.Error) as error:
            status = self._stop()
            cause = str(error) if status is None else f"exit status {status}"
            remedy = "Check that the machine has memory to spare and that the verifier does not crash."
            self._recover(f"lost its process ({cause})", remedy, is_limit=False)
        except _OverLimit as limit:
            self._stop()
            remedy = (
                f"Raise {limit.setting}, or set grading.timeout_is_wrong=true if the response is to blame."
            )
            self._recover(limit.description, remedy, is_limit=True)
        except Exception as error:
            self._stop()
            while self._running:
                self._fail(self._running.popitem()[1], f"could not be called: {error}")

    def _serve(self, first: int, alone: bool) -> None:
        """Runs the call numbered `first`, and others beside it if the function is async, until all return."""
        process = self._process
        assert process is not None
        process.cpu_seconds_since_last_asked()
        resident_mb = process.resident_mb()
        self._send(process, first)
        next_tick = time.monotonic() + TICK_SECONDS
        while self._running and not self._pool.closing.is_set():
            while not alone and len(self._running) < self._pool.calls_at_once:
                if (call := self._next_call(wait=False)) is None:
                    break
                number = next(self._numbers)
                self._running[number] = call
                self._send(process, number)
            if process.connection.poll(max(next_tick - time.monotonic(), 0)):
                self._answer(*process.connection.recv())
            else:
                self._meter(process, resident_mb)
                next_tick = time.monotonic() + TICK_SECONDS

    def _send(self, process: WorkerProcess, number: int) -> None:
        call = self._running[number]
        call.seconds = 0.0
        process.send((number, call.arguments, call.columns))

    def _answer(self, number: int, outcome: Verdict | str) -> None:
        if isinstance(outcome, str):
            self._fail(self._running.pop(number), outcome)
        elif outcome.exhausted:
            raise _OverLimit("ran out of memory", "grading.memory_limit_mb")
        else:
            self._running.pop(number).future.set_result(outcome)

    def _meter(self, process: WorkerProcess, resident_mb: float) -> None:
        limits = self._pool.limits
        charge = process.charge_for_tick()
        for call in self._running.values():
            call.seconds += charge
            if call.seconds > limits.seconds:
                raise _OverLimit(f"took more than {limits.seconds:g} s", "grading.time_limit_seconds")
        if process.resident_mb() - resident_mb > limits.memory_mb:
            raise _OverLimit(f"took more than {limits.memory_mb} MB", "grading.memory_limit_mb")

    def _recover(self, fault: str, remedy: str, is_limit: bool) -> None:
        """Decides what becomes of the calls that were running when their process ended."""
        call, *others = self._running.values()
        self._running.clear()
        if others:
            # Any of them may be to blame. The oldest is tried alone, and the others wait their turn again.
            self._retries.append(call)
            for other in others:
                self._pool.waiting.put(other)
            return
        if is_limit and self._pool.limits.exhausted_is_wrong:
            call.future.set_result(EXHAUSTED)
            return
        call.failures += 1
        if call.failures == _ATTEMPTS:
            self._fail(call, f"{fault}, {_ATTEMPTS} times running. {remedy}")
        else:
            log.warning("The verifier %s on %s. Trying again.", fault, call.subject)
            self._retries.append(call)

    def _fail(self, call: _Call, fault: str) -> None:
        call.future.set_exception(RunError(f"On {call.subject}, the verifier {self._pool.verifier} {fault}"))

    def _start(self) -> Signature:
        self._process = WorkerProcess(self._pool.verifier)
        deadline = time.monotonic() + _START_SECONDS
        while not self._process.connection.poll(TICK_SECONDS):
            if self._pool.closing.is_set():
                raise RunError(_CLOSED)
            if time.monotonic() > deadline:
                raise InputError(f"it did not load in {_START_SECONDS} s")
        greeting = self._process.connection.recv()
        if isinstance(greeting, str):
            raise InputError(greeting)
        self._pool.refuse_edited_verifier()
        return greeting

    def _stop(self) -> int | None:
        """Ends the process, if there is one, and returns its exit status."""
        if self._process is None:
            return None
        status = self._process.stop()
        self._process = None
        return status


@dataclass
class _OverLimit(Exception):
    description: str
    setting: str
