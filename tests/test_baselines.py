"""Each method against its own paper's objective, in float64 on `transformers`; then whole runs of each."""

import copy
import json
import math
import statistics
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from reference import CAP, assert_close, method, random_groups, saved_names
from test_train import lines, results
from test_trainer import REVEALING, TEMPERATURE, on_ranks, weights
from tiny import VOCAB, log_probs, tiny_model

from pppo_megatron.cli import main
from pppo_megatron.config import load_config
from pppo_megatron.methods.loading import method_class
from pppo_megatron.model.build import build_model, start_parallel
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.shards import import_weights
from pppo_megatron.policy import Policy
from pppo_megatron.run import Run
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.step import assess, learn
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.world import joined_world

pytestmark = pytest.mark.megatron

MODEL = ModelSettings(path="-", dtype="float32", micro_batch_tokens=200, head_chunk_tokens=70)
BASELINES = ["grpo", "dapo", "dapo_ft", "intuitor"]


def standardised(rewards):
    return [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) for r in rewards]


def distributions(model, group, output):
    logits = model(torch.tensor([group.prompt.ids + output.ids])).logits[0, len(group.prompt.ids) - 1 : -1]
    return (logits / TEMPERATURE).softmax(-1)


def chances(model, group, output):
    return distributions(model, group, output)[range(len(output.ids)), output.ids]


def surrogate(models, group, output, advantage, low, high, beta=0):
    policy, old, reference = (chances(model, group, output) for model in models)
    ratio = policy / old
    kl = reference / policy - (reference / policy).log() - 1
    return torch.minimum(ratio * advantage, ratio.clip(1 - low, 1 + high) * advantage) - beta * kl


def grpo(models, groups, beta=0.04, reward=lambda group, output: float(output.correct)):
    """DeepSeekMath's objective."""
    total = 0
    for group in groups:
        scores = standardised([reward(group, output) for output in group.outputs])
        for output, advantage in zip(group.outputs, scores, strict=True):
            total += surrogate(models, group, output, advantage, 0.2, 0.2, beta).mean() / len(group.outputs)
    return total / len(groups)


def intuitor(models, groups):
    def self_certainty(group, output):
        return -(VOCAB * distributions(models[0], group, output)).log().sum().item() / (
            VOCAB * len(output.ids)
        )

    return grpo(models, groups, 0.005, self_certainty)


