"""The trainer's and the embedded engine's CUDA branches, at real recipes' widths. See fake_cuda.py for the limits."""

import shutil
from functools import partial

import fake_cuda
import pytest
import torch
from fake_cuda import GPU, calls
from transformers import AutoConfig

from pppo_megatron.cluster.plan.shapes import qwen3_shape
from pppo_megatron.config import load_config
from pppo_megatron.methods.objective import clipped_objective
from pppo_megatron.model import packing
from pppo_megatron.model.build import build_model, start_parallel
from pppo_megatron.rollout.embedded import graphs
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.engine import STOCK, Decoding, Sampling
from pppo_megatron.rollout.handover import hand_over, sample_family
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Row
from pppo_megatron.world import World

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="other tests run this on the GPU itself"),
]
LENGTHS = (1500, 3500, 700, 2000)


def recipe(name, *overrides):
    """Its settings, and its model with two layers a stage."""
    config = load_config(name, [*overrides, "model.transformer_engine=false"])
    shape = vars(qwen3_shape(config.model.path)) | {"num_hidden_layers": 2 * config.parallel.pipeline}
    return config, AutoConfig.for_model(**shape, rope_parameters={"rope_type": "default", "rope_theta": 1e6})


def make_trainer(config, hf):
    fake_cuda.join(0, config.parallel.ranks())
    start_parallel(config.parallel)
    gpt = build_model(hf, config.model, config.parallel)
    return Trainer(gpt, hf, config.model, config.optimizer, 1.0, World(GPU))


def update(trainer, config):
    terms = {"advantage": 1.0, "weight": 1.0, "sampled": 0.0}
    rows = [Row([1] * 150, [2] * length, terms) for length in LENGTHS * config.parallel.data]
    return trainer.update(rows, partial(clipped_objective, config.algorithm))


def check_updates():
    for overrides in (["qwen3-8b"], ["qwen3-4b", "model.recompute=true"]):
        config, hf = recipe(*overrides)
        trainer = make_trainer(config, hf)
        calls.clear()
        update(trainer, config)
        for name in ("_flash_attention_forward", "_flash_attention_backward", "_fused_adamw_"):
            assert calls[name], (name, calls)
        assert any("reduce_scatter" in name for name in calls), calls
        assert calls["spread_rows"], calls  # the head's Triton kernel

        parameters = sum(parameter.numel() for parameter in trainer.gpt.parameters())
        calls.clear()
        offload = trainer.offload()
        assert not any(parameter.untyped_storage().nbytes() for parameter in trainer.gpt.parameters())
        offload.restore()
        state = parameters * (2 + 12 / config.parallel.data)  # bfloat16 weights; a share of the optimizer
        assert calls["copy to cpu"] == calls["copy to cuda"] == pytest.approx(state, rel=0.01)
        assert 0 < calls["pinned"] <= state / 2**28 + 1
        update(trainer, config)

    config, hf = recipe("qwen3-0.6b")
    (scores,) = make_trainer(config, hf).passes.score([Row([1] * 150, [2] * 700)])
    assert scores.log_probs.shape == (700,)

    upload = packing._upload
    for planted in ("float32", "int32"):  # the loss's terms; the attention's boundaries

        def forgetful(values, dtype, device, planted=planted):
            return upload(values, dtype, torch.device("cpu") if dtype.__name__ == planted else device)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="device"):
            patch.setattr(packing, "_upload", forgetful)
            update(make_trainer(config, hf), config)


def test_an_update_and_an_offload(tmp_path):
    fake_cuda.run(check_updates, tmp_path)


def check_decoding():
    config, hf = recipe("qwen3-4b", "parallel.tensor=1", "parallel.data=1")
    trainer = make_trainer(config, hf)

    def sample(decoding, sampling):
        engine = EmbeddedEngine(
            config.rollout.embedded, hf, torch.bfloat16, [0], 11_800, World(GPU), decoding
        )
        engine.sleep()
        hand_over(engine, trainer.weights())
        calls.clear()
        samples = sample_family(engine, [1] * 150, 8, sampling)
        engine.close()
        return samples

    for decoding, sampling in [(STOCK, Sampling(0.6, 0.95, 20)), (Decoding(3, "fp8"), Sampling())]:
        assert [len(each.tokens) for each in sample(decoding, sampling)] == [8, 8, 4, 4, 4, 4]
        assert calls["replay"] >= 3, calls

    draw = graphs.draw
    plants = {
        "device": lambda logits, uniforms, *rest: draw(logits, torch.ones(uniforms.shape), *rest),
        "being captured": lambda logits, *rest: draw(logits - logits.max().item(), *rest),
    }
    for complaint, planted in plants.items():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=complaint):
            patch.setattr(graphs, "draw", planted)
            sample(STOCK, Sampling())


def test_the_embedded_engine_from_prefill_to_replayed_graphs(tmp_path):
    fake_cuda.run(check_decoding, tmp_path)
