"""Routing replay: the embedded engine's routes, their way to the rows, and the trainer that follows them."""

import copy
import json
import random
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, method, random_groups, saved_names
from routed import mean_gap, near_ties, routed_log_probs, rows_of, worst_gap
from test_embedded_engine import PAGE_GIB, load, make_engine, prompts_of, run_tree
from test_sampler import PROMPTS, Recorder
from test_trainer import ETA, TEMPERATURE, make_trainer, on_ranks, weights
from tiny import VOCAB, log_probs, tiny_model
from transformers import AutoConfig

from pppo_megatron.cli import main
from pppo_megatron.methods import GRPO, PPPO
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.model.packing import pack_sequences, share_prompts
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.engine import Decoding, Sampling
from pppo_megatron.rollout.handover import sample_family
from pppo_megatron.rollout.sampler import Plan, Sampler
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.training.routes import with_routes
from pppo_megatron.training.step import assess, learn
from pppo_megatron.types import Row

CONTINUATIONS = Path(__file__).parents[1] / "examples" / "train_continuations.py"


def fickle_engine(model, drafts=0, **changes):
    """An engine whose routers break near ties at random on every pass, as rounding may."""

    def break_ties(router, inputs, output):
        logits = output[0]
        experts = (logits + 1e-4 * torch.randn_like(logits)).topk(router.top_k).indices
        return logits, logits.gather(1, experts).softmax(1), experts

    engine = make_engine(model, decoding=Decoding(drafts, routes=True), **changes)
    for layer in engine.decoder.model.model.layers:
        layer.mlp.gate.register_forward_hook(break_ties, prepend=True)
    return engine


def random_routes(tokens, seed):
    """For a tiny model: three layers, and two of four experts."""
    return np.random.default_rng(seed).random((tokens, 3, 4)).argsort()[..., :2].astype(np.uint8)


@pytest.mark.parametrize(("drafts", "pages"), [(0, 1000), (3, 1000), (0, 8), (3, 8)])
def test_a_samples_routes_give_its_log_probs_through_drafts_and_preemption(drafts, pages):
    model = near_ties(0, vocab_size=6)
    engine = fickle_engine(model, drafts, end_ids=(), kv_gib=pages * PAGE_GIB)
    samples = run_tree(engine, prompts_of([1, 20], 6), n=2).values()
    metrics = engine.take_metrics()
    assert (metrics["prefilled_tokens"] > 1 + 20) == (pages == 8)
    assert (metrics["tokens_per_pass"] > 1) == (drafts > 0)
    assert worst_gap(model, samples) < 1e-4
    assert worst_gap(model, samples, replay=False) > 0.1


def test_the_triton_passes_give_routes_too():
    """Their batches are padded."""
    model = near_ties(0, vocab_size=6, num_hidden_layers=1)
    engine = fickle_engine(model, drafts=2, triton=True)
    assert worst_gap(model, run_tree(engine, prompts_of([5], 6), n=3, cap=3).values()) < 1e-4


def sampled_groups(model, chosen):
    """Assessed groups as a step would sample them for the method `chosen`."""
    engine = fickle_engine(model, end_ids=(1, 2, 3))
    plan = Plan(
        4,
        16,
        Sampling(TEMPERATURE),
        2,
        lambda ids, _: prefix_length(ETA, len(ids)),
        log_probs=True,
        keep_continuations=chosen.trains_continuations,
        prefix_routes_only=chosen.reads_only_prefixes,
    )
    sampler = Sampler(engine, Recorder(), lambda ids: "x " * len(ids), engine.world)
    return [chosen.assess(group) for group in sampler.sample(PROMPTS, plan, 0)]


def test_pppo_keeps_only_the_routes_that_its_rows_can_read():
    for group in sampled_groups(near_ties(0), method()):
        for output in group.outputs:
            assert output.routes.shape == (len(group.prompt.ids) + output.prefix_length - 1, 3, 2)
            assert output.routes.base is None
            assert all(continuation.routes is None for continuation in output.continuations)


class EveryToken(PPPO):
    def token_masks(self, groups):
        return [[np.ones(len(output.ids), bool) for output in group.outputs] for group in groups]


@pytest.mark.parametrize(
    "chosen",
    [
        method(),
        method(kl=0.1),
        method(suffix_weight=0.5),
        method(GRPO),
        method(EveryToken),
        method(runpy.run_path(CONTINUATIONS)["TrainContinuations"]),
    ],
    ids=["pppo", "kl", "suffix", "grpo", "own masks", "own rows"],
)
@torch.no_grad()
def test_every_methods_rows_get_the_routes_that_sampled_them(chosen, caplog):
    """Two of the questions have the same prompt, routed in two ways, so some rows differ only in their routes."""
    model = near_ties(0)
    groups = sampled_groups(model, chosen)
    rows = with_routes(chosen.rows(groups), groups)
    assert len(rows) > 3 and not caplog.records
    for row in rows:
        wanted = routed_log_probs(model, row.prompt, row.tokens, row.routes, TEMPERATURE)
        assert wanted.numpy() == pytest.approx(row.terms["sampled"], abs=1e-4)


