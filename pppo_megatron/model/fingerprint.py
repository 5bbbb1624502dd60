"""A short name for a model's weights that depends only on their values."""

import hashlib
import math
from pathlib import Path
from typing import Any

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
    shapes = tensor_shapes(config)
    stride = math.ceil(sum(map(math.prod, shapes.values())) / SAMPLED_VALUES)
    digest = hashlib.sha256()
    for name, shape in sorted(shapes.items()):
        sample = weights.every_nth_row(name, stride if len(shape) == 2 else 1)
        digest.update(f"{name} {shape}".encode())
        digest.update(sample.float().contiguous().numpy())
    return digest.hexdigest()[:16]
