"""Trainer and engine lend each other the device's memory."""

from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Empties storages in place, so that Megatron's many views into them are whole again after `restore`."""

    def __init__(self, tensors: Sequence[Tensor], keep: bool = True) -> None:
        storages = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors
        }.values()
        self._copies = [
            (storage, UntypedStorage(storage.nbytes()).copy_(storage)) for storage in storages if keep
        ]
        self._sizes = [(storage, storage.nbytes()) for storage in storages]
        for storage in storages:
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        for storage, size in self._sizes:
            storage.resize_(size)
        for storage, copy in self._copies:
            storage.copy_(copy)
