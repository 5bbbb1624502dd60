"""Finds, on any device, the operations that would make the host wait for a GPU or break a CUDA graph."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

READS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "masked_select",
    "equal",
    "_unique2",
    "bincount",
}


class HostWaits(TorchDispatchMode):
    def __init__(self, uploads=True):
        super().__init__()
        self.watched, self.found, self.operations = READS | ({"lift_fresh"} if uploads else set()), [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        name = func.overloadpacket.__name__
        masked = name.startswith("index") and isinstance(args[1], list)
        if name in self.watched or (masked and any(i is not None and i.dtype == torch.bool for i in args[1])):
            self.found.append(name)
        return func(*args, **kwargs or {})

    def around(self, work):
        found = self.found

        class Lists(TorchFunctionMode):  # on a CPU `tolist` dispatches nothing
            def __torch_function__(self, func, types, args=(), kwargs=None):
                found.extend(["tolist"] * (func is torch.Tensor.tolist))
                return func(*args, **kwargs or {})

        def watched(*arguments):
            with self, Lists():
                return work(*arguments)

        return watched
