"""The CUDA branch with no GPU: tensors have a shape, a type and a device but no values, and peers are imaginary.

This finds a tensor on the wrong device, a bad shape or type, and a call that CUDA's operators lack. It says nothing
about values, speed or memory. `run` calls a test module's function under it, in a process of its own.
"""

import ctypes
import importlib
import os
import subprocess
import sys
import types
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
H100 = types.SimpleNamespace(total_memory=81079 << 20, major=9, minor=0, multi_processor_count=132)
# Autograd's engine asks torch's C++ for the number of GPUs and the driver for a context.
# Python can patch neither.
DRIVER = """
signed char gpus = 0;
signed char _ZN3c104cuda12device_countEv(void) { return gpus; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = 1; return 0; }
"""
HOST_READS = (torch.Tensor.__float__, torch.Tensor.__bool__, torch.Tensor.item, torch.Tensor.tolist)
calls = Counter()
"""The names of the operators and Triton kernels that have run, and of each kind of copy between devices."""


def run(function, folder):
    """Call `function()` on a fake GPU. Fails with its traceback if it raises."""
    library = folder / "driver.so"
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-o", library, "-"]
    subprocess.run(compiler, input=DRIVER.encode(), check=True)
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": ""}
    command = [
        sys.executable,
        "-c",
        "import fake_cuda; fake_cuda.main()",
        function.__module__,
        function.__name__,
    ]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def join(rank, size):
    """Become one of `size` ranks, in place of any earlier world. Collectives leave their tensors as they are."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


def _require_gpu(name, arguments):
    for value in tree_leaves(arguments):
        if torch.is_tensor(value) and not value.is_cuda:
            raise RuntimeError(f"{name} was given a tensor on the device {value.device}")


def _launch(kernel, *arguments, grid, warmup, **keywords):
    _require_gpu(kernel.__name__, (arguments, keywords))
    calls[kernel.__name__] += 1


class _Graph:
    """Stands in for a CUDA graph and for a stream. While one is captured, the host may not touch tensors."""

    capturing = False

    def __init__(self, *_):
        pass

    def wait_stream(self, _):
        pass

    def pool(self):
        return "pool"

    def replay(self):
        calls["replay"] += 1

    @contextmanager
    def capture(self, *_, **__):
        _Graph.capturing = True
        try:
            yield
        finally:
            _Graph.capturing = False


def _forbid_in_a_graph(what):
    if _Graph.capturing:
        raise RuntimeError(f"{what} while a CUDA graph is being captured")


class _InventedValues(TorchFunctionMode):
    """Every number that the host reads is 1, and every condition false."""

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function in HOST_READS and arguments[0].is_cuda:
            _forbid_in_a_graph(f"{function.__name__} reads the device")
        if isinstance(keywords.get("device"), int) or str(keywords.get("device")) == "cuda":
            keywords["device"] = GPU
        if (
            function is torch.nn.functional.scaled_dot_product_attention
        ):  # it asks the driver which kernel fits
            return torch._scaled_dot_product_attention_math(*arguments, **keywords)[0]
        if function is torch.Tensor.cuda:
            return arguments[0].to(GPU)
        if function in (torch.Tensor.__float__, torch.Tensor.item):
            return 1.0
        if function is torch.Tensor.__bool__:
            return False
        if function in (torch.Tensor.tolist, torch.Tensor.numpy):
            return self._read(function, arguments[0])
        if function in (
            torch.tensor,
            torch.Tensor.new_tensor,
        ):  # these copy to the device behind the mode's back
            device = keywords.pop("device", "cpu" if function is torch.tensor else arguments[0].device)
            values = tree_map_only(torch.Tensor, lambda _: 1.0, arguments[-1])
            return torch.tensor(values, **keywords).to(device)
        if keywords.pop("pin_memory", False) or function is torch.Tensor.pin_memory:
            calls["pinned"] += 1
            if function is torch.Tensor.pin_memory:
                return arguments[0]
        return function(*arguments, **keywords)

    @staticmethod
    def _read(function, tensor):
        import numpy as np

        if function is torch.Tensor.numpy and tensor.is_cuda:
            raise TypeError("numpy cannot read a tensor on the device cuda:0")
        ones = np.ones(tensor.shape, np.float32 if tensor.is_floating_point() else np.int64)
        return ones if function is torch.Tensor.numpy else ones.tolist()


class _Operators(TorchDispatchMode):
    """Counts operators, and holds collectives to NCCL's rules."""

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        calls[name] += 1
        if name == "copy_" and arguments[0].device != arguments[1].device:
            _forbid_in_a_graph("a copy between devices")
            calls[f"copy to {arguments[0].device.type}"] += arguments[0].nbytes
        if name == "_to_copy" and (keywords or {}).get("device") not in (None, arguments[0].device):
            _forbid_in_a_graph("a copy between devices")
        if operator.namespace == "c10d":
            _require_gpu(name, arguments)
            if not all(value.is_contiguous() for value in tree_leaves(arguments) if torch.is_tensor(value)):
                raise RuntimeError(f"{name} was given a tensor that is not contiguous")
            if "coalesced" in name:  # fake tensors have no kernel for these
                return torch._C._distributed_c10d.FakeWork().boxed()
        return operator(*arguments, **keywords or {})


def _move_parameters(module, move, recurse=True):
    """`Module.to` would swap each parameter for a new one, which a fake tensor refuses."""
    for parameter in module.parameters():
        parameter.fake_device = move(parameter.data).device
    return module


def _gather_object(results, value, group=None, **_):
    results[:] = [value] * len(results)


def _stand_in_for_cuda():
    import triton
    from megatron.core.tensor_parallel import random
    from torch._subclasses import fake_tensor

    def nothing(*_, **__):
        pass

    rng_state = torch.zeros(16, dtype=torch.uint8)
    stand_ins = {
        "is_available": lambda: True,
        "current_device": lambda: GPU,
        "current_stream": torch.cpu.current_stream,
        "is_current_stream_capturing": lambda: False,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: H100,
        "CUDAGraph": _Graph,
        "Stream": _Graph,
        "graph": _Graph.capture,
        "stream": lambda _: nullcontext(),
        "get_rng_state": lambda *_, **__: rng_state,
    }
    stand_ins |= dict.fromkeys(["_lazy_init", "synchronize", "manual_seed"], nothing)
    vars(torch.cuda).update(stand_ins)
    random._get_cuda_rng_state = stand_ins["get_rng_state"]
    random._set_cuda_rng_state = nothing
    fake_tensor.init_gpu_context = nothing
    triton.JITFunction.run = _launch
    torch.nn.Module._apply = _move_parameters
    new_group = dist.new_group
    dist.new_group = lambda *arguments, **keywords: new_group(*arguments, **keywords | {"backend": None})
    dist.all_gather_object = _gather_object


def main():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from pppo_megatron.console import start_logging

    start_logging()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron decorates functions with torch.compile as it goes
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    FakeTensorMode.may_turn_const = lambda *_: False  # it would keep small tensors' values on a real device
    torch.autograd.set_multithreading_enabled(False)
    torch.compiler.set_stance("force_eager")
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        torch.zeros(1, device=GPU)  # installs the mode's own device guard, which it does only with no GPU
        ctypes.c_byte.in_dll(ctypes.CDLL(None), "gpus").value = 127
        _stand_in_for_cuda()
        with _InventedValues(), _Operators():
            function()
