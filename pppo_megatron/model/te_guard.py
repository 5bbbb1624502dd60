"""Loads Transformer Engine just before Megatron would, so that an installation that is broken counts as absent.

Megatron catches only `ImportError`, but a library that does not fit this CUDA raises `OSError`, and an incomplete
installation `RuntimeError`. Either would end every command that imports Megatron.
"""

import importlib
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path

PACKAGE = "transformer_engine"


class _BeforeMegatron:
    """An import hook that finds nothing itself."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "megatron":
            load_error()


def install() -> None:
    """Call `load_error` when Megatron is first imported. Until then this costs nothing."""
    sys.meta_path.insert(0, _BeforeMegatron())


@cache
def load_error() -> str | None:
    """Import Transformer Engine if it is installed. If that fails, hide it from later imports and say why."""
    if importlib.util.find_spec(PACKAGE) is None:
        return None
    importlib.import_module("torch")  # first, so that its cuBLAS and NCCL are the ones in the process
    _prefer_torchs_cudnn()
    try:
        importlib.import_module(f"{PACKAGE}.pytorch")
    except Exception as error:
        for name in list(sys.modules):
            if name.startswith(PACKAGE):
                del sys.modules[name]
        sys.modules[PACKAGE] = None  # type: ignore[assignment]  # importing it now raises ImportError
        return f"{type(error).__name__}: {error}"
    return None


def _prefer_torchs_cudnn() -> None:
    """Transformer Engine would take the system's, and two versions in one process break attention's backward."""
    for folder in sys.path:
        cudnn = Path(folder, "nvidia", "cudnn")
        if cudnn.is_dir():
            os.environ.setdefault("CUDNN_HOME", str(cudnn))
            return
