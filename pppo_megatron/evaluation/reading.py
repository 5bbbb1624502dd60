"""Reading benchmarks as a run reads its training set, as far as that fits them."""

from typing import Any

from pppo_megatron.data.columns import Needs, layout_by_names
from pppo_megatron.data.problem import Problem
from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.data.sources import blaming, tables_of
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import BENCHMARKS, benchmark_data, benchmark_name
from pppo_megatron.evaluation.sets import read_benchmarks
from pppo_megatron.evaluation.settings import EvaluationSettings
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings

COLUMN_SETTINGS = ({"question_column", "template"}, {"answer_column"})
"""Each group is taken from the run as a whole, and only for a set that has the columns which it names."""
GOLD_SETTINGS = {"answer_type", "decimal_comma"}


def read_like_training(
    settings: EvaluationSettings,
    given: FormatSettings,
    trained: FormatSettings | None,
    seed: int,
    grading: GradingSettings,
    grader: Grader | None,
) -> dict[str, list[Problem]]:
    """Each benchmark's problems, by the name, path or id that it was given as.

    Args:
        settings: Names the benchmarks.
        given: How to read them. What is set here holds.
        trained: How the model's run read its training set, if that is known.
        seed: Shuffles multiple choices.
        grading: Says whether a user's verifier will read the golds.
        grader: Says which other columns that verifier reads. Without one, none is read.
    """
    needs: dict[str, Any] = {"for_verifier": grading.user_verifier is not None}
    if grader:
        needs |= {"columns": grader.columns, "optional_columns": grader.optional_columns}
    problems: dict[str, list[Problem]] = {}
    for source in settings.benchmarks:
        reading = given
        if trained and benchmark_name(source) not in BENCHMARKS:
            reading = _with_the_runs_format(source, given, trained)
        problems |= read_benchmarks(
            settings.model_copy(update={"benchmarks": (source,)}), reading, seed, **needs
        )
    return problems


def _with_the_runs_format(source: str, given: FormatSettings, trained: FormatSettings) -> FormatSettings:
    reading = given.model_copy(update=trained.model_dump(include=GOLD_SETTINGS - given.model_fields_set))
    for keys in COLUMN_SETTINGS:
        recorded = trained.model_dump(include=keys, exclude_none=True)
        if recorded and keys.isdisjoint(given.model_fields_set):
            candidate = reading.model_copy(update=recorded)
            if _has_the_columns(source, benchmark_data(source, candidate)):
                reading = candidate
    return reading


def _has_the_columns(source: str, settings: DataSettings) -> bool:
    try:
        with blaming(source):
            for open_table in tables_of(source, settings).values():
                layout_by_names(open_table(), settings, Needs(golds=False, raw_golds=True))
    except InputError:  # a set that cannot be opened at all is refused when it is read
        return False
    return True
