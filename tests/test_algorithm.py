import random
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pppo_megatron.config import RECIPES, load_config
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.methods.dynamic_sampling import dynamic_sampling
from pppo_megatron.methods.objective import clipped_objective
from pppo_megatron.methods.prefix import Schedule, prefix_length
from pppo_megatron.methods.rewards import accumulated_reward, advantages, shaped_reward
from pppo_megatron.methods.rows import prefix_rows
from pppo_megatron.methods.settings import AlgorithmSettings, PrefixSettings
from pppo_megatron.types import Continuation, Group, Output


def etas(accuracies, **settings):
    settings = PrefixSettings(**settings)
    schedule = Schedule(settings.start)
    return [(schedule := schedule.after(accuracy, settings)).eta for accuracy in accuracies]


def test_prefix_length_is_exact_where_floats_are_not():
    assert int(0.35 * 180) == 62
    assert prefix_length(0.35, 180) == 63


@given(st.integers(1, 100), st.integers(0, 40000))
def test_prefix_length_is_the_floor(percent, length):
    assert prefix_length(percent / 100, length) == percent * length // 100


def test_eta_climbs_on_a_flat_curve_and_stops_at_its_end():
    assert etas([0.5] * 18) == [0.15] * 3 + [0.2] * 3 + [0.25] * 3 + [0.3] * 3 + [0.35] * 6


def test_eta_holds_on_a_noisy_rising_curve():
    rng = random.Random(0)
    curve = [0.3 + 0.01 * i + rng.uniform(-0.014, 0.014) for i in range(50)]
    assert set(etas(curve)) == {0.15}
    assert etas(curve, patience=1)[-1] == 0.35  # the noise is real: Eq. 6 taken literally runs away on it


def test_a_peak_before_a_rise_is_forgotten():
    assert etas([0.9, 0.4, 0.4, 0.4, 0.41, 0.42, 0.43, 0.44]) == [0.15] * 3 + [0.2] * 5


def test_a_start_above_the_usual_end_holds():
    assert set(etas([0.5] * 9, start=0.5)) == {0.5}


def test_reward_counts_the_output_and_its_continuations():
    continuations = [Continuation(1, correct) for correct in (True, False, True)]
    assert accumulated_reward(Output([1], 0, True, continuations=continuations)) == 3
    assert accumulated_reward(Output([1], 0, False)) == 0


@given(st.lists(st.integers(0, 9), min_size=2, max_size=64))
def test_advantages_are_standardised(rewards):
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    assert advantages(rewards) == pytest.approx([(reward - mean) / (deviation + 1e-6) for reward in rewards])


@given(st.floats(-10, 10), st.integers(2, 64))
def test_equal_rewards_give_exactly_zero(reward, count):
    assert advantages([reward] * count) == [0] * count


def test_dropped_rows_still_count_in_the_normaliser():
    def group(*outputs):
        made = [Output([7] * n, cut, right, log_probs=[-1.0] * n) for n, cut, right in outputs]
        return Group(Prompt(Problem("id", "?", "1"), [5]), made)

    (row,) = prefix_rows([group((20, 3, True), (5, 0, False)), group((9, 1, True), (9, 1, True))])
    assert row.tokens == [7, 7, 7]
    assert row.terms["weight"] == 1 / (25 * 2)
    assert row.terms["advantage"] == pytest.approx(0.5**0.5, rel=1e-5)


def test_importance_weights_are_capped_and_carry_no_gradient():
    log_probs = torch.tensor([0.1, 0.4, 0.9]).log().requires_grad_()
    terms = {"advantage": torch.ones(3), "weight": torch.ones(3), "sampled": torch.tensor([0.2] * 3).log()}
    clipped_objective(AlgorithmSettings(importance_cap=3), log_probs, terms)["loss"].backward()
    assert log_probs.grad.tolist() == pytest.approx([-0.5, -2, -3])


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_a_name_alone_gives_each_baseline_as_its_paper_has_it(recipe):
    papers = {"grpo": (0.2, 0.04), "intuitor": (0.2, 0.005), "dapo": (0.28, 0), "dapo_ft": (0.28, 0)}
    for name, (clip_high, kl) in papers.items():
        got = load_config(recipe, [f"algorithm.name={name}"]).algorithm
        assert (got.outputs, got.continuations, got.prefix.start, got.prefix.end) == (64, 0, 1, 1)
        assert (got.clip_low, got.clip_high, got.kl) == (0.2, clip_high, kl)


def test_a_recipes_values_for_one_method_do_not_reach_another(tmp_path):
    grpo = load_config("quickstart", ["algorithm.name=grpo", "algorithm.outputs=16", "algorithm.kl=0"])
    assert (grpo.algorithm.outputs, grpo.algorithm.kl) == (16, 0)
    (saved := tmp_path / "config.yaml").write_text(grpo.model_dump_json())
    assert load_config(str(saved), ["algorithm.name=grpo"]).model_dump() == grpo.model_dump()
    assert (
        load_config(str(saved), ["algorithm.name=pppo"]).model_dump()
        == load_config("quickstart").model_dump()
    )


@pytest.mark.parametrize(("length", "want"), [(1, 1), (16384, 1), (18432, 0.5), (20480, 0)])
def test_the_overlong_punishment_has_dapos_shape(length, want):
    assert shaped_reward(Output([7] * length, length, True), 20480, 0.2) == want
    assert shaped_reward(Output([7] * length, length, False), 20480, 0.2) == want - 2
    assert shaped_reward(Output([7] * length, length, True), 20480, 0) == 1


@given(st.randoms(), st.floats(0, 1), st.integers(1, 12), st.integers(1, 10))
def test_dynamic_sampling_fills_the_batch_with_mixed_groups_or_runs_out_of_rounds(
    rng, chance, wanted, rounds
):
    calls = []

    def sample(count, number):
        calls.append((number, count))
        grades = [[rng.random() < chance for _ in range(3)] for _ in range(count)]
        return [Group(None, [Output([7], 1, grade) for grade in three]) for three in grades]

    groups = dynamic_sampling(sample, wanted, rounds)
    mixed = [group for group in groups if 0 < sum(output.correct for output in group.outputs) < 3]
    assert [group for group in groups if group.kept] == mixed[:wanted]
    assert [number for number, _ in calls] == list(range(len(calls))) and len(calls) <= rounds
    assert len(mixed) >= wanted or len(calls) == rounds
    assert len(groups) == sum(count for _, count in calls) and all(0 < count <= wanted for _, count in calls)
