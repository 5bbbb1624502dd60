"""Our attention back end inside real servers, with Triton's interpreter running the kernel."""

import random
import re

import torch
from fleets import NEEDS_SERVERS, gap, sample, saved, started, sync
from tiny import VOCAB, log_probs, tiny_model
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pppo_megatron.kernels.fp8_kv import kv_scales, to_fp8
from pppo_megatron.rollout.engine import Decoding, Request

pytestmark = NEEDS_SERVERS


def family(engine):
    """A parent and its continuations, whose shared block ends in KV that our back end stored while decoding."""
    prompt = random.Random(0).choices(range(VOCAB), k=62)
    (parent,) = sample(engine, Request(prompt, 1, 4, 0, log_probs=True, keep=True))
    ids = prompt + parent.tokens[:3]
    assert len(ids) == 65
    return [parent, *sample(engine, Request(ids, 8, 3, 1, log_probs=True, parent=parent))]


def errors(samples, model):
    return torch.cat(
        [log_probs(model, s.request.ids, s.tokens) - torch.tensor(s.log_probs) for s in samples]
    ).abs()


def least_share_read(folder):
    log = next(folder.rglob("server-0.log")).read_text()
    return min(int(read) / int(held) for read, held in re.findall(r"shared reads: (\d+) of (\d+)", log))


def test_continuations_and_their_drafts_share_one_read_and_match_transformers(tmp_path):
    model = tiny_model(num_hidden_layers=2)
    with started(
        model, tmp_path, Decoding(drafts=3), shared_reads=True, flags=["--log-level=debug"]
    ) as engine:
        sync(engine, saved(model, tmp_path / "weights"))
        assert engine.levers == ["shared reads", "drafts"]
        assert errors(family(engine), model).max() < 1e-4
    assert least_share_read(tmp_path) < 0.3


def with_large_keys(factor, seed):
    model = tiny_model(num_hidden_layers=2, seed=seed).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.k_norm.weight *= factor
        layer.self_attn.q_norm.weight /= factor
    return model


def round_kv_to_fp8(model):
    def attend(module, query, key, value, *arguments, **settings):
        norm = model.model.layers[module.layer_idx].input_layernorm.weight
        scales = kv_scales(norm, module.k_proj.weight, module.v_proj.weight, 16, module.k_norm.weight)
        key = to_fp8(key, scales[0]).float() * scales[0]
        value = to_fp8(value, scales[1]).float() * scales[1]
        return sdpa_attention_forward(module, query, key, value, *arguments, **settings)

    AttentionInterface.register("fp8_kv", attend)
    model.set_attn_implementation("fp8_kv")


def test_fp8_kv_holds_keys_beyond_its_range_with_scales_that_follow_each_sync(tmp_path):
    settings = {"shared_reads": True, "flags": ["--log-level=debug"]}
    with started(with_large_keys(1, 0), tmp_path, Decoding(kv_dtype="fp8"), **settings) as engine:
        for version, factor in enumerate([1, 1000]):
            model = with_large_keys(factor, version)
            sync(engine, saved(model, tmp_path / "weights"), version)
            samples = family(engine)
            assert 1e-3 < errors(samples, model).mean() < 0.05
            round_kv_to_fp8(model)
            assert errors(samples, model).mean() < 1e-4
        assert engine.levers == ["shared reads", "FP8 KV"]
    assert least_share_read(tmp_path) < 0.3


def test_servers_that_cannot_start_with_the_levers_start_without(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SGLANG_PLUGINS", "none")  # as where this package is not installed beside SGLang
    model = tiny_model(num_hidden_layers=1)
    with started(model, tmp_path, Decoding(drafts=3), shared_reads=True) as engine:
        sync(engine, saved(model, tmp_path / "weights"))
        assert engine.levers == [] and gap(engine, model) < 1e-4
        assert engine.take_metrics()["tokens_per_pass"] == 1
    assert re.search(r"(?s)With shared reads and drafts.*invalid choice.*stock decoding", caplog.text)
