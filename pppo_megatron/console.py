"""Setting up a process of ours: what reaches the terminal, and how its threads wait."""

import io
import logging
import os
import sys
import threading
import warnings


def start_logging() -> None:
    """Our own notices, once for all ranks. Megatron's are about optional packages and its own future."""
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed\.")
    warnings.filterwarnings("ignore", message=".*megatron.core.parallel_state")
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every terminal has an η
        sys.stdout.reconfigure(errors="backslashreplace")
    threading.excepthook = _thread_failed
    ours = logging.getLogger("pppo_megatron")
    ours.handlers, ours.propagate = [logging.StreamHandler()], False
    ours.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def share_cores_politely() -> None:
    """Call before torch is imported. Its idle threads spin, and so starve each other when another process runs."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer hands a full disk's error to the main thread, and then raises it too."""
    if isinstance(failure.exc_value, OSError):
        logging.getLogger(__name__).warning("in the background: %s", failure.exc_value)
    else:
        threading.__excepthook__(failure)
