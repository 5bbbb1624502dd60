"""A recipe's model and data, read and checked against each other. No weight is loaded."""

import hashlib
import logging
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pppo_megatron.config import Config
from pppo_megatron.data.overlap import without_problems
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.data.prompts import build_prompts
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.data.splits import draw, hold_out
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.reading import read_like_training
from pppo_megatron.evaluation.sets import benchmark_prompts, without_benchmarks
from pppo_megatron.model.layout import check_layout
from pppo_megatron.model.source import open_model
from pppo_megatron.rewards.extraction import MAX_ANSWER
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.toy.make import make_toy_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    model_folder: Path
    train: list[Prompt]
    validation: list[Prompt]
    benchmarks: dict[str, list[Prompt]]
    """Those to evaluate on during training."""
    context: int
    """The longest prompt and response together."""
    graded: bool
    """False for a set without golds that the grader would need."""

    def prompts_digest(self) -> str:
        """Of the prompts' tokens and their answers, in order."""
        return _digest([(prompt.ids, prompt.problem.answer) for prompt in self.train + self.validation])

    def columns_digest(self) -> str:
        """Of what else a user's verifier reads of the rows."""
        problems = (prompt.problem for prompt in self.train + self.validation)
        return _digest([(problem.gold, sorted(problem.columns.items())) for problem in problems])


def read_inputs(
    config: Config, ranks: int, grader: Grader | None = None, model: Path | None = None
) -> Inputs:
    """Read the problems, and make prompts of them for the model.

    Args:
        ranks: How many ranks the model must divide among.
        grader: Says which columns its verifier reads. A launch has none, as it runs no verifier.
        model: A checkpoint whose config and tokenizer take the place of `model.path`'s.
    """
    if config.toy_task:
        make_toy_task(Path(config.toy_task).expanduser())
    problems = _read(config.data, config, grader, need_golds=config.algorithm.method.needs_golds)
    wording = FormatSettings(**config.data.wording, gold=config.data.gold)
    # A benchmark that is only kept out of training need not have the verifier's columns.
    benchmark_grader = grader if config.evaluation.every else None
    benchmarks = read_like_training(
        config.evaluation, wording, config.data, config.seed, config.grading, benchmark_grader
    )
    problems = without_benchmarks(problems, benchmarks, config.data)
    held_out: list[Problem] = []
    if config.validation.data and config.validation.size:
        data = config.data.for_sources(config.validation.data, config.validation.split)
        held_out = _read(data, config, grader, need_golds=True)
        problems = without_problems(problems, held_out)
        if not problems:
            raise InputError(
                "every question of data.train is in validation.data, so none is left to train on"
            )

    source = open_model(str(model or config.model.path))
    check_layout(config.parallel, source.config, ranks)
    train = build_prompts(problems, source.tokenizer, config.data)
    graded = bool(problems[0].answer or config.grading.user_verifier)
    if held_out:
        validation = build_prompts(held_out, source.tokenizer, config.data)
        validation = draw(validation, 0, min(len(validation), config.validation.size), config.seed)
    else:
        train, validation = hold_out(train, config.validation.size if graded else 0, config.seed)
    evaluated = {}
    if config.evaluation.every:
        evaluated = benchmark_prompts(benchmarks, source, config.evaluation, wording)

    longest = max(len(prompt.ids) for prompt in chain(train, validation, *evaluated.values()))
    cap, positions = config.rollout.max_response_tokens, source.config.max_position_embeddings
    if longest + cap > positions:
        raise InputError(
            f"rollout.max_response_tokens={cap} after a prompt of {longest} tokens is more than the model's "
            f"{positions} positions; lower it or data.max_prompt_tokens"
        )
    log.info("%d questions to train on, %d held out for validation", len(train), len(validation))
    return Inputs(source.folder, train, validation, evaluated, longest + cap, graded)


def _read(data: DataSettings, config: Config, grader: Grader | None, need_golds: bool) -> list[Problem]:
    if not config.grading.user_verifier:
        return _gradable(read_problems(data, config.seed, need_golds), data.name)
    columns, optional = (grader.columns, grader.optional_columns) if grader else ((), ())
    return read_problems(data, config.seed, False, columns, optional, for_verifier=True)


def _gradable(problems: list[Problem], name: str) -> list[Problem]:
    """Less those whose gold is so long that the built-in rules would mark every response wrong."""
    kept = [problem for problem in problems if len(problem.answer) <= MAX_ANSWER]
    if not kept:
        raise InputError(f"{name}: every answer is over {MAX_ANSWER} characters; set data.answer_column")
    if dropped := len(problems) - len(kept):
        log.warning("%s: dropped %d problems whose answer is over %d characters", name, dropped, MAX_ANSWER)
    return kept


def _digest(values: list) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
