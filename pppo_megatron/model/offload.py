"""Trainer and engine lend each other the device's memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

BLOCK_BYTES = 2**28
"""torch rounds each pinned allocation up to a power of two, so tensors share blocks of such a size."""


class Offload:
    """Frees the memory of `tensors` until `restore`. With `keep`, their values wait in pinned host memory.

    Storages are emptied in place, so that Megatron's many views into them are whole again afterwards.
    """

    def __init__(self, tensors: Sequence[Tensor], keep: bool = True) -> None:
        owners = {tensor.untyped_storage(): tensor for tensor in tensors}
        self._sizes = [(storage, storage.nbytes()) for storage in owners]
        self._copies: list[tuple[Tensor, Tensor]] = []
        if keep:
            self._copies = list(_with_host_memory([_all_bytes(tensor) for tensor in owners.values()]))
        self._pieces: dict[torch.UntypedStorage, list[Tensor]] = defaultdict(list)
        """Each storage's bytes on the host, in order."""
        for on_device, on_host in self._copies:
            on_host.copy_(on_device, non_blocking=True)
            self._pieces[on_device.untyped_storage()].append(on_host)
        if any(on_device.is_cuda for on_device, _ in self._copies):
            torch.cuda.synchronize()  # another process may take the memory as soon as it is free
        for storage in owners:
            storage.resize_(0)
        torch.cuda.empty_cache()

    def read(self, tensor: Tensor) -> Tensor:
        """The values of a contiguous tensor: a copy on the host while its storage is offloaded, otherwise itself."""
        pieces = self._pieces.get(tensor.untyped_storage())
        if not pieces:
            return tensor
        start = tensor.storage_offset() * tensor.itemsize
        parts = []
        for piece in pieces:
            parts.append(piece[max(start, 0) : max(start + tensor.nbytes, 0)])
            start -= len(piece)
        return torch.cat(parts).view(tensor.dtype).view(tensor.shape)

    def restore(self) -> None:
        """Give the tensors their memory back, with their values if those were kept."""
        for storage, size in self._sizes:
            storage.resize_(size)
        for on_device, on_host in self._copies:
            on_device.copy_(on_host, non_blocking=True)
        self._copies = []  # torch keeps the pinned blocks for the next offload
        self._pieces = {}


def _all_bytes(tensor: Tensor) -> Tensor:
    """The whole storage that `tensor` is a view of."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _with_host_memory(tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pieces of these byte tensors, each with as many bytes of a block on the host."""
    remaining = sum(len(tensor) for tensor in tensors)
    free = torch.empty(0, dtype=torch.uint8)
    for tensor in tensors:
        while len(tensor):
            if not len(free):
                free = torch.empty(min(remaining, BLOCK_BYTES), dtype=torch.uint8, pin_memory=tensor.is_cuda)
            size = min(len(tensor), len(free))
            yield tensor[:size], free[:size]
            tensor = tensor[size:]
            free = free[size:]
            remaining -= size
