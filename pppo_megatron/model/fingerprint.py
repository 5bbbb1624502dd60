"""A short name for a model's weights that depends only on their values."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from pppo_megatron.model.stored import open_weights
from pppo_megatron.model.weight_map import tensor_shapes

SAMPLED_VALUES = 2**24


def weights_fingerprint(folder: Path, config: Any) -> str:
    """16 hexadecimal digits that tell the weights in a Hugging Face folder or a Megatron checkpoint from others.

    Equal weights give equal digits, whatever the folder's place, kind, parallel layout or floating-point type.
    A model of up to `SAMPLED_VALUES` parameters is hashed whole. Of a larger one, every vector is hashed, and evenly
    spaced rows of every matrix. That notices training, which moves values everywhere, but not an edit of a few rows.
    """
    weights = open_weights(folder, config)
    return _digits((name, weights.every_nth_row(name, stride)) for name, stride in _strides(config).items())


def tensors_fingerprint(tensors: Iterable[tuple[str, Tensor]], config: Any) -> str:
    """The `weights_fingerprint` of a model's whole Hugging Face tensors, which may come in any order, on any device."""
    strides = _strides(config)
    return _digits((name, tensor[:: strides[name]]) for name, tensor in tensors)


def _strides(config: Any) -> dict[str, int]:
    """For each tensor, the distance between the rows that are hashed."""
    shapes = tensor_shapes(config)
    stride = math.ceil(sum(map(math.prod, shapes.values())) / SAMPLED_VALUES)
    return {name: stride if len(shape) == 2 else 1 for name, shape in shapes.items()}


def _digits(samples: Iterable[tuple[str, Tensor]]) -> str:
    lines = []
    for name, sample in samples:
        values = sample.detach().cpu().float().contiguous().numpy()
        lines.append(f"{name} {values.shape} {hashlib.sha256(values.data).hexdigest()}")
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16]
