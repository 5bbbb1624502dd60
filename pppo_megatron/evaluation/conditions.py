"""Naming the prompts and the grader of an evaluation, so that like can be told from unlike."""

import hashlib

from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.data.settings import FormatSettings
from pppo_megatron.rewards.settings import GradingSettings


def describe_grader(fingerprint: str, settings: GradingSettings) -> str:
    """The reward's fingerprint, with the limits if running into them is part of what a verifier calls wrong."""
    if not (settings.user_verifier and settings.timeout_is_wrong):
        return fingerprint
    limits = settings.model_dump(include={"time_limit_seconds", "memory_limit_mb"}, exclude_none=True)
    return ", ".join([fingerprint, "time-outs wrong", *(f"{key}={value:g}" for key, value in limits.items())])


def prompts_digest(prompts: list[Prompt], wording: FormatSettings, grading: GradingSettings) -> str:
    """Of what is asked and what counts as right. A model's own tokenizer and chat template are no part of it."""
    facts: list[object] = [wording.instruction, wording.chat_template, wording.thinking, wording.stop]
    for prompt in prompts:
        problem = prompt.problem
        facts += [problem.id, problem.earlier, _question_and_answer(problem)]
        if grading.user_verifier:
            gold = None if problem.gold == problem.answer else problem.gold
            facts += [gold, sorted(problem.columns.items())]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _question_and_answer(problem: Problem) -> tuple[str, ...]:
    """The seed may shuffle multiple choices. Their id covers all options, and the right one is known by its text."""
    if problem.answer_type == "choice":
        _, is_listed, options = problem.question.rpartition(f"\n({problem.answer}) ")
        if is_listed:
            return (options.partition("\n")[0],)
    return problem.question, problem.answer, *problem.other_answers
