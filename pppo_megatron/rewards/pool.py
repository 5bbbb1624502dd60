"""The grader: settles plain cases at once, and hands the rest to worker processes."""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from pppo_megatron.data.problem import Problem
from pppo_megatron.rewards.choice import choice_reward, chosen_letter, letter
from pppo_megatron.rewards.extraction import final_reply, stated_answer
from pppo_megatron.rewards.maths import Comparison, without_algebra
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.signature import Signature
from pppo_megatron.rewards.verdict import UNFINISHED, Verdict
from pppo_megatron.rewards.workers import WorkerPool

_REMEMBERED_COMPARISONS = 8192


class Grader:
    """Scores responses with the reward that `settings` name. Close it, or use it in a `with` block.

    Attributes:
        columns: The columns that the verifier needs in `Problem.columns`.
        optional_columns: The columns that it takes if the set has them.
        needs_gold: Whether every problem must have a gold, as for the built-in rewards.
        reads_unfinished: Whether the text of a response that was cut off is needed.

    Raises:
        InputError: The user's verifier cannot be imported, or has the wrong signature.
    """

    def __init__(self, settings: GradingSettings) -> None:
        self._settings = settings
        self._workers = WorkerPool("math" if settings.verifier is None else settings.verifier, settings)
        self._signature = Signature() if settings.user_verifier is None else self._load_verifier()
        self._comparisons: OrderedDict[Comparison, Future[Verdict]] = OrderedDict()
        self._lock = threading.Lock()
        self.columns = self._signature.columns
        self.optional_columns = self._signature.optional_columns
        self.needs_gold = settings.user_verifier is None
        self.reads_unfinished = settings.grade_unfinished

    def submit(self, problem: Problem, response: str, truncated: bool = False) -> Future[Verdict]:
        """Starts to grade one response, and never blocks.

        Pass the verdicts of each question through `with_lowest_scores` before comparing their scores.

        Args:
            problem: What was asked.
            response: The whole response, thinking included.
            truncated: Whether the response was cut off by the cap.

        Returns:
            A future of the verdict. A failure that is not the answer's fault comes through it as RunError.
        """
        reply = None if truncated and not self.reads_unfinished else final_reply(response)
        if reply is None and not self.reads_unfinished:
            return _done(UNFINISHED)
        if self._settings.user_verifier is not None:
            return self._call_verifier(problem, response)
        golds = (problem.answer, *problem.other_answers)
        if self._settings.verifier == "math-verify":
            return self._workers.submit((problem.question, response, golds), {}, _subject(problem))
        if self._settings.verifier == "choice" or (self._settings.verifier is None and _is_choice(problem)):
            score = choice_reward(problem.question, response, golds)
            return _done(Verdict(score, score == 1))
        outcome = without_algebra(reply or "", golds)
        if isinstance(outcome, bool):
            return _done(Verdict(float(outcome), outcome))
        return self._compare(outcome, problem, response)

    def close(self) -> None:
        """Ends the workers. Responses still waiting fail with RunError."""
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_verifier(self) -> Signature:
        try:
            return self._workers.load()
        except BaseException:
            self.close()
            raise

    def _call_verifier(self, problem: Problem, response: str) -> Future[Verdict]:
        arguments: list[Any] = [problem.question, response]
        if self._signature.takes_gold:
            arguments.append(problem.gold if problem.gold is not None else problem.answer or None)
        wanted = self.columns + self.optional_columns
        columns = {name: problem.columns[name] for name in wanted if name in problem.columns}
        return self._workers.submit(tuple(arguments), columns, _subject(problem))

    def _compare(self, comparison: Comparison, problem: Problem, response: str) -> Future[Verdict]:
        """Equal comparisons share one computation, but each caller has a future of its own to cancel."""
        with self._lock:
            if comparison not in self._comparisons:
                arguments = (problem.question, response, comparison.golds)
                self._comparisons[comparison] = self._workers.submit(arguments, {}, _subject(problem))
            self._comparisons.move_to_end(comparison)
            shared = self._comparisons[comparison]
            if len(self._comparisons) > _REMEMBERED_COMPARISONS:
                self._comparisons.popitem(last=False)
        future: Future[Verdict] = Future()
        shared.add_done_callback(partial(_forward, future))
        return future


def extracted_answer(problem: Problem, response: str) -> str | None:
    """The answer that the built-in rewards read in a response: a letter, a box's content or an answer line.

    None if the thinking is unclosed or no answer is stated. It starts no process and does no algebra.
    """
    reply = final_reply(response)
    if reply is None:
        return None
    return chosen_letter(reply) if _is_choice(problem) else stated_answer(reply) or None


def _is_choice(problem: Problem) -> bool:
    return problem.answer_type == "choice" and letter(problem.answer) is not None


def _subject(problem: Problem) -> str:
    return f"problem {problem.id} ({problem.question[:60]!r})"


def _done(verdict: Verdict) -> Future[Verdict]:
    future: Future[Verdict] = Future()
    future.set_result(verdict)
    return future


def _forward(target: Future[Verdict], source: Future[Verdict]) -> None:
    if not target.set_running_or_notify_cancel():
        return
    if error := source.exception():
        target.set_exception(error)
    else:
        target.set_result(source.result())
