"""bfloat16 products through float32, on CPUs that have no instructions for it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pppo_megatron.model.cpu_bfloat16 import fast_products

CPU = torch.device("cpu")


class ProductTypes(TorchDispatchMode):
    """Records the type of each matrix product that reaches torch's kernels."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is torch.ops.aten.mm:
            self.seen.append(args[0].dtype)
        return func(*args, **kwargs or {})


def has_instructions(monkeypatch, answer):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: answer)


@pytest.mark.parametrize(("native", "computed_in"), [(False, torch.float32), (True, torch.bfloat16)])
def test_both_passes_go_through_float32_only_without_the_instructions(native, computed_in, monkeypatch):
    has_instructions(monkeypatch, native)
    left = torch.ones(3, 4, dtype=torch.bfloat16, requires_grad=True)
    right = torch.ones(4, 5, dtype=torch.bfloat16, requires_grad=True)
    with ProductTypes() as types, fast_products(torch.bfloat16, CPU):
        (left @ right).sum().backward()
    assert types.seen == [computed_in] * 3


@pytest.mark.parametrize("seed", range(20))
def test_products_and_gradients_are_the_exact_ones_rounded_once(seed, monkeypatch):
    has_instructions(monkeypatch, False)
    torch.manual_seed(seed)
    rows, inner, columns = torch.randint(1, 200, (3,)).tolist()
    # Sums of these are exact in float32, and too large for bfloat16's 8 bits.
    left = torch.randint(-50, 50, (rows, inner)).bfloat16().requires_grad_()
    weight = torch.randint(-50, 50, (columns, inner)).bfloat16().requires_grad_()
    gradient = torch.randint(-50, 50, (rows, columns)).bfloat16()
    written = torch.empty(rows, columns, dtype=torch.bfloat16)
    with fast_products(torch.bfloat16, CPU):
        product = left @ weight.T
        product.backward(gradient)
        torch.mm(left.detach(), weight.detach().T, out=written)

    def exact(first, second):
        return (first.double() @ second.double()).bfloat16()

    assert product.dtype == torch.bfloat16
    assert torch.equal(product, exact(left, weight.T))
    assert torch.equal(written, product)
    assert torch.equal(left.grad, exact(gradient, weight))
    assert torch.equal(weight.grad, exact(gradient.T, left))


@pytest.mark.parametrize("masked", [False, True])
def test_attentions_gradients_are_those_of_float64(masked, monkeypatch):
    has_instructions(monkeypatch, False)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 40, 16).bfloat16() for heads in (4, 2, 2)]
    upstream = torch.randn(1, 4, 40, 16).bfloat16()
    mask = (torch.rand(40, 40) < 0.5) | torch.eye(40, dtype=torch.bool) if masked else None

    def gradients(dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        with fast_products(dtype, CPU):
            output = F.scaled_dot_product_attention(*leaves, mask, is_causal=not masked, enable_gqa=True)
            return torch.autograd.grad(output, leaves, upstream.to(dtype))

    for want, got in zip(gradients(torch.float64), gradients(torch.bfloat16), strict=True):
        assert got.dtype == torch.bfloat16
        assert (got - want).norm() < 0.005 * want.norm()