def test_responses_with_the_same_tokens_keep_their_own_routes():
    (group,) = random_groups(tiny_model(), 1, ETA, TEMPERATURE)
    twins = []
    for number in range(3):
        routes = random_routes(len(group.prompt.ids) + 2, number)
        twins.append(replace(group.outputs[0], ids=[4, 5, 6], log_probs=[-number] * 3, routes=routes))
    rows = [Row(group.prompt.ids, [4, 5], {"sampled": [-number] * 2}) for number in range(3)]
    for row, twin in zip(with_routes(rows, [replace(group, outputs=twins)]), twins, strict=True):
        assert np.array_equal(row.routes, twin.routes[:-1])


def test_a_twin_whose_routes_end_sooner_is_passed_over():
    (group,) = random_groups(tiny_model(), 1, ETA, TEMPERATURE)
    routes = random_routes(len(group.prompt.ids) + 1, 0)
    short = replace(group.outputs[0], ids=[4, 5], log_probs=[-1, -2], routes=routes[:-1])
    long = replace(short, ids=[4, 5, 6], log_probs=[-1, -2, -3], routes=routes)
    row = Row(group.prompt.ids, [4, 5], {"sampled": [-1, -2]})
    (routed,) = with_routes([row], [replace(group, outputs=[short, long])])
    assert np.array_equal(routed.routes, routes)


def test_a_row_that_no_engine_sampled_is_left_to_the_router(caplog):
    (row,) = with_routes([Row([9, 9], [9])], sampled_groups(near_ties(0), method()))
    assert row.routes is None and "1 of 1 rows" in caplog.text


@given(st.lists(st.tuples(st.integers(2, 4), st.integers(1, 5), st.integers(0, 9), st.integers(0, 1))))
def test_each_packed_token_has_its_own_rows_route(shapes):
    """A token's id says which route it should have, and 0 that it should have none."""
    rows = []
    for number, (prompt, tokens, routed, variant) in enumerate(shapes):
        ids = [1 + 4 * variant + place for place in range(prompt)] + [10 + number] * tokens
        routes = np.array(ids[:routed], np.uint8)[:, None, None] if routed else None
        ids = [token if place < routed else 0 for place, token in enumerate(ids)]
        rows.append(Row(ids[:prompt], ids[prompt:], routes=routes))
    sequences = [[rows[number] for number in sequence] for sequence in share_prompts(rows, 20)]
    batch = pack_sequences(sequences, 4, torch.device("cpu"))
    if all(row.routes is None for row in rows):
        assert batch.boundaries.routes is None
    else:
        assert batch.boundaries.routes.flatten().tolist() == batch.ids[0].tolist()
        assert batch.boundaries.has_routes.tolist() == (batch.ids[0] > 0).tolist()


