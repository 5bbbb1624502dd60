import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import saved_names
from safetensors.torch import load_file
from tiny import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from pppo_megatron.errors import InputError
from pppo_megatron.model import hf_files
from pppo_megatron.model.stored import read_weights
from pppo_megatron.model.weight_map import weight_map


@given(
    st.sampled_from(["qwen3", "qwen2", "llama", "qwen3_moe"]),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 2),
    st.integers(1, 3),
)
def test_sharding_and_unsharding_are_inverse(kind, ranks, kv_heads_a_rank, heads_a_group):
    kv_heads = ranks * kv_heads_a_rank
    shape = {
        "vocab_size": 8,
        "hidden_size": 24 * ranks,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "head_dim": 2,
    }
    shape |= {"num_attention_heads": kv_heads * heads_a_group, "num_key_value_heads": kv_heads}
    shape |= {"num_experts": 2, "moe_intermediate_size": 3} if kind == "qwen3_moe" else {}
    for weight in weight_map(AutoConfig.for_model(kind, **shape)):
        parts = {name: torch.randn(size) for name, size in weight.parts.items()}
        shards = [
            weight.shard(list(parts.values()), rank, ranks) for rank in range(weight.shard_count(ranks))
        ]
        assert all(list(shard.shape) == weight.shard_shape(ranks) for shard in shards)
        torch.testing.assert_close(weight.unshard(shards), parts, rtol=0, atol=0)


@pytest.mark.parametrize("size", ["0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B"])
def test_the_map_covers_every_tensor_of_every_qwen3(shared_data, size):
    values = json.loads((shared_data / "qwen3_configs.json").read_text())["models"][size]
    config = AutoConfig.for_model(**{"model_type": "qwen3"} | values)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    mapped = [part for weight in weight_map(config) for part in weight.parts.items()]
    assert sorted(mapped) == sorted(
        (name, tuple(t.shape)) for name, t in saved_names(model.named_parameters()).items()
    )


@pytest.mark.parametrize("kind", ["qwen3", "qwen2", "qwen3_moe"])
@pytest.mark.parametrize("file_bytes", [50_000, 2**30])
def test_written_weights_load_in_transformers_and_back(tmp_path, monkeypatch, kind, file_bytes):
    monkeypatch.setattr(hf_files, "FILE_BYTES", file_bytes)
    model = tiny_model(kind)
    tensors = {name: tensor.clone() for name, tensor in saved_names(model.named_parameters()).items()}
    model.config.save_pretrained(tmp_path)
    hf_files.write_weights(tmp_path, tensors.items())
    assert (tmp_path / hf_files.INDEX).exists() == (file_bytes == 50_000)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict()
    )
    stored = hf_files.HfWeights(tmp_path, model.config)
    assert all(torch.equal(stored[name], tensor) for name, tensor in tensors.items())


def test_fused_experts_are_read_one_by_one(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=48)  # square, so that no shape check can stand in
    model.save_pretrained(tmp_path / "separate")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "fused/model.safetensors")
    fused = dict(read_weights(tmp_path / "fused", model.config))
    torch.testing.assert_close(fused, load_file(tmp_path / "separate/model.safetensors"), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"config\.json makes it"):
        hf_files.HfWeights(tmp_path / "fused", tiny_model("qwen3_moe").config)


def test_a_tied_model_may_hold_only_its_head(tmp_path):
    model = tiny_model()
    tensors = saved_names(model.named_parameters())
    embedding = tensors.pop("model.embed_tokens.weight")
    hf_files.write_weights(tmp_path, [*tensors.items(), ("lm_head.weight", embedding)])
    assert torch.equal(hf_files.HfWeights(tmp_path, model.config)["model.embed_tokens.weight"], embedding)


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    model = tiny_model()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="no safetensors"):
        hf_files.HfWeights(tmp_path, model.config)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lm_head\.weight .* is missing"):
        hf_files.HfWeights(tmp_path, tiny_model(tied=False).config)
    with pytest.raises(InputError, match=r"gate_proj.* is \(96, 48\)"):
        hf_files.HfWeights(tmp_path, tiny_model(intermediate_size=32).config)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot read the weights"):
        hf_files.HfWeights(tmp_path, model.config)
