"""The real Megatron trainer against the paper's equations on `transformers`, in every layout."""

import copy
import os
import statistics
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from host_waits import HostWaits
from reference import assert_close, graded, method, paper_loss, random_groups, saved_names
from tiny import VOCAB, log_probs, tiny_model

from pppo_megatron.kernels.fused_head import triton_rows
from pppo_megatron.model.build import build_model, start_parallel
from pppo_megatron.model.packing import sequence_length, share_prompts
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.shards import import_weights
from pppo_megatron.ranks import run_ranks
from pppo_megatron.training import passes
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.training.step import learn
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Row

pytestmark = pytest.mark.megatron
# Where Transformer Engine is installed, Megatron's router multiplies with it.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

ETA, TEMPERATURE = 0.35, 0.7
OBJECTIVE = method().loss
# With so large an ε, Adam's step is −1000 × the gradient. It is thus read after all reductions, as it is applied.
REVEALING = OptimizerSettings(lr=1e11, eps=1e8, betas=(0, 0), weight_decay=0, max_grad_norm=1e9)
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


def make_trainer(world, hf, layout=None, optimizer=REVEALING, **changes):
    parallel = ParallelSettings(**layout or {})
    settings = ModelSettings(
        **{"path": "-", "dtype": "float32", "micro_batch_tokens": 40, "head_chunk_tokens": 7} | changes
    )
    start_parallel(parallel)
    gpt = build_model(hf.config, settings, parallel)
    import_weights(gpt, hf.config, saved_names(hf.named_parameters()))
    return Trainer(gpt, hf.config, settings, optimizer, TEMPERATURE, world)


def weights(trainer):
    return {name: tensor.cpu().double() for name, tensor in trainer.weights()}


def on_ranks(layout, check, *arguments):
    ranks = ParallelSettings(**layout).ranks()
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"this layout needs {ranks} GPUs")
    run_ranks(lambda: ranks, check, layout, *arguments)


def check_gradients(world, layout, model, settings, one_row=False):
    hf = tiny_model(**model)
    trainer, policy = make_trainer(world, hf, layout, **settings), copy.deepcopy(hf).double()
    before = weights(trainer)
    assert_close(before, saved_names(policy.named_parameters()), 0)
    old_policy = copy.deepcopy(policy)
    for parameter in old_policy.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    groups = random_groups(policy, 1 if one_row else 4, ETA, TEMPERATURE)
    if one_row:
        empty, trained = groups[0].outputs[:2]
        outputs = [replace(empty, verdict=graded(0), continuations=[]), replace(trained, verdict=graded(1))]
        groups = [method().assess(replace(groups[0], outputs=outputs))]
    rows = [
        replace(
            r,
            terms=r.terms | {"old": log_probs(old_policy, r.prompt, r.tokens, TEMPERATURE).detach().numpy()},
        )
        for r in method().rows(groups)
    ]
    assert len(rows) == 1 if one_row else len(rows) > 5
    if not one_row and trainer.passes.settings.micro_batch_tokens > 1:  # the test covers shared prompts
        assert len(share_prompts(rows, trainer.passes.settings.micro_batch_tokens)) < len(rows)
    check_scores(trainer, policy, rows)  # first, as a scoring pass must leave no gradient behind

    result = trainer.update(rows, OBJECTIVE)
    loss, clipped = paper_loss(policy, old_policy, groups, ETA, TEMPERATURE)
    loss.backward()
    want = saved_names((name, parameter.grad) for name, parameter in policy.named_parameters())
    assert one_row or 0.1 < clipped < 0.9
    assert result["clipped"] / sum(len(row.tokens) for row in rows) == pytest.approx(clipped)
    assert result["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result["grad_norm"] == pytest.approx(
        torch.cat([g.flatten() for g in want.values()]).norm().item(), rel=1e-4
    )
    assert_close({name: (before[name] - after) / 1000 for name, after in weights(trainer).items()}, want)


