"""One SGLang server, run as a script by SGLang's own Python, which need not have this package.

The arguments arrive as JSON on standard input, so that no process listing shows the keys.
"""

import json
import os
import signal
import sys
import threading
import time
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def die_with(supervisor: int) -> None:
    """A supervisor that is killed outright cannot clean up, so end the whole process group from within."""
    while os.getppid() == supervisor:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


class AbsentKernels(ModuleType):
    """A module from which anything can be imported, and nothing called."""

    def __getattr__(self, name: str) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"{self.__name__}.{name} needs SGLang's compiled kernels")

        if name.startswith("__"):
            raise AttributeError(name)
        return refuse


def run_without_kernels() -> None:
    """SGLang imports its unpublished CPU kernels, yet calls only three. Those get plain stand-ins."""
    import numpy as np
    import torch

    for name in ("sgl_kernel", "sgl_kernel.mamba"):
        module = AbsentKernels(name)
        module.__spec__ = ModuleSpec(name, None)
        module.__path__ = []
        sys.modules[name] = module

    def assign_slots(rows: Any, table: Any, starts: Any, ends: Any, slots: Any, width: int) -> None:
        """Writes the KV slots that were reserved for each row's drafts into the table."""
        for row, start, own in zip(rows, starts, slots.split((ends - starts).tolist()), strict=True):
            table[row, start : start + len(own)] = own

    def move_no_kv(buffers: Any, strides: Any, targets: Any, sources: Any) -> None:
        """Only a warm-up calls this: a chain of drafts leaves its accepted KV in place."""
        assert torch.equal(targets, sources)

    stand_ins = {"assign_req_to_token_pool_cpu": assign_slots, "copy_all_layer_kv_cache_cpu": move_no_kv}
    vars(sys.modules["sgl_kernel"]).update(stand_ins)

    # Releasing memory waits on the accelerator that torch was built for, even where there is none.
    torch.cuda.synchronize = torch.cpu.synchronize

    def rotate(x: Any, bits: int) -> Any:
        return x << bits | x >> 32 - bits

    @torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
    def murmur3(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """The hash behind seeded sampling."""
        wide = seeds.numpy()[:, None]
        state = np.zeros(1, np.uint32)
        for word in (wide, wide >> 32, positions.numpy()[:, None], columns.numpy()):
            state = state ^ rotate(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
            state = rotate(state, 13) * 5 + 0xE6546B64
        state ^= 16  # the key's length in bytes
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            state ^= state >> shift
            state *= factor
        return torch.from_numpy(state)


if __name__ == "__main__":
    threading.Thread(target=die_with, args=(int(sys.argv[1]),), daemon=True).start()

# SGLang's workers are spawned, and so run this file too.
if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1" and not find_spec("sgl_kernel"):
    run_without_kernels()

if __name__ == "__main__":
    import runpy

    sys.argv[1:] = json.load(sys.stdin)
    runpy.run_module("sglang.launch_server", run_name="__main__")