def dapo(models, groups, mask=lambda group, output: 1):
    def reward(output, longest=CAP, cache=CAP // 5):
        length = len(output.ids)
        return (1 if output.correct else -1) + (
            0 if length <= longest - cache else (longest - cache - length) / cache
        )

    total = 0
    for group in groups:
        tokens = sum(len(output.ids) for output in group.outputs)
        for output, advantage in zip(
            group.outputs, standardised(list(map(reward, group.outputs))), strict=True
        ):
            total += (
                mask(group, output) * surrogate(models, group, output, advantage, 0.2, 0.28)
            ).sum() / tokens
    return total / len(groups)


def dapo_ft(models, groups):
    def entropy(group, output):
        return torch.special.entr(distributions(models[0], group, output)).sum(1).detach()

    every = torch.cat([entropy(group, output) for group in groups for output in group.outputs])
    top, next_down = every.topk(math.ceil(len(every) / 5) + 1).values[-2:]
    assert top - next_down > 1e-5  # so that rounding cannot decide the mask
    return dapo(models, groups, lambda group, output: entropy(group, output) >= top)


def pppo_with_remedies(models, groups):
    total = 0
    for group in groups:
        tokens = sum(len(output.ids) for output in group.outputs)
        of_prefix = standardised([o.correct + sum(c.correct for c in o.continuations) for o in group.outputs])
        of_rest = standardised([int(o.correct) for o in group.outputs])
        for output, first, second in zip(group.outputs, of_prefix, of_rest, strict=True):
            cut = len(output.ids) * 35 // 100
            total += surrogate(models, group, output, first, 0.2, 0.28)[:cut].sum() / tokens
            total += 0.3 * surrogate(models, group, output, second, 0.2, 0.28)[cut:].sum() / tokens
            total += surrogate(models, group, output, 0, 0.2, 0.28, 0.1).sum() / tokens
    return total / len(groups)


def pppo_with_an_entropy_bonus(models, groups):
    total = 0
    for group in groups:
        tokens = sum(len(output.ids) for output in group.outputs)
        of_prefix = standardised([o.correct + sum(c.correct for c in o.continuations) for o in group.outputs])
        for output, advantage in zip(group.outputs, of_prefix, strict=True):
            entropy = torch.special.entr(distributions(models[0], group, output)).sum(1)
            gain = surrogate(models, group, output, advantage, 0.2, 0.28) + 0.2 * entropy
            total += gain[: len(output.ids) * 35 // 100].sum() / tokens
    return total / len(groups)


def as_in_a_later_update(rows, old):
    """So that the clip acts."""
    for row in rows:
        row.terms["old"] = log_probs(old, row.prompt, row.tokens, TEMPERATURE).numpy()
    return rows


def nudged(model, size):
    other = copy.deepcopy(model).requires_grad_(False)
    for parameter in other.parameters():
        parameter += size * torch.randn_like(parameter)
    return other


def check_methods(world, layout):
    start_parallel(ParallelSettings(**layout))
    hf = tiny_model()
    old, start = nudged(hf, 0.01).double(), nudged(hf, 0.02)
    for name, objective, settings, optimized_share in [
        ("grpo", grpo, {}, 1),
        ("dapo", dapo, {}, 1),
        ("dapo_ft", dapo_ft, {}, 0.2),
        ("intuitor", intuitor, {}, 1),
        ("pppo", pppo_with_remedies, {"kl": 0.1, "suffix_weight": 0.3}, 1),
        ("pppo", pppo_with_an_entropy_bonus, {"entropy_bonus": 0.2}, 0.32),
    ]:
        ours = method(method_class(name), **settings)
        ours.rows = lambda groups, rows=ours.rows: as_in_a_later_update(rows(groups), old)
        policy = copy.deepcopy(hf).double()
        groups = random_groups(policy, 5, 0.35 if name == "pppo" else 1, TEMPERATURE)
        if name != "pppo":
            groups = [replace(g, outputs=[replace(o, continuations=[]) for o in g.outputs]) for g in groups]
        if name.startswith("dapo"):
            groups = [replace(g, kept=len({o.correct for o in g.outputs}) > 1) for g in groups]
            assert (
                any(len(o.ids) > CAP * 0.8 for g in groups if g.kept for o in g.outputs)
                and not groups[1].kept
            )
        loss = -objective((policy, old, copy.deepcopy(start).double()), [g for g in groups if g.kept])
        loss.backward()

        trainer = Trainer(megatron_copy(hf, layout), hf.config, MODEL, REVEALING, TEMPERATURE, world)
        reference = (
            Passes(megatron_copy(start, layout), MODEL, TEMPERATURE, world) if ours.needs_reference else None
        )
        before = weights(trainer)
        metrics = learn(trainer, assess(trainer.passes, groups, ours), ours, reference)
        assert 0.05 < metrics["clip_fraction"] < 0.9, name
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-6), name
        assert metrics["optimized_share"] == pytest.approx(optimized_share, abs=0.01)
        want = saved_names((key, parameter.grad) for key, parameter in policy.named_parameters())
        assert_close(
            {key: (before[key] - after) / 1000 for key, after in weights(trainer).items()}, want, 2e-4
        )


def megatron_copy(hf, layout):
    gpt = build_model(hf.config, MODEL, ParallelSettings(**layout))
    import_weights(gpt, hf.config, saved_names(hf.named_parameters()))
    return gpt


@pytest.mark.parametrize(
    "layout",
    [{}, *(pytest.param({axis: 2}, marks=pytest.mark.slow) for axis in ("tensor", "pipeline"))],
    ids=str,
)
def test_each_methods_loss_and_gradient_match_its_paper(layout):
    on_ranks(layout, check_methods)


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_a_resumed_baseline_ends_as_an_unbroken_one(small_run, tmp_path, name):
    arguments = ["train", *small_run, f"algorithm.name={name}", "algorithm.outputs=4", "algorithm.updates=2"]
    assert main([*arguments, f"output_dir={tmp_path / 'unbroken'}"]) == 0
    assert main([*arguments, "steps=2"]) == 0 and main(arguments) == 0
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")

    steps, records = (
        lines(tmp_path / "run/metrics.jsonl")[1:],
        lines(tmp_path / "run/rollouts/step-000004.jsonl"),
    )
    assert steps[-1]["decoded_tokens"] == sum(len(record["output_ids"]) for record in records)
    assert all(r["prefix_length"] == len(r["output_ids"]) and not r["continuations"] for r in records)
    assert not any(record["advantage"] for record in records if not record["kept"])
    if name.startswith("dapo"):
        assert {step["kept_questions"] for step in steps} == {4} and any(s["questions"] > 4 for s in steps)
    else:
        assert steps[0]["kl"] < steps[-1]["kl"]


@pytest.mark.slow
def test_the_reference_is_the_starting_model_after_a_resume_in_another_layout(small_run, tmp_path):
    arguments = [
        "train",
        *small_run,
        "algorithm.name=grpo",
        "algorithm.outputs=4",
        "validation.size=0",
        "steps=3",
    ]
    assert main([*arguments, f"output_dir={tmp_path / 'single'}"]) == 0
    assert main([*arguments, "steps=2"]) == 0 and main([*arguments, "parallel.data=2"]) == 0
    got, want = (lines(tmp_path / name / "metrics.jsonl") for name in ("run", "single"))
    assert want[0]["kl"] < 1e-9 and want[-1]["kl"] > 1e-5
    assert got[-1]["kl"] == pytest.approx(want[-1]["kl"], rel=1e-2)


def test_the_reference_leaves_the_device_with_the_trainer(small_run, monkeypatch):
    config = load_config(small_run[0], [*small_run[1:], "algorithm.name=grpo"])
    with joined_world() as world, ExitStack() as stack:
        run = Run(config, world, stack)
        parameters = list(run.policy.reference.model.parameters())
        before = [parameter.clone() for parameter in parameters]
        monkeypatch.setattr(Policy, "takes_turns", True)
        run.policy.to_trainer()
        run.policy.sync(0)
        assert not any(parameter.untyped_storage().nbytes() for parameter in parameters)
        with run.policy.trainer_at_hand():
            assert all(map(torch.equal, parameters, before))


def test_pppo_needs_no_scoring_pass_and_no_reference(small_run, monkeypatch):
    monkeypatch.delattr(Passes, "score")
    monkeypatch.delattr("pppo_megatron.policy.Passes")
    assert main(["train", *small_run, "steps=1", "validation.size=0"]) == 0


def test_intuitor_learns_the_same_without_golds(small_run, toy_task, tmp_path, capsys):
    questions = (json.dumps({"question": row["question"]}) for row in lines(toy_task / "problems.jsonl"))
    (tmp_path / "bare.jsonl").write_text("\n".join(questions))
    arguments = ["train", *small_run, "steps=2", "algorithm.outputs=4", "validation.size=0"]
    bare = [f"data.train={tmp_path / 'bare.jsonl'}", f"output_dir={tmp_path / 'bare'}"]
    assert main([*arguments, *bare]) == 2 and "no answer column" in capsys.readouterr().err
    assert (
        main([*arguments, "algorithm.name=intuitor"])
        == main([*arguments, *bare, "algorithm.name=intuitor"])
        == 0
    )
    with_golds, without = (results(tmp_path / name) for name in ("run", "bare"))
    assert with_golds[1]["hf/model.safetensors"] == without[1]["hf/model.safetensors"]
    assert without[0][-1]["grad_norm"] > 0 and "accuracy" not in without[0][-1]
