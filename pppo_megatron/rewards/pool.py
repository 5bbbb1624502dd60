"""The grader: settles plain cases at once, and hands the rest to worker processes."""

import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self

from pppo_megatron.data.problem import Problem
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rewards.choice import chosen_letter, letter
from pppo_megatron.rewards.extraction import MAX_ANSWER, final_reply, stated_answer
from pppo_megatron.rewards.notation import plain_verdict
from pppo_megatron.rewards.process import Job, Worker
from pppo_megatron.rewards.settings import GradingSettings

_OPTION = re.compile(r"[^(]{0,12}\([A-E]\)[ }$]*")


@dataclass(frozen=True, slots=True)
class Verdict:
    correct: bool
    exhausted: bool = False
    """The answer itself ran into the time or memory limit, which makes it wrong."""


class Grader:
    def __init__(self, settings: GradingSettings) -> None:
        self._settings = settings
        self._closing = threading.Event()
        # The executor adds a thread only when all are busy, and each thread keeps one process.
        self._threads = ThreadPoolExecutor(settings.workers, "grader")
        self._workers: dict[int, Worker] = {}
        self._shared = lru_cache(maxsize=8192)(lambda job: self._threads.submit(self._run, job))
        if settings.verifier is not None:
            try:
                self._threads.submit(self._run, None).result()
            except BaseException as error:
                self.close()
                if isinstance(error, RunError):
                    raise InputError(f"grading.verifier: {error}") from None
                raise

    def submit(self, problem: Problem, response: str, truncated: bool = False) -> Future[Verdict]:
        """Never blocks. A failure that is not the answer's fault comes through the future as RunError."""
        future: Future[Verdict] = Future()
        reply = None if truncated else final_reply(response)
        if reply is None:
            future.set_result(Verdict(False))
        elif self._settings.verifier:
            return self._threads.submit(self._run, ("verifier", (problem.question, response, problem.answer)))
        elif isinstance(outcome := _triage(problem, reply), bool):
            future.set_result(Verdict(outcome))
        else:
            # Equal jobs share one computation, but each caller has a future of its own to cancel.
            self._shared(outcome).add_done_callback(partial(_forward, future))
        return future

    def close(self) -> None:
        """Ends the workers. Responses still waiting fail with RunError."""
        self._closing.set()
        self._threads.shutdown()
        for worker in self._workers.values():
            worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, job: Job | None) -> Verdict:
        worker = self._workers.setdefault(threading.get_ident(), Worker(self._settings, self._closing))
        correct = worker.run(job)
        return Verdict(bool(correct), exhausted=correct is None)


def _triage(problem: Problem, reply: str) -> bool | Job:
    """The verdict where the text alone gives it, or else the job that will."""
    gold = problem.answer
    if len(gold) > MAX_ANSWER:
        return False
    if (problem.answer_type == "choice" or _OPTION.fullmatch(gold)) and (option := letter(gold)):
        return chosen_letter(reply) == option
    answer = stated_answer(reply)
    if answer is None:
        return ("reply", (gold, reply[-MAX_ANSWER:])) if reply.strip() else False
    verdict = plain_verdict(gold, answer)
    return ("answer", (gold, answer)) if verdict is None else verdict


def _forward(target: Future[Verdict], source: Future[Verdict]) -> None:
    if not target.set_running_or_notify_cancel():
        return
    if error := source.exception():
        target.set_exception(error)
    else:
        target.set_result(source.result())
