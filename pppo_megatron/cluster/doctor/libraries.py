"""Which CUDA libraries this process has loaded. As a script, it is the last step of the container's build."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import psutil

from pppo_megatron.model import te_guard

# Each of these consists of several files, or is used by several packages, which must be of one version.
LIBRARY = re.compile(r"lib(cudnn|cublas|nccl)(?!_ep).*\.so")


def loaded_folders() -> dict[str, list[str]]:
    """For cuDNN, cuBLAS and NCCL, the folders from which any of their files is mapped."""
    folders = defaultdict(set)
    for mapping in psutil.Process().memory_maps():
        path = Path(mapping.path)
        if match := LIBRARY.match(path.name):
            folders[match[1]].add(str(path.parent))
    return {library: sorted(found) for library, found in folders.items()}


def faults() -> list[str]:
    """What is wrong with the libraries, once Transformer Engine has been loaded if it is installed."""
    found = []
    if error := te_guard.load_error():
        found.append(f"Transformer Engine is installed but cannot be loaded ({error})")
    for library, folders in loaded_folders().items():
        if len(folders) > 1:
            found.append(f"{library} is loaded from both {' and '.join(folders)}")
    return found


if __name__ == "__main__":
    problems = faults()
    for library, folders in loaded_folders().items():
        print(library, *folders)
    sys.exit("\n".join(problems) or 0)
