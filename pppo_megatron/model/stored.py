"""The weights in either kind of model folder, as whole Hugging Face tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from pppo_megatron.model.hf_files import HfWeights
from pppo_megatron.model.weight_map import weight_map


def is_megatron(folder: Path) -> bool:
    return (folder / ".metadata").exists()


def open_weights(folder: Path, config: Any) -> Any:
    """Gives a tensor for its name. A folder that lacks one, or has it in another shape, is refused at once."""
    if not is_megatron(folder):
        return HfWeights(folder, config)
    from pppo_megatron.model.megatron_files import MegatronWeights  # importing Megatron takes seconds

    return MegatronWeights(folder, config)


def read_weights(folder: Path, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in turn, on the CPU, in the type in which it is stored."""
    tensors = open_weights(folder, config)
    return ((name, tensors[name]) for weight in weight_map(config) for name in weight.parts)
