"""Matrix products of bfloat16 on a CPU that has no instructions for it.

There torch falls back on loops that are many times slower than its float32 product. Hardware that does have
bfloat16 also sums in float32 and rounds once, so going through float32 changes only the order of the sum.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pppo_megatron.world import emulates_bfloat16

aten = torch.ops.aten
# Attention's forward pass is not here, as it is as fast in either type.
_PRODUCTS = (aten.mm.default, aten.mm.out, aten._scaled_dot_product_flash_attention_for_cpu_backward.default)


class _ProductsInFloat32(TorchDispatchMode):
    """Works below autograd, so it serves the backward pass too, and the tensors saved for that stay in bfloat16."""

    def __torch_dispatch__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        if func is aten.mm.out:  # its result belongs in the caller's tensor, not in a float32 copy of that
            left, right = args
            return kwargs["out"].copy_(torch.mm(left.float(), right.float()))
        args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return tree_map_only(Tensor, Tensor.bfloat16, func(*args, **kwargs))


def fast_products(dtype: torch.dtype, device: torch.device) -> AbstractContextManager:
    """A context for the passes of a model of this type. It does nothing unless torch's own products are slow."""
    if dtype == torch.bfloat16 and emulates_bfloat16(device):
        return _ProductsInFloat32()
    return nullcontext()
