import torch
from hypothesis import given
from hypothesis import strategies as st

from pppo_megatron.model.packing import (
    SHARED_TOKENS,
    balance,
    pack,
    pack_sequences,
    sequence_length,
    share_prompts,
)
from pppo_megatron.types import Row

ids = st.lists(st.integers(1, 99), min_size=1, max_size=12)


@given(st.lists(st.integers(1, 300), max_size=60), st.integers(1, 400), st.integers(1, 5))
def test_each_row_lands_once_within_the_budget(lengths, budget, ranks):
    shares = balance(lengths, budget, ranks)
    batches = [batch for share in shares for batch in share]
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1 and shares[0]
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or sum(lengths[row] for row in batch) <= budget for batch in batches)
    loads = [sum(lengths[row] for batch in share for row in batch) for share in shares]
    assert max(loads) - min(loads) <= max([budget, *lengths])


def test_micro_batches_are_nearly_full():
    lengths = [300 + 37 * i % 1400 for i in range(256)]
    assert len(balance(lengths, 8192, 1)[0]) <= 1.1 * sum(lengths) / 8192


@given(st.lists(st.tuples(ids, ids), max_size=6), st.integers(1, 8))
def test_each_target_is_predicted_from_its_own_past(pairs, multiple):
    rows = [Row(prompt, tokens, {"row": i, "token": tokens}) for i, (prompt, tokens) in enumerate(pairs)]
    batch = pack(rows, multiple, torch.device("cpu"))
    flat, starts = batch.ids[0].tolist(), batch.boundaries.cu_seqlens_q.tolist()
    assert flat and len(flat) % multiple == 0 and starts[-1] == len(flat)
    assert batch.boundaries.cu_seqlens_q.diff().tolist() == batch.boundaries.lengths
    seen = [
        [*flat[starts[int(batch.terms["row"][i])] : position + 1], int(batch.targets[i])]
        for i, position in enumerate(batch.predictors)
    ]
    assert seen == [prompt + tokens[: j + 1] for prompt, tokens in pairs for j in range(len(tokens))]
    assert not rows or batch.terms["token"].tolist() == batch.targets.tolist()


@given(
    st.lists(st.tuples(st.sampled_from([1, 4, 150]), st.integers(1, 400)), max_size=30), st.integers(1, 900)
)
def test_rows_share_a_sequence_only_behind_one_prompt_and_within_the_limits(sizes, budget):
    rows = [Row([7] * prompt, [8] * tokens) for prompt, tokens in sizes]
    sequences = share_prompts(rows, budget)
    assert sorted(number for sequence in sequences for number in sequence) == list(range(len(rows)))
    for numbers in sequences:
        sequence = [rows[number] for number in numbers]
        assert all(row.prompt == sequence[0].prompt for row in sequence)
        limit = min(budget, len(sequence[0].prompt) + SHARED_TOKENS)
        assert len(sequence) == 1 or sequence_length(sequence) <= limit


def test_a_prompt_is_read_once_for_its_short_rows():
    rows = [Row([prompt] * 70, [9] * 21) for _ in range(8) for prompt in (1, 2)]
    sequences = [[rows[number] for number in numbers] for numbers in share_prompts(rows, 8192)]
    assert pack_sequences(sequences, 1, torch.device("cpu")).ids.shape == (1, 2 * (70 + 8 * 20))


@given(
    st.lists(st.tuples(ids, st.lists(ids, min_size=2, max_size=4)), min_size=1, max_size=4), st.integers(1, 8)
)
def test_behind_a_shared_prompt_each_target_sees_only_its_own_past(questions, multiple):
    sequences = [[Row(prompt, tokens) for tokens in responses] for prompt, responses in questions]
    batch = pack_sequences(sequences, multiple, torch.device("cpu"))
    masks, positions = batch.boundaries.masks, batch.boundaries.position_ids
    assert len(positions) == batch.ids.shape[1] and positions.max() < batch.boundaries.max_seqlen_q
    visible = torch.block_diag(*(masks[number] for number in range(len(sequences))))
    predictions = zip(batch.predictors, batch.targets, strict=True)
    for row in (row for sequence in sequences for row in sequence):
        for length, token in enumerate(row.tokens):
            predictor, target = next(predictions)
            seen = visible[predictor].nonzero()[:, 0]
            assert batch.ids[0, seen].tolist() == row.prompt + row.tokens[:length] and target == token
            assert positions[seen].tolist() == list(range(len(seen)))
