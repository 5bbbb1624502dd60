"""Rows laid end to end in micro-batches, with no padding between them.

Short rows with the same prompt may form one sequence: the prompt once, then each row's tokens. Positions and an
attention mask keep those rows apart, so each sees what it would see alone.
"""

import heapq
import math
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from pppo_megatron.types import Row

SHARED_TOKENS = 512
"""The most response tokens behind one shared prompt. Masked attention computes every pair of a sequence's tokens,
which for longer responses costs more than computing the prompt again."""


@dataclass
class Boundaries(PackedSeqParams):
    """What the layers know of a pack."""

    lengths: list[int] = field(default_factory=list)
    """Each sequence's length. They are on the host too, so that reading them never waits for the device."""
    masks: dict[int, Tensor] = field(default_factory=dict)
    """By the number of each sequence that holds several rows: whether a query may see a key."""
    position_ids: Tensor | None = None
    """Each token's position in its own row. None where no prompt is shared, as Megatron then counts for itself."""
    routes: Tensor | None = None
    """[tokens, layers, experts a token]: the engine's choices, which MoE layers replay. None if no row has any."""
    has_routes: Tensor | None = None
    """[tokens]: which of `routes` are filled in."""


@dataclass(frozen=True)
class Pack:
    """One micro-batch."""

    ids: Tensor
    """[1, tokens]"""
    boundaries: Boundaries
    predictors: Tensor
    """For each target, the place in `ids` whose hidden state predicts it."""
    targets: Tensor
    terms: dict[str, Tensor]
    """The rows' terms, with one value for each target."""


def sequence_length(rows: list[Row]) -> int:
    """The tokens that the model reads for rows behind one prompt. A row's last token is only a target."""
    return len(rows[0].prompt) + sum(len(row.tokens) - 1 for row in rows)


def share_prompts(rows: list[Row], budget: int) -> list[list[int]]:
    """The numbers of the rows in each sequence. A sequence of several rows has at most `budget` tokens."""
    sequences: list[list[int]] = []
    latest: dict[tuple, list[int]] = {}
    for number, row in enumerate(rows):
        prompt = _prompt_identity(row)
        limit = min(budget, len(row.prompt) + SHARED_TOKENS)
        if len(row.tokens) > 2 * len(row.prompt):  # it would save too little to pay for the mask
            sequences.append([number])
        elif prompt in latest and sequence_length([row, *(rows[other] for other in latest[prompt])]) <= limit:
            latest[prompt].append(number)
        else:
            latest[prompt] = [number]
            sequences.append(latest[prompt])
    return sequences


def _prompt_identity(row: Row) -> tuple:
    """An engine that computed a prompt twice may have routed it in two ways, which cannot be shared."""
    routes = None if row.routes is None else row.routes[: len(row.prompt)].tobytes()
    return tuple(row.prompt), routes


def balance(lengths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """For each rank, micro-batches of sequence numbers, with near-equal token counts.

    All ranks get equally many, some perhaps empty, because every rank must join every collective. Only a sequence
    that is itself over the budget makes a micro-batch exceed it.
    """
    tokens = sum(min(length, budget) for length in lengths)
    per_rank = max(1, math.ceil(tokens / (budget * ranks)))
    while (batches := _fill(lengths, budget, per_rank * ranks)) is None:
        per_rank += 1 + per_rank // 16
    return [batches[rank::ranks] for rank in range(ranks)]


def _fill(lengths: list[int], budget: int, count: int) -> list[list[int]] | None:
    """`count` micro-batches, the heaviest first, or None if the sequences do not fit into so few."""
    batches: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, batch) for batch in range(count)]
    for sequence in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        load, lightest = loads[0]
        if load and load + lengths[sequence] > budget:
            return None
        batches[lightest].append(sequence)
        heapq.heapreplace(loads, (load + lengths[sequence], lightest))
    return [batches[batch] for _, batch in sorted(loads, reverse=True)]


