"""Progressive Prefix-token Policy Optimization on Megatron-Core and SGLang.

`train`, `evaluate` and `probe` are those commands, for scripts and notebooks. To write a method of your own,
subclass one of `pppo_megatron.methods`. Importing this package imports nothing heavy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.model import te_guard

if TYPE_CHECKING:
    from pppo_megatron.api import EvalResult, TrainResult, evaluate, probe, train
    from pppo_megatron.types import Continuation, Group, Output, Row

__all__ = [
    "Continuation",
    "EvalResult",
    "Group",
    "InputError",
    "Output",
    "Row",
    "RunError",
    "TrainResult",
    "evaluate",
    "probe",
    "train",
]

te_guard.install()


def __getattr__(name: str) -> Any:
    """The public names are imported at their first use, which keeps `pppo --help` quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "types" if name in ("Continuation", "Group", "Output", "Row") else "api"
    return getattr(import_module(f"{__name__}.{module}"), name)
