"""Hugging Face weight files, read and written a piece at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pppo_megatron.errors import InputError
from pppo_megatron.model.weight_map import HF_EMBEDDING, HF_OUTPUT, tensor_shapes

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FILE_BYTES = 2**30
EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<projection>gate|up|down)_proj\.weight")


class HfWeights:
    """A folder's tensors by name, mapped from disk. Opening it checks that all the model's are there.

    Each expert's projections are tensors of their own, also where the folder holds a layer's experts fused.
    """

    def __init__(self, folder: Path, config: Any) -> None:
        self._files = _open_files(folder)
        self._tied = config.tie_word_embeddings
        for name, shape in tensor_shapes(config).items():
            try:
                found: Any = tuple(self[name].shape)
            except LookupError:
                found = "missing"
            if found != shape:
                raise InputError(f"{name} in {folder} is {found}, but config.json makes it {shape}")

    def __getitem__(self, name: str) -> Tensor:
        if name in self._files:
            return self._files[name].get_tensor(name)
        if name == HF_EMBEDDING and self._tied:  # either of two tied tensors may be the one that was saved
            return self[HF_OUTPUT]
        if expert := EXPERT.fullmatch(name):
            return self._from_fused(expert["experts"], int(expert["number"]), expert["projection"])
        raise KeyError(name)

    def every_nth_row(self, name: str, stride: int) -> Tensor:
        """`self[name][::stride]`, without reading the other rows."""
        return self[name][::stride]

    def _from_fused(self, experts: str, number: int, projection: str) -> Tensor:
        if projection == "down":
            return self[f"{experts}.down_proj"][number]
        gate, up = self[f"{experts}.gate_up_proj"][number].chunk(2)
        return gate if projection == "gate" else up


def has_own_head(folder: Path) -> bool:
    """Whether the folder holds a head that differs from its embedding, as a merged LoRA can leave in a tied model."""
    try:
        files = _open_files(folder)
    except InputError:  # a config can be read without weights; whatever needs them will report this
        return False
    if HF_OUTPUT not in files or HF_EMBEDDING not in files:
        return False
    head = files[HF_OUTPUT].get_tensor(HF_OUTPUT)
    embedding = files[HF_EMBEDDING].get_tensor(HF_EMBEDDING)
    return not torch.equal(head, embedding)


def _open_files(folder: Path) -> dict[str, Any]:
    """For each tensor's name, the open file that holds it."""
    if not (folder / SINGLE_FILE).exists() and not (folder / INDEX).exists():
        raise InputError(f"the model in {folder} has no safetensors weights (pickled ones are never loaded)")
    files = {}
    try:
        names = [SINGLE_FILE]
        if not (folder / SINGLE_FILE).exists():
            names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        for name in names:
            file = safe_open(folder / name, "pt")
            files.update(dict.fromkeys(file.keys(), file))
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"cannot read the weights in {folder}: {error}") from error
    return files


def write_file(tensors: dict[str, Tensor], path: Path) -> None:
    """Write one safetensors file, with the permissions that any new file would get."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"{path}: {error}") from None
    if path.stat().st_mode != mode:  # safetensors renames a temporary file that only its owner can read
        path.chmod(mode)


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write a model's tensors in files of about `FILE_BYTES`, holding one file's worth in memory at a time."""
    file_of: dict[str, str] = {}
    total_bytes = 0
    for number, batch in enumerate(_file_batches(tensors), start=1):
        file = f"model-{number:05}.safetensors"
        write_file(batch, folder / file)
        file_of.update(dict.fromkeys(batch, file))
        total_bytes += sum(tensor.nbytes for tensor in batch.values())
    if number == 1:
        (folder / file).rename(folder / SINGLE_FILE)
    else:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
        (folder / INDEX).write_text(json.dumps(index, indent=1))


def _file_batches(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """The tensors of one file after another. Each batch is emptied when the next is asked for."""
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > FILE_BYTES:
            yield batch
            batch.clear()
            size = 0
        batch[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield batch
