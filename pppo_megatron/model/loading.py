"""A Megatron model with its weights, from either kind of model folder."""

from pathlib import Path
from typing import Any

from pppo_megatron.model.build import build_model
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.shards import import_weights
from pppo_megatron.model.stored import open_weights


def load_model(folder: Path, hf: Any, model: ModelSettings, parallel: ParallelSettings) -> Any:
    """This rank's part of the model in `folder`, whose Hugging Face config is `hf`."""
    tensors = open_weights(folder, hf)
    gpt = build_model(hf, model, parallel)
    import_weights(gpt, hf, tensors)
    return gpt
