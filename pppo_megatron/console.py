"""What reaches the terminal."""

import logging
import os
import warnings


def start_logging() -> None:
    """Our own notices, once for all ranks. Megatron's are about optional packages and its own future."""
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed\.")
    warnings.filterwarnings("ignore", message=".*megatron.core.parallel_state")
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ours = logging.getLogger("pppo_megatron")
    ours.handlers, ours.propagate = [logging.StreamHandler()], False
    ours.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
