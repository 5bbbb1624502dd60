"""Benchmarks as problems and prompts, and keeping their questions out of training."""

import logging
import re
import unicodedata

from pppo_megatron.data.instructions import without_stock_instructions
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.data.prompts import build_prompts
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import FormatSettings
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import BENCHMARKS, benchmark_data, benchmark_name
from pppo_megatron.evaluation.settings import EvaluationSettings
from pppo_megatron.model.source import ModelSource

log = logging.getLogger(__name__)

_LAYOUT = re.compile(
    r"\\(?:left|right|text\w*|math\w+|displaystyle|[lc]?dots\w?|q?quad)(?![a-z])|(?<=\\)[dt](?=frac)"
)
_SPELLING = re.compile(r"[^\w+\-*/^=<>!|.]|_|(?<!\d)\.|\.(?!\d)")  # all but words, operators, decimals


def read_benchmarks(
    settings: EvaluationSettings, like: FormatSettings, seed: int
) -> dict[str, list[Problem]]:
    """By the name, path or id under which each was given."""
    problems = {}
    for source in settings.benchmarks:
        try:
            problems[source] = read_problems(benchmark_data(source, like), seed)
        except InputError as error:
            advice = f"The benchmarks with names are {', '.join(BENCHMARKS)}."
            if named := BENCHMARKS.get(source):
                advice = f"Or leave {source} out of evaluation.benchmarks, or put a local copy in its place."
                if named.gated:
                    page = f"https://huggingface.co/datasets/{named.hub_id}"
                    advice = f"{named.title} is gated: accept its terms at {page} and set HF_TOKEN. {advice}"
            raise InputError(f"benchmark {error}\n{advice}") from error
    return problems


def benchmark_prompts(
    benchmarks: dict[str, list[Problem]],
    model: ModelSource,
    settings: EvaluationSettings,
    like: FormatSettings,
) -> dict[str, list[Prompt]]:
    """By the name under which results are filed. A question is not dropped for its length if it can be answered."""
    room = {"max_prompt_tokens": model.config.max_position_embeddings - 1}
    return {
        benchmark_name(source): build_prompts(
            problems[: settings.questions],
            model.tokenizer,
            benchmark_data(source, like).model_copy(update=room),
        )
        for source, problems in benchmarks.items()
    }


def without_benchmarks(problems: list[Problem], benchmarks: dict[str, list[Problem]]) -> list[Problem]:
    keys = {problem.id: loose_key(problem.question) for problem in problems} if benchmarks else {}
    for source, held in benchmarks.items():
        ids, spellings = {problem.id for problem in held}, {loose_key(problem.question) for problem in held}
        kept = [p for p in problems if p.id not in ids and keys[p.id] not in spellings]
        log.info("dropped %d training questions that are in %s", len(problems) - len(kept), source)
        problems = kept
    if not problems:
        raise InputError(
            "every question of data.train is in evaluation.benchmarks, so none is left to train on"
        )
    return problems


def loose_key(question: str) -> str:
    """The same for `z^5` and `$z^{5}$`, but not for `x+1` and `x-1`."""
    text = unicodedata.normalize("NFKC", without_stock_instructions(question)).replace("−", "-")
    return _SPELLING.sub("", _LAYOUT.sub("", text).lower())
