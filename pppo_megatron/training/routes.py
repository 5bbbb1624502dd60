"""Giving rows the routes with which their tokens were sampled.

Rows are matched to responses by their tokens, so a method that builds rows of its own need not know about routes.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pppo_megatron.types import Group, Row

log = logging.getLogger(__name__)


class _Sampled(NamedTuple):
    """An output or a continuation."""

    ids: list[int]
    """From the start of the prompt."""
    log_probs: list[float]
    """Of the last of `ids`: those that it sampled itself."""
    routes: np.ndarray


def with_routes(rows: list[Row], groups: list[Group]) -> list[Row]:
    """Each row with the routes of the response that begins with its tokens. For a dense model, the same rows."""
    responses = sorted(_responses(groups), key=lambda response: response.ids)
    if not responses:
        return rows
    routed = []
    incomplete = 0
    for row in rows:
        read = len(row.prompt) + len(row.tokens) - 1
        source = _source(row, responses)
        routes = source.routes[:read] if source else None
        if routes is None or len(routes) < read:
            incomplete += 1
        routed.append(replace(row, routes=routes))
    if incomplete:
        log.warning(
            "%d of %d rows have tokens with no routes from the engine, which the trainer routes itself",
            incomplete,
            len(rows),
        )
    return routed


def _responses(groups: list[Group]) -> Iterator[_Sampled]:
    for group in groups:
        for output in group.outputs:
            if output.routes is None:
                continue
            yield _Sampled(group.prompt.ids + output.ids, output.log_probs or [], output.routes)
            context = group.prompt.ids + output.ids[: output.prefix_length]
            for ending in output.continuations:
                if ending.ids and ending.routes is not None:
                    yield _Sampled(context + ending.ids, ending.log_probs or [], ending.routes)


def _source(row: Row, responses: list[_Sampled]) -> _Sampled | None:
    """Among responses in the order of their ids, the one that the row was cut from.

    Several may begin with the same tokens and yet have other routes, or fewer. The engine's log-probs tell them apart.
    """
    ids = [*row.prompt, *row.tokens]
    first = bisect_left(responses, ids, key=lambda response: response.ids)
    candidates = []
    for number in range(first, len(responses)):
        response = responses[number]
        if response.ids[: len(ids)] != ids:
            break
        candidates.append(response)

    def fit(response: _Sampled) -> tuple[int, bool]:
        covered = min(len(response.routes), len(ids) - 1)
        start = len(row.prompt) - (len(response.ids) - len(response.log_probs))
        log_probs = response.log_probs[start : start + len(row.tokens)]
        return covered, start >= 0 and np.array_equal(log_probs, row.terms.get("sampled", ()))

    return max(candidates, key=fit, default=None)
