import random
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import graded, method

from pppo_megatron.config import RECIPES, load_config
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.errors import RunError
from pppo_megatron.methods import DAPO, PPPO
from pppo_megatron.methods.objective import clipped_objective
from pppo_megatron.methods.prefix import PrefixSettings, Schedule, prefix_length
from pppo_megatron.methods.settings import AlgorithmSettings
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.types import Continuation, Group, Output

PROMPT = Prompt(Problem("id", "?", "1"), [5])


def advantages(rewards):
    return method().advantages(np.array(rewards, float)).tolist()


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
    def output(*scores):
        continuations = [Continuation(1, verdict=graded(score)) for score in scores[1:]]
        return Output([1], 0, verdict=graded(scores[0]), continuations=continuations)

    outputs = [output(1, 1, 0, 1), output(0), output(0.5, -1, 0.25)]
    assert method().rewards(Group(PROMPT, outputs, 9)).tolist() == [3, 0, -0.25]


@given(st.lists(st.integers(0, 9), min_size=2, max_size=64))
def test_advantages_are_standardised(rewards):
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    assert advantages(rewards) == pytest.approx([(reward - mean) / (deviation + 1e-6) for reward in rewards])


@given(st.floats(-10, 10), st.integers(2, 64))
def test_equal_rewards_give_exactly_zero(reward, count):
    assert advantages([reward] * count) == [0] * count


def test_dropped_rows_still_count_in_the_normaliser():
    def group(*outputs):
        made = [
            Output([7] * n, cut, verdict=graded(right), log_probs=[-1.0] * n) for n, cut, right in outputs
        ]
        return method().assess(Group(PROMPT, made, 20))

    (row,) = method().rows([group((20, 3, True), (5, 0, False)), group((9, 1, True), (9, 1, True))])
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
        assert (got.outputs, got.method.continuations, *got.method.etas) == (64, 0, 1, 1)
        assert (got.clip_low, got.clip_high, got.kl) == (0.2, clip_high, kl)


def test_a_recipes_values_for_one_method_do_not_reach_another(tmp_path):
    grpo = load_config("quickstart", ["algorithm.name=grpo", "algorithm.outputs=16", "algorithm.kl=0"])
    assert (grpo.algorithm.outputs, grpo.algorithm.kl) == (16, 0)
    (saved := tmp_path / "config.yaml").write_text(grpo.model_dump_json())
    assert load_config(str(saved), ["algorithm.name=grpo"]).model_dump() == grpo.model_dump()
    back = load_config(str(saved), ["algorithm.name=pppo"])
    assert back.model_dump(exclude={"overridden"}) == load_config("quickstart").model_dump(
        exclude={"overridden"}
    )


@pytest.mark.parametrize(("length", "want"), [(1, 1), (16384, 1), (18432, 0.5), (20480, 0)])
def test_the_overlong_punishment_has_dapos_shape(length, want):
    group = Group(PROMPT, [Output([7] * length, length, verdict=graded(right)) for right in (1, 0)], 20480)
    assert method(DAPO).rewards(group).tolist() == [want, want - 2]
    assert method(DAPO, overlong_share=0).rewards(group).tolist() == [1, -1]


@given(st.randoms(), st.floats(0, 1), st.integers(1, 12), st.integers(1, 10))
def test_dynamic_sampling_fills_the_batch_with_mixed_groups_or_runs_out_of_rounds(
    rng, chance, wanted, rounds
):
    calls = []

    def sample(count):
        calls.append(count)
        grades = [[rng.random() < chance for _ in range(3)] for _ in range(count)]
        return [
            Group(None, [Output([7], 1, verdict=graded(grade)) for grade in three], 9) for three in grades
        ]

    groups = method(DAPO, sampling_rounds=rounds).collect(sample, wanted)
    mixed = [group for group in groups if 0 < sum(output.correct for output in group.outputs) < 3]
    assert [group for group in groups if group.kept] == mixed[:wanted]
    assert len(calls) <= rounds
    assert len(mixed) >= wanted or len(calls) == rounds
    assert len(groups) == sum(calls) and all(0 < count <= wanted for count in calls)


@pytest.mark.parametrize("wrong", [lambda r: r[:1], lambda r: r * np.nan, lambda r: None, lambda r: r.mean()])
def test_advantages_of_the_wrong_shape_or_not_finite_stop_the_run(wrong):
    class Mine(PPPO):
        def advantages(self, rewards):
            return wrong(rewards)

    group = Group(PROMPT, [Output([7], 1, verdict=graded(right)) for right in (1, 0)], 9)
    with pytest.raises(RunError, match=r"Mine.advantages gave .* for question id"):
        method(Mine).assess(group)


def test_the_rate_warms_up_and_decays():
    def rates(**settings):
        return [OptimizerSettings(lr=1, **settings).rate(step, 6) for step in range(1, 7)]

    assert rates() == [1] * 6
    assert rates(warmup_steps=2) == [0.5, 1, 1, 1, 1, 1]
    assert rates(warmup_steps=2, decay="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(decay="cosine", min_lr=0.2) == pytest.approx([1, 0.9464, 0.8, 0.6, 0.4, 0.2536], abs=1e-4)
