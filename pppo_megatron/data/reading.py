"""From the sets that a user names to distinct problems, with every row accounted for."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from pppo_megatron.data.cells import digest, printable, squeezed
from pppo_megatron.data.columns import Needs
from pppo_megatron.data.problem import Problem
from pppo_megatron.data.rows import DistinctRow, RowReader
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.sources import blaming, tables_of
from pppo_megatron.errors import InputError

log = logging.getLogger(__name__)


def read_problems(
    settings: DataSettings,
    seed: int = 0,
    need_golds: bool = True,
    columns: Sequence[str] = (),
    optional_columns: Sequence[str] = (),
    for_verifier: bool = False,
) -> list[Problem]:
    """The distinct problems of `settings.sources`, in the order of their first rows.

    Args:
        settings: Which sets to read, and how.
        seed: Shuffles the choices of a set that keeps the right one apart, as GPQA does.
        need_golds: Whether a set without golds is refused.
        columns: Those to put in `Problem.columns`. A set that lacks one is refused.
        optional_columns: More of them, which are left out where a set lacks them.
        for_verifier: A user's verifier grades. Any gold or none will do, and rows that ask one question with
            different golds or `columns` are different problems.

    Raises:
        InputError: A set cannot be read, could be read in two ways, or holds no usable problem.
    """
    raw_golds = for_verifier and settings.gold == "cell"
    needs = Needs(need_golds and not for_verifier, raw_golds, columns, optional_columns)
    tables: dict[str, list[DistinctRow]] = {}
    for source in settings.sources:
        with blaming(source):
            openers = tables_of(source, settings)
        for name, open_table in openers.items():
            with blaming(name):
                reader = RowReader(open_table(), settings, needs, seed)
                tables[name] = reader.read()
            used = ", ".join(reader.layout.read)
            log.info("%s", printable(f"{name}: read {_count(tables[name])} rows from the columns {used}"))

    rows = list(chain.from_iterable(tables.values()))
    problems = _merge(rows, raw_golds)
    for name, table in tables.items():
        _report_dropped(printable(name), table)
    if not problems:
        reasons = " and rows ".join(dict.fromkeys(row.dropped for row in rows))
        cause = f": it has only rows {reasons}" if rows else ""
        raise InputError(f"{settings.name}: none of its {_count(rows)} rows holds a usable problem{cause}.")
    if not raw_golds and len({bool(problem.answer) for problem in problems}) > 1:
        raise InputError(f"{settings.name}: some of these files have golds and some have none. Use one kind.")
    merged = _count([row for row in rows if not row.dropped]) - len(problems)
    if merged:
        log.info("%s: merged %d duplicate rows, kept %d problems", settings.name, merged, len(problems))
    return problems


def _merge(rows: list[DistinctRow], raw_golds: bool) -> list[Problem]:
    """One problem for each question and variant of it. Rows whose answers conflict are marked as dropped."""
    by_question = defaultdict(list)
    for row in rows:
        if row.problem:
            by_question[row.problem.id].append((row, row.problem))

    problems = []
    for asking in by_question.values():
        variants = defaultdict(list)
        for row, problem in asking:
            variants[_variant(problem, raw_golds)].append((row, problem))
        for variant, alike in variants.items():
            first = alike[0][1]
            if any(_answers(problem) != _answers(first) for _, problem in alike[1:]):
                for row, _ in alike:
                    row.dropped = "that give one question conflicting answers"
            elif len(variants) > 1:
                problems.append(replace(first, id=f"{first.id}-{digest(variant)[:8]}"))
            else:
                problems.append(first)
    return problems


def _variant(problem: Problem, raw_golds: bool) -> str:
    """What tells apart problems that ask the same question."""
    system = [squeezed(message.content) for message in problem.earlier if message.role == "system"]
    return ascii((system, problem.columns, problem.gold if raw_golds else None))


def _answers(problem: Problem) -> frozenset[str]:
    return frozenset(squeezed(answer) for answer in (problem.answer, *problem.other_answers))


def _count(rows: list[DistinctRow]) -> int:
    return sum(row.copies for row in rows)


def _report_dropped(name: str, rows: list[DistinctRow]) -> None:
    by_reason = defaultdict(list)
    for row in rows:
        if row.dropped:
            by_reason[row.dropped].append(row)
    for reason, dropped in by_reason.items():
        examples = ", ".join(str(row.number) for row in dropped[:5])
        log.warning("%s: dropped %d rows %s (such as row %s)", name, _count(dropped), reason, examples)
