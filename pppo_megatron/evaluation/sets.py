"""Benchmarks as problems and prompts, and keeping their questions out of training."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pppo_megatron.data.overlap import known_keys, question_key, rewording_keys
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
    """The `question_key` and `opening_key` of each question of the paper's four maths benchmarks, by benchmark."""
    keys = defaultdict(set)
    for line in SHIPPED_KEYS.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            name, *hashes = line.split()
            keys[name].update(hashes)
    return keys


def without_benchmarks(
    problems: Sequence[Problem], benchmarks: dict[str, list[Problem]], settings: DataSettings | None = None
) -> list[Problem]:
    """The training problems, less the benchmark questions that `data.drop_benchmarks` keeps out.

    `benchmarks` are those that the run evaluates on. The paper's four are known by their shipped keys.
    """
    which = settings.drop_benchmarks if settings else "all"
    as_written = settings.as_written if settings else False
    held_out: dict[str, set[str]] = {}
    if which != "none":
        for source, held in benchmarks.items():
            held_out[source] = {problem.question_id for problem in held} | set(map(question_key, held))
    if which == "all":
        for name, keys in shipped_keys().items():
            held_out[benchmark_title(name)] = keys
    if not held_out:
        return list(problems)

    kept = []
    dropped: Counter[str] = Counter()
    for problem in problems:
        keys = {question_key(problem)} if as_written else known_keys([problem])
        keys.add(problem.question_id)
        if which == "all":
            keys |= rewording_keys(problem)
        holders = [name for name, held_keys in held_out.items() if not keys.isdisjoint(held_keys)]
        if holders:
            dropped[holders[0]] += 1
        else:
            kept.append(problem)

    if not kept:
        raise InputError(
            f"every question of data.train is in evaluation.benchmarks or in one of the paper's "
            f"({', '.join(dropped)}), so none is left to train on. If you mean to train on them, "
            "set data.drop_benchmarks=none."
        )
    for name in held_out:
        if dropped[name] or name in benchmarks:
            log.info("dropped %d training questions that are in %s", dropped[name], name)
    return kept
