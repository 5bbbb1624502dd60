"""The weights in either kind of model folder, as whole Hugging Face tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from pppo_megatron.model.hf_files import HfWeights
from pppo_megatron.model.weight_map import tensor_shapes


def is_megatron(folder: Path) -> bool:
    """Whether the folder is a Megatron checkpoint, as opposed to a Hugging Face model."""
    return (folder / ".metadata").exists()


def open_weights(folder: Path, config: Any) -> Any:
    """The folder's tensors, to be indexed by Hugging Face name. One that is missing or misshapen is refused at once."""
    if not is_megatron(folder):
        return HfWeights(folder, config)
    from pppo_megatron.model.megatron_files import MegatronWeights  # importing Megatron takes seconds

    return MegatronWeights(folder, config)


def read_weights(folder: Path, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in turn, on the CPU, in the type in which it is stored."""
    tensors = open_weights(folder, config)
    return ((name, tensors[name]) for name in tensor_shapes(config))
