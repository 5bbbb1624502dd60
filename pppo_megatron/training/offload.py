"""Lending the device's memory to the engine."""

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Empties storages in place, so that Megatron's many views into them are whole again after `restore`."""

    def __init__(self, kept: list[Tensor], dropped: list[Tensor]) -> None:
        self._copies = [
            (storage, UntypedStorage(storage.nbytes()).copy_(storage)) for storage in _storages(kept)
        ]
        self._sizes = [(storage, storage.nbytes()) for storage in _storages([*kept, *dropped])]
        for storage, _ in self._sizes:
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        for storage, size in self._sizes:
            storage.resize_(size)
        for storage, copy in self._copies:
            storage.copy_(copy)


def _storages(tensors: list[Tensor]) -> list[UntypedStorage]:
    return list(
        {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}.values()
    )
