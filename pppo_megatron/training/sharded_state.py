"""A trainer's weights and optimizer state as a Megatron distributed checkpoint, in which each rank has its own part.

The distributed optimizer gives each data-parallel rank a flat slice of a parameter. Of Megatron's formats for that
state, `dp_reshardable` loads only in the same tensor, pipeline and expert layout, and `fully_reshardable` gathers it
on one rank. Here a slice is described as up to three rectangles of the whole tensor. That gives the keys and shapes
of `fully_reshardable` with nothing gathered.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    get_checkpoint_parameter_id,
    is_main_replica,
)
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

from pppo_megatron.world import World

# torch unpickles a checkpoint's non-tensor entries without restriction, unless its environment forbids that.
NO_PICKLES = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}

type Rectangle = tuple[tuple[int, ...], tuple[int, ...]]
"""A corner and a shape."""


def own_shards(gpt: Any, optimizers: list[Any]) -> list[ShardedTensor]:
    """Views of this rank's slices of the weights, the fp32 master weights and Adam's moments, each with its place."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    places = {}
    for place in gpt.sharded_state_dict(metadata=metadata).values():
        if isinstance(place, ShardedTensor | ShardedTensorFactory):
            places[get_checkpoint_parameter_id(place.data)] = place
    shards: list[ShardedTensor] = []
    for optimizer in optimizers:
        for parameter in optimizer.model_param_group_index_map:
            owned = optimizer._get_model_param_range_map(parameter)["param"]
            slices = {"": parameter.detach().view(-1)[owned.start : owned.end]}
            for name, values in optimizer._get_main_param_and_optimizer_states(parameter).items():
                if name != "step":
                    slices[f"optimizer.state.{name}."] = values.detach()
            for prefix, values in slices.items():
                shards += _place_slice(places[id(parameter)], prefix, values, owned.start)
    return shards


def _place_slice(place: Any, prefix: str, values: Tensor, start: int) -> Iterator[ShardedTensor]:
    """The shards of `values`, which belong to the flattened parameter at `place` from element `start` on."""
    # A SwiGLU's gate and up projections are one parameter, whose halves lie apart in the whole tensor.
    pieces = place.build() if isinstance(place, ShardedTensorFactory) else [place]
    for piece in pieces:
        piece_start = piece.data.storage_offset() - place.data.storage_offset()
        first = max(start, piece_start)
        end = min(start + len(values), piece_start + piece.data.numel())
        remaining = values[first - start :]
        stacked = piece.prepend_axis_num  # the layer, and the expert if any
        for corner, shape in rectangles(piece.local_shape, first - piece_start, end - piece_start):
            data = remaining[: math.prod(shape)].view((1,) * stacked + shape)
            remaining = remaining[data.numel() :]
            offsets = zip(piece.global_offset, (0,) * stacked + corner, strict=True)
            yield ShardedTensor(
                prefix + piece.key,
                data,
                data.dtype,
                local_shape=tuple(data.shape),
                global_shape=piece.global_shape,
                global_offset=tuple(outer + inner for outer, inner in offsets),
                axis_fragmentations=None,
                # Pipeline and tensor ranks may hold copies. Data-parallel ranks, the third number, hold other slices.
                replica_id=piece.replica_id[:2],
            )


def rectangles(shape: tuple[int, ...], start: int, end: int) -> Iterator[Rectangle]:
    """Elements `start` to `end` of a flattened vector or matrix: the end of a row, whole rows, the start of a row."""
    if len(shape) == 1:
        if start < end:
            yield (start,), (end - start,)
        return
    _, width = shape
    while start < end:
        row, column = divmod(start, width)
        if column == 0 and end - start >= width:
            size = ((end - start) // width, width)
        else:
            size = (1, min(width - column, end - start))
        yield (row, column), size
        start += math.prod(size)


def write(
    shards: list[ShardedTensor],
    common: dict[str, Any],
    folder: Path,
    world: World,
    read: Callable[[Tensor], Tensor],
) -> None:
    """Each rank writes its shards into a file of its own. This may run on a thread, as it uses only `world`'s group.

    It takes the steps of `dist_checkpointing.save`, which is tied to the default process group. That function's
    asynchronous form needs nvidia-resiliency-ext and a second copy of the state.

    Args:
        common: Plain values that are the same on every rank.
        read: Gives the values of a shard's tensor, which may have left the device.
    """
    by_key: dict[str, list[Any]] = defaultdict(list)
    for shard in shards:
        if is_main_replica(shard.replica_id):
            by_key[shard.key].append(replace(shard))  # Megatron changes what it is given
    if world.leads:
        entry = ShardedObject("common_state", common, global_shape=(1,), global_offset=(0,))
        by_key[entry.unique_key].append(entry)
    dcp.save(
        mcore_to_pyt_state_dict(by_key),
        storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),  # which needs no CUDA stream
        planner=_Planner(read),
        process_group=world.control,
    )
    if world.leads:
        save_config(CheckpointingConfig("torch_dist"), str(folder))


def fill(shards: list[ShardedTensor], folder: Path) -> dict[str, Any]:
    """Read each shard's values into it, whichever layout wrote `folder`. Returns the common values."""
    wanted = {f"shard {number}": replace(shard) for number, shard in enumerate(shards)}
    with _environment(NO_PICKLES):
        # Megatron's check would gather every rank's list of shards, and then pass over uneven ones.
        state = dist_checkpointing.load(wanted, str(folder), validate_access_integrity=False)
    return {name: value for name, value in state.items() if name not in wanted}


class _Planner(MCoreSavePlanner):
    def __init__(self, read: Callable[[Tensor], Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._read = read

    def transform_object(self, write_item: Any, value: Any) -> Any:
        return self._read(value) if isinstance(value, Tensor) else value

    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Any]:
        """Checks only that the sizes add up. Megatron would compare uneven shards in pairs, of thousands of experts."""
        plans, metadata = create_default_global_save_plan(all_plans)
        for key, entry in metadata.state_dict_metadata.items():
            if isinstance(entry, dcp.TensorStorageMetadata):
                held = sum(chunk.sizes.numel() for chunk in entry.chunks)
                if held != entry.size.numel():
                    raise ValueError(f"the ranks hold {held} of the {entry.size.numel()} values of {key}")
        return plans, metadata


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a `with` block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