def pack(rows: list[Row], multiple: int, device: torch.device) -> Pack:
    """A micro-batch in which each row is a sequence of its own."""
    return pack_sequences([[row] for row in rows], multiple, device)


def pack_sequences(sequences: list[list[Row]], multiple: int, device: torch.device) -> Pack:
    """A micro-batch of sequences, each of rows with the same prompt.

    A filler sequence rounds the length up to `multiple`, and is all there is when `sequences` is empty.
    """
    ids: list[int] = []
    predictors: list[int] = []
    for sequence in sequences:
        ids += sequence[0].prompt
        prompt_end = len(ids) - 1
        for row in sequence:
            predictors += [prompt_end, *range(len(ids), len(ids) + len(row.tokens) - 1)]
            ids += row.tokens[:-1]
    filler = -len(ids) % multiple if ids else multiple

    rows = [row for sequence in sequences for row in sequence]
    terms = {}
    for name in rows[0].terms if rows else ():
        values = [np.broadcast_to(row.terms[name], len(row.tokens)) for row in rows]
        terms[name] = _upload(np.concatenate(values), np.float32, device)
    return Pack(
        ids=_upload([ids + [0] * filler], np.int64, device),
        boundaries=_boundaries(sequences, filler, device),
        predictors=_upload(predictors, np.int64, device),
        targets=_upload([token for row in rows for token in row.tokens], np.int64, device),
        terms=terms,
    )


def _boundaries(sequences: list[list[Row]], filler: int, device: torch.device) -> Boundaries:
    lengths = [sequence_length(sequence) for sequence in sequences]
    if filler:
        lengths.append(filler)
    starts = _upload([0, *accumulate(lengths)], np.int32, device)
    boundaries = Boundaries(
        "thd",
        cu_seqlens_q=starts,
        cu_seqlens_kv=starts,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
        lengths=lengths,
    )
    for number, sequence in enumerate(sequences):
        if len(sequence) > 1:
            boundaries.masks[number] = _upload(_visible(sequence), np.bool_, device)
    if boundaries.masks:
        positions = [position for sequence in sequences for position in _positions(sequence)]
        boundaries.position_ids = _upload([*positions, *range(filler)], np.int64, device)
    if routed := _routes(sequences, sum(lengths)):
        routes, known = routed
        boundaries.routes = _upload(routes, routes.dtype.type, device)
        boundaries.has_routes = _upload(known, np.bool_, device)
    return boundaries


def _routes(sequences: list[list[Row]], tokens: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows' routes in the order of the pack's tokens, and which tokens have any."""
    pieces: list[tuple[int, np.ndarray]] = []
    start = 0
    for sequence in sequences:
        for number, row in enumerate(sequence):
            begin = len(row.prompt) if number else 0  # the first row brings the prompt
            end = sequence_length([row])
            if row.routes is not None:
                pieces.append((start, row.routes[begin:end]))
            start += end - begin
    if not pieces:
        return None
    _, example = pieces[0]
    routes = np.zeros((tokens, *example.shape[1:]), example.dtype)
    known = np.zeros(tokens, bool)
    for start, piece in pieces:
        routes[start : start + len(piece)] = piece
        known[start : start + len(piece)] = True
    return routes, known


def _positions(rows: list[Row]) -> list[int]:
    """Every row goes on counting from the end of the prompt."""
    prompt = len(rows[0].prompt)
    positions = list(range(prompt))
    for row in rows:
        positions += range(prompt, prompt + len(row.tokens) - 1)
    return positions


def _visible(rows: list[Row]) -> np.ndarray:
    """[query, key]: a token sees the earlier tokens of the prompt and of its own row."""
    parts = [len(rows[0].prompt), *(len(row.tokens) - 1 for row in rows)]
    part = np.repeat(np.arange(len(parts)), parts)
    return np.tril((part == 0) | (part == part[:, None]))


def _upload(values: object, dtype: type, device: torch.device) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    if device.type != "cuda":
        return host
    # A copy from unpinned memory may wait for the device.
    return host.pin_memory().to(device, non_blocking=True)
