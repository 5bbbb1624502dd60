"""A model's shape and parameter counts, without its weights."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pppo_megatron.config import Config
from pppo_megatron.model.layout import expert_count
from pppo_megatron.model.weight_map import weight_map

# Layers, hidden size, MLP units, heads, KV heads, tied embeddings, and an expert's units.
QWEN3 = {
    "Qwen/Qwen3-0.6B": (28, 1024, 3072, 16, 8, True, 0),
    "Qwen/Qwen3-1.7B": (28, 2048, 6144, 16, 8, True, 0),
    "Qwen/Qwen3-4B": (36, 2560, 9728, 32, 8, True, 0),
    "Qwen/Qwen3-8B": (36, 4096, 12288, 32, 8, False, 0),
    "Qwen/Qwen3-14B": (40, 5120, 17408, 40, 8, False, 0),
    "Qwen/Qwen3-32B": (64, 5120, 25600, 64, 8, False, 0),
    "Qwen/Qwen3-30B-A3B": (48, 2048, 6144, 32, 4, False, 768),
    "Qwen/Qwen3-235B-A22B": (94, 4096, 12288, 64, 4, False, 1536),
}


def model_config(config: Config) -> Any:
    """Qwen3 and the toy task need no network. Any other Hub model's `config.json` is fetched."""
    path = config.model.path
    if not Path(path).expanduser().is_dir():
        if path in QWEN3:
            return qwen3_shape(path)
        if config.toy_task and Path(path) == Path(config.toy_task, "model"):
            from pppo_megatron.toy.make import toy_config

            return toy_config()
    from pppo_megatron.model.source import model_folder, read_config  # importing transformers takes seconds

    return read_config(model_folder(path, weights=False))


def qwen3_shape(name: str) -> Any:
    """As much of a published Qwen3's config as the planner reads."""
    layers, hidden, units, heads, kv_heads, tied, expert_units = QWEN3[name]
    family: dict[str, Any] = {"model_type": "qwen3"}
    if expert_units:
        family = {
            "model_type": "qwen3_moe",
            "moe_intermediate_size": expert_units,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        }
    return SimpleNamespace(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=units,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
        head_dim=128,
        vocab_size=151936,
        max_position_embeddings=40960,
        **family,
    )


@dataclass(frozen=True)
class Shape:
    """A model's parameter counts."""

    hf: Any
    """Its Hugging Face config."""
    total: int
    layer: int
    """One layer's parameters, its experts aside."""
    experts: int
    """The parameters of all the experts in one layer."""

    @classmethod
    def of(cls, hf: Any) -> "Shape":
        """Count the parameters of the model that a Hugging Face config describes."""
        sizes = {weight.name: math.prod(weight.shard_shape(1)) for weight in weight_map(hf)}
        first = {name: size for name, size in sizes.items() if name.startswith("decoder.layers.0.")}
        experts = sum(size for name, size in first.items() if "experts" in name)
        return cls(hf, sum(sizes.values()), sum(first.values()) - experts, experts)

    @property
    def table(self) -> int:
        """The parameters of the embedding. The head has as many."""
        return self.hf.vocab_size * self.hf.hidden_size

    @property
    def active(self) -> float:
        """The parameters by which each token is multiplied."""
        share = self.hf.num_experts_per_tok / expert_count(self.hf) if self.experts else 0
        return self.hf.num_hidden_layers * (self.layer + share * self.experts) + self.table
