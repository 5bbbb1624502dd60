"""The weights in a Megatron distributed checkpoint, read and written a parameter at a time.

A checkpoint stores whole tensors, cut into chunks as the saving ranks held them. So this needs neither a process
group nor a model, and the layout that wrote or will read the files does not matter.
"""

import io
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.safe_globals import SafeDCPUnpickler
from torch import Tensor
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.checkpoint.utils import _create_file_view

from pppo_megatron.errors import InputError
from pppo_megatron.model.layout import expert_count
from pppo_megatron.model.weight_map import Weight, fused_norms, weight_map

DATA = "__0_0.distcp"
COMMON_STATE = "common_state/shard_0_1"
UNREADABLE = (OSError, EOFError, KeyError, ValueError, RuntimeError, pickle.UnpicklingError)


def stored_as(weight: Weight, config: Any) -> tuple[str, tuple[int, ...], torch.Size]:
    """Where a checkpoint keeps a parameter. It stacks all layers' in one tensor, and all experts' within that.

    Returns that tensor's key, the parameter's index in it (the layer, and the expert if any), and that tensor's size.
    """
    place = tuple(int(number) for number in re.findall(r"\.(\d+)\.", weight.name))
    key = re.sub(r"\.\d+\.", ".", weight.name).replace("local_experts", "experts")
    for plain, fused in fused_norms(bool(expert_count(config))).items():
        key = key.replace(plain, fused)
    stack = (config.num_hidden_layers, expert_count(config))[: len(place)]
    return key, place, torch.Size([*stack, *weight.shard_shape(1)])


class MegatronWeights:
    """A checkpoint's tensors by Hugging Face name. Opening it checks that all the model's are there."""

    def __init__(self, folder: Path, config: Any) -> None:
        self._folder = folder
        self._config = config
        self._weights: dict[str, Weight] = {}
        for weight in weight_map(config):
            self._weights.update(dict.fromkeys(weight.parts, weight))
        try:
            index = SafeDCPUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
        except UNREADABLE as error:
            raise InputError(f"cannot read {folder / '.metadata'}: {error}") from error
        depths = {}
        for weight in self._weights.values():
            key, place, size = stored_as(weight, config)
            found = tuple(getattr(index.state_dict_metadata.get(key), "size", ())) or "missing"
            if found != size:
                raise InputError(f"{key} in {folder} is {found}, but config.json makes it {tuple(size)}")
            depths[key] = len(place)
        # For each parameter, where each of its chunks begins in it and where that chunk is on disk.
        self._chunks = defaultdict(list)
        for chunk, where in index.storage_data.items():
            if (depth := depths.get(chunk.fqn)) is not None:
                self._chunks[chunk.fqn, tuple(chunk.offset[:depth])].append((chunk.offset[depth:], where))

    def __getitem__(self, name: str) -> Tensor:
        return self.every_nth_row(name, 1)

    def every_nth_row(self, name: str, stride: int) -> Tensor:
        """`self[name][::stride]`, without reading the other rows."""
        weight = self._weights[name]
        # Unsharding a column of row numbers tells which of the parameter's rows belong to this tensor.
        numbers = torch.arange(weight.shard_shape(1)[0])[:, None]
        rows = weight.unshard([numbers])[name][::stride, 0].contiguous()
        try:
            return self._read_rows(weight, rows)
        except UNREADABLE as error:
            raise InputError(f"cannot read {name} in {self._folder}: {error}") from error

    def _read_rows(self, weight: Weight, rows: Tensor) -> Tensor:
        """These rows of a parameter, whose numbers must ascend."""
        key, place, size = stored_as(weight, self._config)
        result = None
        filled = 0
        for corner, where in self._chunks[key, place]:
            chunk = _map_chunk(self._folder, where)
            chunk = chunk.reshape(chunk.shape[-len(corner) :])
            if result is None:
                result = chunk.new_empty(len(rows), *size[len(place) + 1 :])
            first, end = torch.searchsorted(rows, torch.tensor([corner[0], corner[0] + len(chunk)])).tolist()
            target = result[first:end]
            if chunk.ndim == 2:
                target = target.narrow(1, corner[1], chunk.shape[1])
            target.copy_(chunk if end - first == len(chunk) else chunk[rows[first:end] - corner[0]])
            filled += target.numel()
        if result is None or filled != result.numel():
            raise ValueError("a part of it is missing")
        return result


def _map_chunk(folder: Path, where: _StorageInfo) -> Tensor:
    """A chunk, mapped from disk. Each is a `torch.save` archive within a larger file, which `torch.load` cannot map."""
    path = folder / where.relative_path
    with path.open("rb") as file:
        archive: Any = _create_file_view(file, where.offset, where.length)
        layout = torch.load(archive, "meta", weights_only=True)
        archive.seek(0)
        reader: Any = torch._C.PyTorchFileReader(archive)
        start = where.offset + reader.get_record_offset("data/0")
    data = np.memmap(path, np.uint8, "c", start, layout.untyped_storage().nbytes())
    values = torch.from_numpy(data).view(layout.dtype)
    return values.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def write_checkpoint(folder: Path, config: Any, tensors: Any) -> None:
    """Write a checkpoint from `tensors`, indexed by Hugging Face name. torch's own writer would hold them all."""
    entries: dict[str, Any] = {COMMON_STATE: dcp.BytesStorageMetadata()}
    written = []
    with (folder / DATA).open("wb") as file:

        def write(value: Any, index: dcp.MetadataIndex) -> None:
            start = file.tell()
            torch.save(value, file)
            length = file.tell() - start
            written.append(WriteResult(index, length, _StorageInfo(DATA, start, length)))

        write([{}], dcp.MetadataIndex(COMMON_STATE))
        for weight in weight_map(config):
            key, place, size = stored_as(weight, config)
            whole = weight.shard([tensors[name] for name in weight.parts])
            chunk = whole[(None,) * len(place)].clone()  # a view would be saved with all its storage
            corner = torch.Size([*place, *[0] * whole.ndim])
            entry = dcp.TensorStorageMetadata(dcp.TensorProperties(chunk.dtype), size, [])
            entries.setdefault(key, entry).chunks.append(dcp.ChunkStorageMetadata(corner, chunk.shape))
            write(chunk, dcp.MetadataIndex(key, corner))
    FileSystemWriter(folder).finish(dcp.Metadata(entries), [written])
    save_config(CheckpointingConfig("torch_dist"), str(folder))
