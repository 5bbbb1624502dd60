"""Hugging Face weight files, read and written a piece at a time."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pppo_megatron.errors import InputError
from pppo_megatron.model.weight_map import weight_map

INDEX, FILE_BYTES = "model.safetensors.index.json", 2**30


class HfWeights:
    """A folder's tensors by name, mapped from disk. Opening it checks that all the model's are there."""

    def __init__(self, folder: Path, config: Any) -> None:
        names = ["model.safetensors"]
        if not (folder / names[0]).exists() and not (folder / INDEX).exists():
            raise InputError(
                f"the model in {folder} has no safetensors weights (pickled ones are never loaded)"
            )
        try:
            if not (folder / names[0]).exists():
                names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
            files = [safe_open(folder / name, "pt") for name in names]
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"cannot read the weights in {folder}: {error}") from error
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
        for weight in weight_map(config):
            for name, shape in weight.parts.items():
                found = (
                    tuple(self._files[name].get_slice(name).get_shape()) if name in self._files else "missing"
                )
                if found != shape:
                    raise InputError(f"{name} in {folder} is {found}, but config.json makes it {shape}")

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)


def write_file(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"{path}: {error}") from None


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Holds one file's worth at a time."""
    where: dict[str, str] = {}
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush(name: str) -> None:
        write_file(pending, folder / name)
        where.update(dict.fromkeys(pending, name))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > FILE_BYTES:
            flush(f"model-{len(set(where.values())) + 1:05}.safetensors")
            held = 0
        pending[name] = tensor.cpu().contiguous()
        held, total = held + tensor.nbytes, total + tensor.nbytes
    if not where:
        flush("model.safetensors")
        return
    flush(f"model-{len(set(where.values())) + 1:05}.safetensors")
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=1)
    )
