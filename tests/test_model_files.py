"""An exported or converted folder is the same model for every reader, and can be told from any other."""

import json
import os
import shutil
import stat

import pytest
import torch
from reference import saved_names
from tiny import YARN, edit_json, log_probs, tiny_model
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from pppo_megatron.model import fingerprint
from pppo_megatron.model.description import FILES
from pppo_megatron.model.hf_files import write_weights
from pppo_megatron.model.source import open_model, read_config
from pppo_megatron.model.stored import read_weights
from pppo_megatron.training.convert import convert

TEXT = "So the sum is odd, and θ = π"


def published(folder, model, tokenizer_class="Qwen2Tokenizer"):
    """A folder as `transformers` 4 wrote Qwen's."""
    model.save_pretrained(folder)
    drop = ["rope_parameters", "dtype"]
    edit_json(folder / "config.json", drop, rope_theta=1000000, rope_scaling=None, torch_dtype="float32")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 3, vocab_size=270, show_progress=False, special_tokens=["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": tokenizer_class,
        "eos_token": "<end>",
        "additional_special_tokens": ["<end>"],
        "chat_template": "{{ messages[0].content }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def source(tmp_path):
    return published(tmp_path / "source", tiny_model())


def described(model, folder, dtype="float32", **options):
    folder.mkdir()
    model.describe(folder, dtype, **options)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name in FILES}


def entries(path):
    return json.loads(path.read_text())


def test_the_description_is_the_sources_even_once_that_is_gone(source, tmp_path):
    (source / "notes.json").write_text('{"private": 1}')
    model, before = open_model(str(source)), contents(source)
    shutil.rmtree(source)
    assert contents(described(model, tmp_path / "same")) == before
    assert not (tmp_path / "same/notes.json").exists()
    narrow = contents(described(model, tmp_path / "narrow", "bfloat16"))
    config = json.loads(before.pop("config.json"))
    assert json.loads(narrow.pop("config.json")) == config | {"torch_dtype": "bfloat16"}
    assert narrow == before


def test_a_runs_own_chat_template_replaces_the_sources(source, tmp_path):
    folder = described(open_model(str(source)), tmp_path / "out", chat_template="Q: θ")
    assert AutoTokenizer.from_pretrained(folder).chat_template == "Q: θ"
    assert entries(folder / "tokenizer_config.json")["chat_template"] == "Q: θ"


@pytest.mark.parametrize("kind", ["qwen2", "llama"])
def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(tmp_path, kind):
    """The R1-Distill models' are."""
    folder = published(tmp_path, tiny_model(kind, vocab_size=320), "LlamaTokenizerFast")
    model = open_model(str(folder))
    ids = model.tokenizer.encode(TEXT, add_special_tokens=False)
    assert ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert model.decode(ids) == TEXT


@pytest.mark.parametrize("differs", [True, False])
def test_a_model_flagged_as_tied_keeps_a_head_of_its_own(tmp_path, differs):
    model = tiny_model(tied=False)
    if not differs:
        model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    source = published(tmp_path / "source", model)
    edit_json(source / "config.json", tie_word_embeddings=True)
    convert(str(source), str(tmp_path / "mcore"))
    convert(str(tmp_path / "mcore"), str(tmp_path / "back"))
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "back").lm_head.weight, model.lm_head.weight
    )
    assert read_config(source).tie_word_embeddings != differs
    for folder in (tmp_path / "back", described(open_model(str(source)), tmp_path / "export")):
        assert entries(folder / "config.json")["tie_word_embeddings"] != differs


@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077], ids=oct)
def test_files_get_the_umasks_mode(source, tmp_path, umask):
    before = os.umask(umask)
    try:
        convert(str(source), str(tmp_path / "mcore"))
        convert(str(tmp_path / "mcore"), str(tmp_path / "back"))
    finally:
        os.umask(before)
    files = [*(tmp_path / "mcore").iterdir(), *(tmp_path / "back").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o666 & ~umask}


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_checkpoint_of_format_1_is_described_for_transformers_4(tmp_path, kind):
    model = open_model(str(published(tmp_path / "source", tiny_model(kind))))
    old = tmp_path / "old"
    model.config.save_pretrained(old)
    model.generation.save_pretrained(old)
    model.tokenizer.save_pretrained(old)
    (old / "pppo.json").write_text(json.dumps({"format": 1, "files": {}, "progress": {"step": 1}}))
    assert "rope_theta" not in entries(old / "config.json")

    folder = described(open_model(str(old)), tmp_path / "new")
    config, tokenizer = entries(folder / "config.json"), entries(folder / "tokenizer_config.json")
    assert (config["rope_theta"], config.get("num_experts")) == (1e6, 4 if kind == "qwen3_moe" else None)
    assert tokenizer["additional_special_tokens"] == ["<end>"] and "extra_special_tokens" not in tokenizer
    assert open_model(str(old)).facts == open_model(str(folder)).facts == model.facts


@pytest.mark.parametrize(
    ("file", "changes", "changed"),
    [
        ("config.json", {"rope_theta": 1e6, "use_cache": False, "max_position_embeddings": 99}, set()),
        ("config.json", {"rope_theta": 1e4}, {"rope_theta"}),
        ("config.json", {"rope_scaling": YARN | {"rope_theta": 1e6}}, {"rope_scaling"}),
        ("config.json", {"rms_norm_eps": 1e-3}, {"rms_norm_eps"}),
        ("generation_config.json", {"eos_token_id": [1, 7]}, {"end_ids"}),
        ("tokenizer_config.json", {"chat_template": "?"}, {"chat_template"}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<new>"]}, {"tokenizer"}),
    ],
)
def test_the_facts_change_with_the_meaning_alone(source, file, changes, changed):
    before = json.loads(json.dumps(open_model(str(source)).facts))
    edit_json(source / file, **changes)
    after = open_model(str(source)).facts
    assert {key for key in before if before[key] != after[key]} == changed


def fingerprint_of(folder):
    return fingerprint.weights_fingerprint(folder, read_config(folder))


@pytest.mark.parametrize("sampled", [2**24, 10_000])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_fingerprint_follows_the_values_alone(tmp_path, monkeypatch, kind, sampled):
    monkeypatch.setattr(fingerprint, "SAMPLED_VALUES", sampled)
    model = tiny_model(kind, initializer_range=0.02).bfloat16()
    model.save_pretrained(tmp_path / "hf", max_shard_size="50KB")
    convert(str(tmp_path / "hf"), str(tmp_path / "mcore"))
    model.float().save_pretrained(tmp_path / "wide", save_original_format=False)
    in_memory = fingerprint.tensors_fingerprint(
        reversed(saved_names(model.named_parameters()).items()), model.config
    )
    assert {fingerprint_of(tmp_path / name) for name in ("hf", "mcore", "wide")} == {in_memory}

    log_probs(model, [2, 3], [4, 5, 6]).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=1e-6).step()
    model.bfloat16().save_pretrained(tmp_path / "stepped")
    assert fingerprint_of(tmp_path / "stepped") != fingerprint_of(tmp_path / "hf")


def test_a_small_models_fingerprint_sees_any_one_value(source):
    before = fingerprint_of(source)
    tensors = {name: tensor.clone() for name, tensor in read_weights(source, read_config(source))}
    tensors["model.layers.1.mlp.up_proj.weight"][37, 11] += 1e-6
    write_weights(source, tensors.items())
    assert fingerprint_of(source) != before
