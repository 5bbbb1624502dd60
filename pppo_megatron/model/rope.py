"""Rotary position embeddings. Where programs read a config differently, `transformers` decides."""

from typing import Any

from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ORIGINAL_CONTEXT = "original_max_position_embeddings"

# Each supported kind of scaling, with the parameters that define it beside `rope_theta`.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", ORIGINAL_CONTEXT),
}


def unsupported_rope(config: Any) -> list[str]:
    """What the config asks of RoPE that the Megatron model would silently leave out."""
    rope = config.rope_parameters
    if rope["rope_type"] not in SCALINGS:
        return [f"{rope['rope_type']} RoPE scaling"]
    if rope.get("partial_rotary_factor", 1) != 1:
        return ["RoPE on a part of each head"]
    return []


def settle_rope(config: Any) -> None:
    """Give the config's RoPE one spelling: every parameter that counts is stated, and no other.

    Qwen's instructions for YaRN leave `max_position_embeddings` as it was, so that is raised here.
    """
    rope = dict(config.rope_parameters)
    if rope["rope_type"] == "yarn":
        rope["attention_factor"] = attention_factor(config)
        rope["factor"] = rope["factor"] or config.max_position_embeddings / rope[ORIGINAL_CONTEXT]
        rope["beta_fast"] = float(rope.get("beta_fast") or 32)
        rope["beta_slow"] = float(rope.get("beta_slow") or 1)
        rope.setdefault("truncate", True)
        stretched = int(rope["factor"] * rope[ORIGINAL_CONTEXT])
        config.max_position_embeddings = max(config.max_position_embeddings, stretched)
    keys = ("rope_type", "rope_theta", *SCALINGS[rope["rope_type"]])
    config.rope_parameters = {key: rope[key] for key in keys}


def rope_entries(parameters: dict[str, Any]) -> dict[str, Any]:
    """A config's `rope_parameters` as the two entries that `transformers` 4 and 5 both read."""
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    return {
        "rope_theta": float(parameters["rope_theta"]),
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
    }


def scaled_frequencies(config: Any) -> Tensor | None:
    """The angle by which each pair of a head's channels turns from one position to the next; None if unscaled."""
    kind = config.rope_parameters["rope_type"]
    return None if kind == "default" else ROPE_INIT_FUNCTIONS[kind](config)[0]


def attention_factor(config: Any) -> float:
    """What YaRN multiplies both queries and keys by. It is 1 for every other kind of RoPE."""
    kind = config.rope_parameters["rope_type"]
    return 1.0 if kind == "default" else float(ROPE_INIT_FUNCTIONS[kind](config)[1])
