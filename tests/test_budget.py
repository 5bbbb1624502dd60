import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import graded

from pppo_megatron import cli
from pppo_megatron.config import RECIPES, load_config
from pppo_megatron.methods.budget import continuation_counts, round_tokens
from pppo_megatron.training.changes import differences
from pppo_megatron.types import Output


def group(right, length=100, truncated=False):
    return [
        Output([0] * length, length * 15 // 100, verdict=graded(number < right), truncated=truncated)
        for number in range(8)
    ]


def test_split_questions_come_first_then_cheap_ones_and_those_cut_off_last():
    groups = [group(4), group(1), group(8, 30), group(8), group(0, truncated=True)]
    counts = continuation_counts(groups, 8, 0.6)
    assert counts[0] == 8 and counts[1] >= counts[2] > counts[3] > counts[4]


@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(1, 500)), min_size=1, max_size=12),
    st.integers(1, 16),
    st.floats(0.01, 1),
)
def test_the_budget_is_kept_and_used(shapes, most, budget):
    groups = [group(*shape) for shape in shapes]
    prices, outputs = list(map(round_tokens, groups)), sum(8 * length for _, length in shapes)
    counts, allowed = continuation_counts(groups, most, budget), budget * (outputs + most * sum(prices))
    spent = outputs + sum(count * price for count, price in zip(counts, prices, strict=True))
    assert allowed - max(prices) - 1e-6 <= spent <= max(allowed, outputs) + 1e-6
    more = continuation_counts(groups, most, 1)
    assert min(counts) >= 0 and more == [most] * len(groups)


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*-fast.yaml")))
def test_a_fast_recipe_differs_from_the_papers_only_in_its_budget_and_its_kv(name):
    paper, fast = load_config(name.removesuffix("-fast")), load_config(name)
    assert differences(paper, fast).keys() - {"rollout.kv_dtype", "algorithm.importance_cap"} == {
        "algorithm.budget"
    }
    assert paper.rollout == fast.rollout.model_copy(update={"kv_dtype": "auto"})
    assert (paper.parallel, paper.algorithm.budget) == (fast.parallel, 1)


@pytest.mark.megatron
@pytest.mark.slow
def test_a_budget_is_shared_over_ranks_logged_and_reported(small_run, tmp_path, capsys):
    saved = []
    for ranks in (1, 2):
        folder = tmp_path / str(ranks)
        changes = ["algorithm.budget=0.5", "steps=1", f"parallel.data={ranks}", f"output_dir={folder}"]
        assert cli.main(["train", *small_run, *changes]) == 0
        lines = (folder / "rollouts/step-000001.jsonl").read_text().splitlines()
        saved.append([json.loads(line)["continuations"] for line in lines])
    assert saved[0] == saved[1] and len(set(map(len, saved[0]))) > 1
    step = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert step["saved_share"] == pytest.approx(0.5, abs=0.04)
    assert cli.main(["report", str(folder), "--output", str(tmp_path / "report")]) == 0
    assert "| saved 5" in capsys.readouterr().out
    assert f"| {step['saved_tokens']:,} |" in (tmp_path / "report/report.md").read_text()
