"""Benchmarks as problems and prompts, and keeping their questions out of training."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pppo_megatron.data.overlap import known_keys, loose_key, question_key  # noqa: F401
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.data.prompts import build_prompts
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import BENCHMARKS, benchmark_data, benchmark_name, benchmark_title
from pppo_megatron.evaluation.settings import EvaluationSettings

if TYPE_CHECKING:
    from pppo_megatron.model.source import ModelSource

log = logging.getLogger(__name__)

SHIPPED_KEYS = Path(__file__).with_name("benchmark_keys.txt")


def read_benchmarks(
    settings: EvaluationSettings, like: FormatSettings, seed: int, **needs: Any
) -> dict[str, list[Problem]]:
    """Each benchmark's problems, by the name, path or id that it was given as. `needs` go to `read_problems`."""
    problems = {}
    for source in settings.benchmarks:
        try:
            problems[source] = read_problems(benchmark_data(source, like), seed, **needs)
        except InputError as error:
            raise InputError(f"benchmark {error}\n{_advice(source)}") from error
    return problems


def _advice(source: str) -> str:
    named = BENCHMARKS.get(source)
    if not named:
        return f"The benchmarks with names are {', '.join(BENCHMARKS)}."
    advice = f"Or leave {source} out of evaluation.benchmarks, or put a local copy in its place."
    if named.gated:
        page = f"https://huggingface.co/datasets/{named.hub_id}"
        return f"{named.title} is gated: accept its terms at {page} and set HF_TOKEN. {advice}"
    return advice


def benchmark_prompts(
    benchmarks: dict[str, list[Problem]],
    model: "ModelSource",
    settings: EvaluationSettings,
    like: FormatSettings,
) -> dict[str, list[Prompt]]:
    """Each benchmark's prompts, by the name of its results. Only one too long for the model itself is dropped."""
    room = {"max_prompt_tokens": model.config.max_position_embeddings - 1}
    return {
        benchmark_name(source): build_prompts(
            problems[: settings.questions],
            model.tokenizer,
            benchmark_data(source, like).model_copy(update=room),
        )
        for source, problems in benchmarks.items()
    }


def shipped_keys() -> dict[str, set[str]]:
    """The `question_key` of each question of the paper's four maths benchmarks, by the benchmark's name."""
    keys: dict[str, set[str]] = {}
    for line in SHIPPED_KEYS.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            name, key = line.split()
            keys.setdefault(name, set()).add(key)
    return keys


def without_benchmarks(
    problems: Sequence[Problem], benchmarks: dict[str, list[Problem]], settings: DataSettings | None = None
) -> list[Problem]:
    """The training problems, less the benchmark questions that `data.drop_benchmarks` keeps out.

    `benchmarks` are those that the run evaluates on. The paper's four are known by their shipped keys.
    """
    which = settings.drop_benchmarks if settings else "all"
    if which == "none" or (which == "evaluated" and not benchmarks):
        return list(problems)
    held_out = {}
    for source, held in benchmarks.items():
        held_out[source] = {problem.question_id for problem in held} | {
            question_key(problem) for problem in held
        }
    if which == "all":
        for name, keys in shipped_keys().items():
            held_out[benchmark_title(name)] = keys

    kept = [(problem, _keys(problem, settings)) for problem in problems]
    for name, held_keys in held_out.items():
        before = len(kept)
        kept = [(problem, keys) for problem, keys in kept if keys.isdisjoint(held_keys)]
        if not kept:
            raise InputError(
                f"every question of data.train is in evaluation.benchmarks or in one of the paper's ({name}), so "
                "none is left to train on. If you mean to train on them, set data.drop_benchmarks=none."
            )
        if len(kept) < before or name in benchmarks:
            log.info("dropped %d training questions that are in %s", before - len(kept), name)
    return [problem for problem, _ in kept]


def _keys(problem: Problem, settings: DataSettings | None) -> set[str]:
    if settings and settings.as_written:
        return {problem.question_id, question_key(problem)}
    return {problem.question_id, *known_keys([problem])}
