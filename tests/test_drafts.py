import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pppo_megatron.cluster.plan.shapes import qwen3_shape
from pppo_megatron.rollout.costs import Batch, PassCost
from pppo_megatron.rollout.drafts import Drafter, Text


@settings(max_examples=20)
@given(st.integers(0, 2**63 - 1), st.integers(20, 90))
def test_a_siblings_text_is_drafted_and_another_questions_is_not(question, start):
    tokens = random.Random(question).sample(range(1, 150_000), 100)
    drafter = Drafter(table_bits=20)
    drafter.learn([Text(question, tokens)])
    drafts = drafter.draft([Text(question, tokens[:start]), Text(question ^ 1, tokens[:start])], 5)
    assert drafts.tokens[0].tolist() == tokens[start : start + 5]
    assert drafts.chances[0, 0] > 0.2
    assert drafts.chances[1, 0] == 0


def test_the_commonest_next_token_beats_the_latest():
    drafter = Drafter(table_bits=16)
    for following in (7, 7, 7, 8):
        drafter.learn([Text(1, [3, 4, following])])
    assert drafter.draft([Text(1, [3, 4])], 1).tokens.tolist() == [[7]]


def test_chances_come_to_match_how_often_drafts_are_right():
    """In this text each token has one usual successor, which comes 60% of the time."""
    rng = np.random.default_rng(0)
    drafter = Drafter(table_bits=20)
    texts = [Text(1, [1]) for _ in range(50)]
    estimated, right = [], []
    for _ in range(400):
        drafter.learn(texts)
        drafts = drafter.draft(texts, 1)
        for text in texts:
            usual = (text.tokens[-1] * 7 + 1) % 500
            text.tokens.append(usual if rng.random() < 0.6 else int(rng.integers(500)))
        estimated.append(drafts.chances.mean())
        right.append(np.mean(drafts.tokens[:, 0] == [text.tokens[-1] for text in texts]))
    assert np.mean(right[200:]) > 0.5
    assert np.mean(estimated[200:]) == pytest.approx(np.mean(right[200:]), abs=0.05)


def test_a_full_table_still_learns_and_drafts_only_tokens_that_it_has_seen():
    rng = random.Random(0)
    drafter = Drafter(table_bits=10)
    for question in range(20):
        tokens = rng.sample(range(100, 1000), 200)
        drafter.learn([Text(question, tokens)])
    drafts = drafter.draft([Text(19, tokens[:-3]), Text(0, [5])], 3).tokens
    assert drafts[0].tolist() == tokens[-3:]
    assert all(token == 0 or 100 <= token < 1000 for token in drafts[1])


def test_drafts_are_chosen_only_where_they_pay():
    cost = PassCost.of(qwen3_shape("Qwen/Qwen3-4B"), 4.02e9, 4.02e9, 2, fp8=False)
    gains = [1, 1.55, 1.9, 2.1, 2.25, 2.35, 2.4, 2.45]
    long_rows = Batch(rows=75, own=370_000, shared=30_000)
    assert cost.best_drafts(long_rows, gains) >= 3
    assert cost.best_drafts(Batch(rows=512, own=10_000, shared=3_000), gains) == 0
    never_right = cost.best_drafts(long_rows, [1] * 8)
    assert never_right == 3  # the most that add under 5% to the pass
    assert cost.seconds(long_rows, never_right) < 1.05 * cost.seconds(long_rows) < cost.seconds(long_rows, 5)
    assert cost.best_drafts(Batch(rows=3, own=30, shared=100), [1] * 8) == 7