@torch.no_grad()
def check_scores(trainer, policy, rows):
    for row, scores in zip(rows, trainer.world.broadcast(trainer.passes.score(rows)), strict=True):
        logits = policy(torch.tensor([row.prompt + row.tokens])).logits[0, len(row.prompt) - 1 : -1]
        log_p = (logits / TEMPERATURE).log_softmax(-1)
        uniform = torch.full_like(log_p, 1 / VOCAB)
        assert scores.log_probs == pytest.approx(log_p[range(len(log_p)), row.tokens].numpy(), abs=1e-4)
        assert scores.entropy == pytest.approx(-(log_p.exp() * log_p).sum(1).numpy(), abs=1e-4)
        assert scores.self_certainty == pytest.approx(
            (uniform * (uniform.log() - log_p)).sum(1).numpy(), abs=1e-4
        )


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, {}),
        ({"tied": False}, {"micro_batch_tokens": 4096, "head_chunk_tokens": 4096}),
        ({}, {"micro_batch_tokens": 1, "recompute": True}),
        ({"kind": "llama", "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}, {}),
        ({"kind": "qwen3_moe", "tied": False}, {}),
        ({"kind": "qwen3_moe", "norm_topk_prob": False}, {}),
    ],
)
def test_loss_and_every_gradient_match_the_paper(model, settings):
    on_ranks({}, check_gradients, model, settings)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ({"tensor": 2}, "qwen3"),
        ({"pipeline": 2}, "qwen3"),  # three layers: an uneven split
        ({"data": 2}, "qwen3"),
        ({"tensor": 2, "pipeline": 2}, "qwen3"),
        ({"expert": 2}, "qwen3_moe"),
        ({"tensor": 2, "pipeline": 2, "expert": 2}, "qwen3_moe"),
    ],
    ids=str,
)
def test_every_layout_gives_the_same_gradient(layout, kind, tied):
    on_ranks(layout, check_gradients, {"kind": kind, "tied": tied}, {"recompute": tied})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ({"data": 2, "tensor": 2}, "qwen3"),
        ({"data": 2, "pipeline": 2}, "qwen3"),
        ({"expert": 2}, "qwen3_moe"),
    ],
    ids=str,
)
def test_a_rank_may_have_nothing_to_train(layout, kind):
    on_ranks(layout, check_gradients, {"kind": kind}, {}, True)


def check_waits(world, layout):
    hf, found = tiny_model(), []
    trainer = make_trainer(world, hf, optimizer=OptimizerSettings())
    rows = method().rows(random_groups(hf, 4, ETA, TEMPERATURE))
    trainer.update(rows, OBJECTIVE)  # the first also sets things up
    for some in (rows[:1], rows):
        waits = HostWaits(uploads=False)
        waits.around(trainer.update)(some, OBJECTIVE)
        found.append(waits.found)
    assert sum(sequence_length([row]) for row in rows) > 2 * trainer.passes.settings.micro_batch_tokens
    assert found[0] == found[1] != []


def test_an_update_waits_for_the_device_only_after_its_last_micro_batch():
    on_ranks({}, check_waits)


def check_triton_rows(world, layout):
    with patch.object(passes, "row_kernel", lambda _: triton_rows):
        check_gradients(world, layout, {}, {})


def test_the_triton_head_gives_the_same_gradient():
    on_ranks({}, check_triton_rows)


def check_plain_packing(world, layout):
    with patch.object(passes, "share_prompts", lambda rows, _: [[number] for number in range(len(rows))]):
        check_gradients(world, layout, {}, {})


def test_rows_that_share_no_prompt_give_the_same_gradient():
    on_ranks({}, check_plain_packing)


def check_entropy(world, layout, bonus):
    def objective(log_probs, terms):
        gain = terms["advantage"] * log_probs
        if bonus:  # not linear, so that each token's entropy has a gradient of its own
            gain = gain + bonus * terms["entropy"].square()
        return {"loss": -0.01 * gain.sum(), "entropy": terms["entropy"].sum()}

    hf = tiny_model()
    trainer, policy = make_trainer(world, hf, layout), copy.deepcopy(hf).double()
    before = weights(trainer)
    rows = method().rows(random_groups(policy, 4, ETA, TEMPERATURE))
    result = trainer.update(rows, objective, entropy=True)

    total = 0
    for row in rows:
        logits = policy(torch.tensor([row.prompt + row.tokens])).logits[0, len(row.prompt) - 1 : -1]
        choices = torch.distributions.Categorical(logits=logits / TEMPERATURE)
        terms = {"advantage": torch.tensor(row.terms["advantage"]), "entropy": choices.entropy()}
        sums = objective(choices.log_prob(torch.tensor(row.tokens)), terms)
        sums["loss"].backward()
        total += sums["entropy"].item()
    assert result["entropy"] == pytest.approx(total, rel=1e-5)
    want = saved_names((name, parameter.grad) for name, parameter in policy.named_parameters())
    assert_close({name: (before[name] - after) / 1000 for name, after in weights(trainer).items()}, want)


