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

import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.safe_globals import SafeDCPUnpickler
from torch import Tensor
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from pppo_megatron.errors import InputError
from pppo_megatron.model.layout import expert_count
from pppo_megatron.model.weight_map import Weight, fused_norms, weight_map

DATA, COMMON_STATE = "__0_0.distcp", "common_state/shard_0_1"
UNREADABLE = (OSError, EOFError, KeyError, ValueError, RuntimeError, pickle.UnpicklingError)


def stored_as(weight: Weight, config: Any) -> tuple[str, tuple[int, ...], torch.Size]:
    """The key, the place along its leading dimensions, and its size. Layers are stacked, and so are experts."""
    place = tuple(int(number) for number in re.findall(r"\.(\d+)\.", weight.name))
    key = re.sub(r"\.\d+\.", ".", weight.name).replace("local_experts", "experts")
    for plain, fused in fused_norms(bool(expert_count(config))).items():
        key = key.replace(plain, fused)
    stack = (config.num_hidden_layers, expert_count(config))[: len(place)]
    return key, place, torch.Size([*stack, *weight.shard_shape(1)])


class MegatronWeights:
    """A checkpoint's tensors by Hugging Face name. Opening it checks that all the model's are there."""

    def __init__(self, folder: Path, config: Any) -> None:
        self._folder, self._config = folder, config
        self._weights = {name: weight for weight in weight_map(config) for name in weight.parts}
        self._last: dict[str, Tensor] = {}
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
        self._chunks = defaultdict(list)
        for chunk, where in index.storage_data.items():
            if (depth := depths.get(chunk.fqn)) is not None:
                self._chunks[chunk.fqn, tuple(chunk.offset[:depth])].append((chunk.offset[depth:], where))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._last:  # Q, K and V are one parameter, and are asked for in a row
            self._last = {}
            weight = self._weights[name]
            try:
                self._last = weight.unshard([self._read(weight)])
            except UNREADABLE as error:
                raise InputError(f"cannot read {name} in {self._folder}: {error}") from error
        return self._last[name]

    def _read(self, weight: Weight) -> Tensor:
        key, place, size = stored_as(weight, self._config)
        whole, filled = None, 0
        for corner, where in self._chunks[key, place]:
            with (self._folder / where.relative_path).open("rb") as file:
                file.seek(where.offset)
                chunk = torch.load(io.BytesIO(file.read(where.length)), "cpu", weights_only=True)
            chunk = chunk.reshape(chunk.shape[-len(corner) :])
            whole = chunk.new_empty(size[len(place) :]) if whole is None else whole
            whole[tuple(slice(at, at + n) for at, n in zip(corner, chunk.shape, strict=True))] = chunk
            filled += chunk.numel()
        if whole is None or filled != whole.numel():
            raise ValueError("a part of it is missing")
        return whole


def write_checkpoint(folder: Path, config: Any, tensors: Any) -> None:
    """`tensors` gives a Hugging Face tensor for its name. torch's own writer would keep them all in memory."""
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
