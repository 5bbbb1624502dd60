"""A recipe's model and data, read and checked against each other. No weight is loaded."""

import logging
from dataclasses import dataclass
from pathlib import Path

from pppo_megatron.config import Config
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.data.prompts import build_prompts
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import FormatSettings
from pppo_megatron.data.splits import hold_out
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.sets import benchmark_prompts, read_benchmarks, without_benchmarks
from pppo_megatron.model.layout import check_layout
from pppo_megatron.model.source import open_model
from pppo_megatron.rewards.extraction import MAX_ANSWER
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


def read_inputs(config: Config, ranks: int) -> Inputs:
    if config.toy_task:
        make_toy_task(Path(config.toy_task).expanduser())
    problems = read_problems(config.data, config.seed, config.algorithm.method.reward != "self_certainty")
    like = FormatSettings(**config.data.wording)
    benchmarks = read_benchmarks(config.evaluation, like, config.seed)
    problems = without_benchmarks(problems, benchmarks)
    if not config.grading.verifier:
        problems = _gradable(problems, config.data.train)
    source = open_model(config.model.path)
    check_layout(config.parallel, source.config, ranks)
    prompts = build_prompts(problems, source.tokenizer, config.data)
    evaluated = benchmark_prompts(
        benchmarks if config.evaluation.every else {}, source, config.evaluation, like
    )
    longest = max(len(prompt.ids) for some in (prompts, *evaluated.values()) for prompt in some)
    cap = config.rollout.max_response_tokens
    if longest + cap > (positions := source.config.max_position_embeddings):
        raise InputError(
            f"rollout.max_response_tokens={cap} after a prompt of {longest} tokens is more than the model's "
            f"{positions} positions; lower it or data.max_prompt_tokens"
        )
    train, validation = hold_out(prompts, config.validation.size if problems[0].answer else 0, config.seed)
    log.info("%d questions to train on, %d held out for validation", len(train), len(validation))
    return Inputs(source.folder, train, validation, evaluated, longest + cap)


def _gradable(problems: list[Problem], name: str) -> list[Problem]:
    """The built-in rules would mark every response to the others wrong."""
    kept = [problem for problem in problems if len(problem.answer) <= MAX_ANSWER]
    if not kept:
        raise InputError(f"{name}: every answer is over {MAX_ANSWER} characters; set data.answer_column")
    if dropped := len(problems) - len(kept):
        log.warning("%s: dropped %d problems whose answer is over %d characters", name, dropped, MAX_ANSWER)
    return kept
