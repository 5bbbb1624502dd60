import torch
from hypothesis import given
from hypothesis import strategies as st

from pppo_megatron.model.packing import balance, pack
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
        for i, position in enumerate(batch.positions)
    ]
    assert seen == [prompt + tokens[: j + 1] for prompt, tokens in pairs for j in range(len(tokens))]
    assert not rows or batch.terms["token"].tolist() == batch.targets.tolist()
