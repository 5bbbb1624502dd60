"""avg@k on benchmarks, for a stored model or for the one under training."""

import logging
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from pppo_megatron.config import EvalConfig
from pppo_megatron.data.problem import Prompt
from pppo_megatron.evaluation.contamination import count_trained_questions
from pppo_megatron.evaluation.results import OTHERS, Evaluation, QuestionSamples, Result
from pppo_megatron.evaluation.samples import SavedSampler
from pppo_megatron.evaluation.statistics import accuracy, pass_at
from pppo_megatron.evaluation.subject import Subject
from pppo_megatron.evaluation.tables import evaluation_table
from pppo_megatron.ranks import run_ranks
from pppo_megatron.world import World

log = logging.getLogger(__name__)


def evaluate_on_this_machine(config: EvalConfig) -> list[Evaluation]:
    """Start the ranks that the engine needs, or join those of torchrun, and evaluate on them."""
    return run_ranks(lambda: engine_ranks(config), evaluate_model, config)


def engine_ranks(config: EvalConfig) -> int:
    """The embedded engine has a rank for each GPU. One rank drives all of SGLang's servers."""
    if config.rollout.engine == "embedded":
        return max(1, torch.cuda.device_count())
    return 1


def evaluate_model(world: World, config: EvalConfig) -> list[Evaluation]:
    """One rank's part of `pppo eval`."""
    with ExitStack() as stack:
        subject = Subject(config.model.path, config, world, stack)
        trained = world.lead(lambda: _trained_questions(subject))
        saved = stack.enter_context(subject.running())
        results = [
            evaluate_benchmark(saved, name, prompts, subject.cap, trained.get(name))
            for name, prompts in subject.prompts.items()
        ]
    if world.leads:
        print(evaluation_table(results).markdown())
        log.info("samples and results are in %s", saved.folder)
    return results


def evaluate_benchmark(
    saved: SavedSampler, name: str, prompts: list[Prompt], cap: int, trained_questions: int | None = None
) -> Evaluation:
    """Sample, grade and file one benchmark's result. All ranks call this together."""
    settings = saved.config.evaluation
    questions = saved.sample(name, prompts, settings.samples, cap)
    result = Evaluation(
        **saved.describe(name, prompts, settings.samples, cap),
        **summarize(questions, min(cap, settings.short_cap)),
        trained_questions=trained_questions,
    )
    if saved.sampler.world.leads:
        file_result(result, saved.folder)
    return result


def summarize(questions: list[QuestionSamples], short_cap: int) -> dict[str, Any]:
    """The figures of an `Evaluation`, by field. A validation logs some of the same."""
    grades = [question.correct for question in questions]
    count = len(grades[0])
    powers_of_two = [2**power for power in range(count.bit_length())]
    return {
        "accuracy": accuracy(grades),
        "short_cap": short_cap,
        "short_accuracy": accuracy([_right_within(short_cap, question) for question in questions]),
        "score": fmean(chain.from_iterable(question.scores for question in questions)),
        "pass_at": {k: pass_at(k, grades) for k in [*powers_of_two, count]},
        "mean_length": fmean(chain.from_iterable(question.lengths for question in questions)),
        "truncation_rate": fmean(chain.from_iterable(question.truncated for question in questions)),
        "exhausted": sum(sum(question.exhausted) for question in questions),
    }


def file_result(result: Result, folder: Path) -> None:
    """Save it, and say so if it is not where its benchmark's result usually is."""
    path = result.save(folder)
    if path.parent == folder / OTHERS:
        log.info("%s has a fuller result already, which stays; this one is %s", result.benchmark, path)


def _right_within(cap: int, question: QuestionSamples) -> list[bool]:
    return [right and length <= cap for right, length in zip(question.correct, question.lengths, strict=True)]


def _trained_questions(subject: Subject) -> dict[str, int]:
    if subject.origin.run is None or subject.step is None:
        return {}
    counts = count_trained_questions(subject.prompts, subject.origin.run, subject.step, subject.source.decode)
    for name, count in counts.items():
        if count:
            log.warning(
                "the run trained on %d of the %d questions of %s", count, len(subject.prompts[name]), name
            )
    return counts