@pytest.mark.parametrize(
    ("layout", "bonus"),
    [({}, 0.5), ({}, 0), pytest.param({"tensor": 2, "pipeline": 2}, 0.5, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_entropy_and_its_gradient_reach_the_objective(layout, bonus):
    on_ranks(layout, check_entropy, bonus)


def check_several_updates(world, layout):
    hf, optimizer = tiny_model(), OptimizerSettings(lr=0.02, eps=1e-3, max_grad_norm=0.05, weight_decay=0.1)
    trainer, policy = make_trainer(world, hf, optimizer=optimizer), copy.deepcopy(hf).double()
    old_policy, before = copy.deepcopy(policy), weights(trainer)
    groups = random_groups(policy, 6, ETA, TEMPERATURE)
    metrics = learn(trainer, groups, method(updates=3))

    adam = torch.optim.AdamW(policy.parameters(), 0.02, eps=1e-3, weight_decay=0.1)
    losses = []
    for first in range(3):
        adam.zero_grad()
        losses.append(paper_loss(policy, old_policy, groups[first::3], ETA, TEMPERATURE)[0])
        losses[-1].backward()
        assert torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.05) > 0.05
        adam.step()
    assert metrics["updates"] == 3 and metrics["clip_fraction"] > 0 and metrics["log_prob_gap"] < 1e-5
    assert metrics["loss"] == pytest.approx(sum(losses).item() / 3, rel=1e-4)
    want = {name: after - before[name] for name, after in saved_names(policy.named_parameters()).items()}
    assert_close({name: after - before[name] for name, after in weights(trainer).items()}, want, 1e-3)


def test_several_updates_follow_adamw_with_the_first_policy_as_old():
    on_ranks({}, check_several_updates)


def check_skipped_updates(world, layout):
    hf = tiny_model()
    groups = random_groups(hf, 3, ETA, TEMPERATURE)
    undisturbed = make_trainer(world, hf, optimizer=OptimizerSettings(lr=0.01))
    learn(undisturbed, groups, method())
    want = weights(undisturbed)

    trainer = make_trainer(world, hf, optimizer=OptimizerSettings(lr=0.01))
    assert learn(trainer, groups[1:2], method())["updates"] == 0
    for bad in (float("nan"), float("inf")):
        row = Row([2, 3], [4, 5], {"advantage": bad, "weight": 1.0, "sampled": 0.0})
        assert not torch.tensor(trainer.update([row], OBJECTIVE)["grad_norm"]).isfinite()
    assert_close(weights(trainer), saved_names(hf.named_parameters()), 0)
    learn(trainer, groups, method())  # the same step as without them: Adam's state was not touched
    assert_close(weights(trainer), want, 0)


def test_no_signal_and_non_finite_gradients_change_nothing():
    on_ranks({}, check_skipped_updates)


def check_offload(world, layout, dtype):
    hf, results = tiny_model(), []
    groups = random_groups(hf, 3, ETA, TEMPERATURE)
    for offloads in (False, True):
        trainer = make_trainer(world, hf, optimizer=OptimizerSettings(lr=0.01), dtype=dtype)
        for _ in range(2):
            if offloads:
                offload = trainer.offload()
                assert not any(p.untyped_storage().nbytes() for p in trainer.gpt.parameters())
                offload.restore()
            learn(trainer, groups, method())
        results.append(weights(trainer))
    assert_close(*results, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_changes_no_result(dtype):
    on_ranks({}, check_offload, dtype)


def check_master_weights(world, layout):
    hf = tiny_model().bfloat16().float()
    trainer = make_trainer(world, hf, optimizer=OptimizerSettings(lr=2e-4, weight_decay=0), dtype="bfloat16")
    name, groups = "model.norm.weight", random_groups(hf, 1, ETA, TEMPERATURE)
    before = weights(trainer)[name]
    learn(trainer, groups, method())
    assert torch.equal(
        weights(trainer)[name], before
    )  # one step is below bfloat16's resolution at 0.5 to 1.5
    for _ in range(25):
        learn(trainer, groups, method())
    assert (weights(trainer)[name] != before).float().mean() > 0.5


def test_small_steps_add_up_in_bfloat16():
    on_ranks({}, check_master_weights)


def check_bfloat16_gradient(world, layout):
    hf = tiny_model().bfloat16().float()
    trainer, policy = make_trainer(world, hf, layout, dtype="bfloat16"), copy.deepcopy(hf).double()
    before = weights(trainer)
    groups = random_groups(policy, 4, ETA, TEMPERATURE)
    # A step far larger than the weights, so that bfloat16 holds it to 3 digits.
    trainer.set_learning_rate(1e6 * REVEALING.eps)
    trainer.update(method().rows(groups), OBJECTIVE)
    paper_loss(policy, policy, groups, ETA, TEMPERATURE)[0].backward()

    want = saved_names((name, parameter.grad) for name, parameter in policy.named_parameters())
    got = {name: (before[name] - after) / 1e6 for name, after in weights(trainer).items()}
    errors = [float((got[name] - want[name]).norm() / want[name].norm()) for name in want]
    print(f"bfloat16 gradients: median error {statistics.median(errors):.3f}, worst {max(errors):.3f}")
    assert_close(got, want, 0.05)


def test_every_bfloat16_gradient_is_within_five_per_cent():
    on_ranks({}, check_bfloat16_gradient)
