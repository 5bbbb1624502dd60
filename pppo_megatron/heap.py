"""Giving freed host memory back to the system."""

import ctypes


def release_freed_memory() -> None:
    """Return the free pages of the C heap, which otherwise stay resident below its highest live block.

    On a CPU, sampling and training each free many small tensors and then ask for a few large ones, which are mapped
    apart from the heap. So without this, one phase's freed memory adds to the next phase's peak.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(0)
