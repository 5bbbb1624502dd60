"""The config.json from which a server builds its model."""

import math
from pathlib import Path
from typing import Any

from pppo_megatron.model.architectures import architecture, shape_of
from pppo_megatron.model.rope import rope_entries
from pppo_megatron.model.source import read_config


def server_config(model_dir: Path) -> dict[str, Any]:
    """The model as the trainer reads it, in SGLang's terms.

    The folder's own config.json will not do. SGLang would tie a head that differs from the embedding, refuse YaRN's
    longer context, and act on entries that `transformers` ignores.
    """
    config = read_config(model_dir)
    entries = shape_of(config) | rope_entries(config.rope_parameters)
    entries["architectures"] = [architecture(config).model_class]
    entries["max_position_embeddings"] = config.max_position_embeddings
    scaling = entries["rope_scaling"]
    if scaling and scaling["rope_type"] == "yarn":
        # SGLang's RoPE ignores `attention_factor`. It multiplies YaRN's usual value by `attn_factor`.
        usual = 1 + 0.1 * math.log(max(scaling["factor"], 1))
        scaling["attn_factor"] = scaling["attention_factor"] / usual
    return entries