def check_gradient(world, layout, settings, model):
    """With random routes, nearly every token is sent where its router would not send it."""
    hf = tiny_model("qwen3_moe", tied=False, **model)
    trainer = make_trainer(world, hf, layout, **settings)
    policy = copy.deepcopy(hf).double()
    rng = random.Random(0)
    rows = []
    for number in range(14):
        prompt = [3, 9, 4, 7, 8, 2, 6]
        tokens = rng.choices(range(VOCAB), k=rng.randint(1, 14))
        routes = np.concatenate([random_routes(7, number % 2), random_routes(len(tokens) - 1, 2 + number)])
        rows.append(Row(prompt, tokens, {"weight": rng.gauss(0, 1)}, routes))
    rows[0] = replace(rows[0], routes=None)
    rows[1] = replace(rows[1], routes=rows[1].routes[:8])
    assert 3 <= len(share_prompts(rows, 40)) < len(rows)

    wanted = [routed_log_probs(policy, row.prompt, row.tokens, row.routes, TEMPERATURE) for row in rows]
    scores = world.broadcast(trainer.passes.score(rows))
    for score, of_row in zip(scores, wanted, strict=True):
        assert score.log_probs == pytest.approx(of_row.detach().numpy(), abs=1e-4)
    assert (wanted[2] - log_probs(policy, rows[2].prompt, rows[2].tokens, TEMPERATURE)).abs().max() > 0.05

    before = weights(trainer)
    trainer.update(rows, lambda log_probs, terms: {"loss": (terms["weight"] * log_probs).sum()})
    sum(row.terms["weight"] * of_row.sum() for row, of_row in zip(rows, wanted, strict=True)).backward()
    gradients = saved_names((name, parameter.grad) for name, parameter in policy.named_parameters())
    assert all(gradients[f"model.layers.{layer}.mlp.gate.weight"].norm() > 0.01 for layer in range(3))
    assert_close({name: (before[name] - after) / 1000 for name, after in weights(trainer).items()}, gradients)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("layout", "settings", "model"),
    [
        ({}, {}, {}),
        ({}, {"recompute": True}, {"norm_topk_prob": False}),
        pytest.param({"expert": 2}, {}, {}, marks=pytest.mark.slow),
        pytest.param(
            {"tensor": 2, "pipeline": 2, "expert": 2}, {"recompute": True}, {}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_the_gradient_matches_float64_with_the_same_routes(layout, settings, model):
    on_ranks(layout, check_gradient, settings, model)


def check_passes(world, layout):
    """Two updates, scores before the rewards, and a reference model: every kind of pass that a step makes."""

    class Scored(PPPO):
        needs_scores = True

    model = near_ties(1)
    trainer = make_trainer(world, model)
    trainer.set_learning_rate(0)
    for kind in (PPPO, Scored):
        chosen = method(kind, updates=2, kl=0.1)
        groups = assess(trainer.passes, sampled_groups(near_ties(0), chosen), chosen)
        with patch.object(trainer, "update", wraps=trainer.update) as update:
            metrics = learn(trainer, groups, chosen, reference=trainer.passes)
        assert metrics["updates"] == 2 and metrics["log_prob_gap"] < 1e-5
        rows = update.call_args.args[0]
        free = trainer.passes.score([replace(row, routes=None) for row in rows])
        for row, own in zip(rows, free, strict=True):
            assert row.terms["old"] == pytest.approx(row.terms["sampled"], abs=1e-4)
            assert row.terms["reference"] == pytest.approx(own.log_probs, abs=1e-4)
        assert max(np.abs(row.terms["reference"] - row.terms["old"]).max() for row in rows) > 0.05


@pytest.mark.megatron
def test_every_pass_of_the_policy_replays_and_the_reference_model_does_not():
    on_ranks({}, check_passes)


def check_bf16(world, layout):
    def sampled_rows(model, routes):
        settings = EmbeddedSettings(kv_gib=0.01)
        engine = EmbeddedEngine(
            settings, model.config, torch.bfloat16, [], 64, world, Decoding(routes=routes)
        )
        load(engine, model)
        return rows_of(sample_family(engine, [5, 6, 7], 60, Sampling(TEMPERATURE), width=4))

    dense = tiny_model(tied=False).bfloat16()
    dense_gap = mean_gap(make_trainer(world, dense, dtype="bfloat16").passes, sampled_rows(dense, False))
    moe = tiny_model("qwen3_moe", tied=False, num_experts=32, moe_intermediate_size=96).bfloat16()
    passes = make_trainer(world, moe, dtype="bfloat16").passes
    rows = sampled_rows(moe, True)
    replayed = mean_gap(passes, rows)
    free = mean_gap(passes, [replace(row, routes=None) for row in rows])
    print(f"dense {dense_gap:.4f}, MoE {free:.4f}, MoE with replay {replayed:.4f}")
    assert replayed < 1.2 * dense_gap
    assert free > 1.5 * replayed


@pytest.mark.megatron
def test_in_bfloat16_replay_brings_the_gap_down_to_a_dense_models():
    on_ranks({}, check_bf16)


@pytest.mark.megatron
@pytest.mark.slow
def test_a_run_replays_by_default_and_in_its_start_up_check(small_run, toy_task, tmp_path):
    """The experts tie so nearly that float32 rounding decides between them."""
    folder = shutil.copytree(toy_task / "model", tmp_path / "model")
    toy = AutoConfig.from_pretrained(folder)
    near_ties(0, 1e-7, vocab_size=toy.vocab_size, eos_token_id=toy.eos_token_id).save_pretrained(folder)
    (tmp_path / "verifier.py").write_text("def score(question, response):\n    return len(response) % 2\n")
    changes = [f"model.path={folder}", f"grading.verifier={tmp_path}/verifier.py:score", "steps=1"]
    changes += ["validation.size=0", "rollout.drafts=2"]

    def first_step(name, *more):
        assert main(["train", *small_run, *changes, f"output_dir={tmp_path / name}", *more]) == 0
        line = json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
        assert line["grad_norm"] > 0
        return line

    replayed = first_step("replayed", "parallel.expert=2")
    assert replayed["log_prob_gap"] < 1e-5
    assert replayed["tokens_per_pass"] > 1  # a failed check would have turned drafts off
    free = first_step("free", "rollout.replay_routing=false", "rollout.max_log_prob_gap=9")
    assert free["log_prob_gap"] > 1e-4
