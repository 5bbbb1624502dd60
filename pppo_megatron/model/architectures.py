"""The model families that can be trained, and how they differ.

All are decoders with RMSNorm, RoPE, grouped-query attention and a SwiGLU MLP. The trainer, the weight map and the
planner ask this table for the rest, so that no other file needs to know a family's name.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """What a family adds to Llama's layer."""

    model_class: str
    """The family's class in `transformers`. SGLang finds its own implementation by the same name."""
    qkv_bias: bool = False
    """The query, key and value projections have biases."""
    qk_norm: bool = False
    """Each query head and key head passes through an RMSNorm before RoPE."""
    moe: bool = False
    """Every MLP is a mixture of experts."""


# By `model_type` in config.json. Qwen2.5 and DeepSeek-R1-Distill-Qwen are "qwen2".
ARCHITECTURES = {
    "qwen3": Architecture("Qwen3ForCausalLM", qk_norm=True),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", qk_norm=True, moe=True),
    "qwen2": Architecture("Qwen2ForCausalLM", qkv_bias=True),
    "llama": Architecture("LlamaForCausalLM"),
}

# The entries of config.json that decide what a model computes, RoPE's aside.
SHAPE_KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "tie_word_embeddings",
)
MOE_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")


def architecture(config: Any) -> Architecture:
    """The family of the model that a Hugging Face config describes."""
    return ARCHITECTURES[config.model_type]


def shape_of(config: Any) -> dict[str, Any]:
    """The config's sizes and switches, under their names in config.json."""
    keys = SHAPE_KEYS + MOE_KEYS if architecture(config).moe else SHAPE_KEYS
    return {key: getattr(config, key) for key in keys}


def unsupported_features(config: Any) -> list[str]:
    """What the config asks for that the Megatron model would silently leave out."""
    # Where a family lacks the switch, `transformers` ignores it. Elsewhere it also biases the output projection.
    attention_bias = getattr(config, "attention_bias", False) and not architecture(config).qkv_bias
    dense_layers = getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) != 1
    features = {
        "biases": attention_bias or getattr(config, "mlp_bias", False),
        "sliding-window attention": getattr(config, "use_sliding_window", False),
        "quantized weights": getattr(config, "quantization_config", None),
        "dense layers among its experts": dense_layers,
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
    }
    return [feature for feature, used in features.items() if used]
