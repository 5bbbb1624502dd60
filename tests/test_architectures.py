"""Each model family and kind of RoPE against `transformers`, and configs as their publishers spell them."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from reference import saved_names
from test_embedded_engine import make_engine, run
from test_trainer import check_gradients, on_ranks
from tiny import YARN, edit_json, log_probs, tiny_model
from transformers import AutoModelForCausalLM

import pppo_megatron
from pppo_megatron.errors import InputError
from pppo_megatron.model.architectures import ARCHITECTURES
from pppo_megatron.model.source import read_config
from pppo_megatron.model.weight_map import tensor_shapes
from pppo_megatron.rollout.engine import Request

# The published shape of DeepSeek-R1-Distill-Qwen-1.5B, with its unused sliding window and no `head_dim`.
R1_DISTILL = {
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 131072,
    "max_window_layers": 21,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}


def config_from(folder, **changes):
    (folder / "config.json").write_text(json.dumps(R1_DISTILL | changes))
    return read_config(folder)


@pytest.mark.megatron
@pytest.mark.parametrize("layout", [{}, pytest.param({"tensor": 2}, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize(
    "model", [{"kind": "qwen2", "tied": False}, {"rope_parameters": YARN}], ids=["qwen2", "yarn"]
)
def test_log_probs_and_every_gradient_match_float64(layout, model):
    on_ranks(layout, check_gradients, model, {})


@pytest.mark.parametrize("scaling", [{}, {"attention_factor": 1.3}, {"mscale": 2.0, "mscale_all_dim": 0.5}])
def test_the_embedded_engine_runs_qwen2_with_yarn_in_its_old_spelling(tmp_path, scaling):
    tiny_model("qwen2", max_position_embeddings=16).save_pretrained(tmp_path)
    old = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16} | scaling
    edit_json(tmp_path / "config.json", drop=["rope_parameters"], rope_theta=10000, rope_scaling=old)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    exact = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    model.config = read_config(tmp_path)
    assert model.config.max_position_embeddings == 64
    prompt = list(range(2, 22))
    for sample in run(make_engine(model), Request(prompt, 3, 20, 0, log_probs=True)):
        assert sample.log_probs == pytest.approx(log_probs(exact, prompt, sample.tokens).tolist(), abs=1e-4)


def test_r1_distill_is_accepted_and_every_tensor_is_mapped(tmp_path):
    config = config_from(tmp_path)
    with torch.device("meta"):
        tensors = saved_names(AutoModelForCausalLM.from_config(config).named_parameters())
    assert tensor_shapes(config) == {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert sum(map(math.prod, tensor_shapes(config).values())) == 1_777_088_000


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma"}, "supported are qwen3, qwen3_moe, qwen2, llama"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"model_type": "llama", "attention_bias": True}, "biases"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ({"partial_rotary_factor": 0.5}, "a part of each head"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        config_from(tmp_path, **changes)


def test_only_the_table_tells_families_apart():
    sources = Path(pppo_megatron.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if re.search(r"model_type (==|!=|in) ", path.read_text())]


def test_the_table_names_each_familys_class():
    for kind, family in ARCHITECTURES.items():
        assert type(tiny_model(kind)).__name__ == family.model_class
