"""What `pppo doctor` prints: versions, back ends, and a verdict for each self-test."""

import platform
import tempfile
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path

import torch
from megatron.core.optimizer import Adam
from transformers.utils.logging import disable_progress_bar

from pppo_megatron.cluster.doctor.checks import Finding, NotRun, SelfTests
from pppo_megatron.config import Config
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.model import backends
from pppo_megatron.world import started_as_rank

PACKAGES = (
    "pppo-megatron",
    "torch",
    "megatron-core",
    "transformers",
    "triton",
    "transformer-engine",
    "apex",
    "sglang",
)


def examine(config: Config) -> None:
    """Print what this machine would run the recipe on, and test each part. Raises `RunError` if any fails."""
    if started_as_rank():
        raise InputError("pppo doctor starts its own ranks: run it once on a machine, not under torchrun")
    disable_progress_bar()
    failed = []
    with tempfile.TemporaryDirectory(prefix="pppo-doctor-") as scratch:
        tests = SelfTests(config, Path(scratch))
        for name, value in set_up(config).items():
            print(f"{name:<20}{value}")
        print(flush=True)
        for name, test in tests.by_name().items():
            outcome = _outcome(test)
            print(f"{name:<42}{outcome}", flush=True)
            if outcome.startswith("fail"):
                failed.append(name)
    if failed:
        raise RunError(f"failed: {'; '.join(failed)}")


def set_up(config: Config) -> dict[str, str]:
    """The versions here, and the back ends that the recipe would get."""
    model = config.model
    lines = {"python": platform.python_version()}
    for name in PACKAGES:
        lines[name] = next((found.version for found in distributions(name=name)), "not installed")
    if gpus := torch.cuda.device_count():
        lines["devices"] = f"{gpus} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL"
    else:
        lines["devices"] = "CPU, gloo"
    if backends.uses_transformer_engine(model):
        lines["layers"] = "Transformer Engine in FP8" if model.fp8 else "Transformer Engine"
    else:
        lines["layers"] = f"Megatron's own, because {backends.why_not_transformer_engine(model)}"
    lines["cross-entropy"] = (
        backends.row_kernel(model).__name__.removesuffix("_rows").replace("_", " ").title()
    )
    lines["Adam"] = Adam.__module__.partition(".")[0]
    lines["gradient fusion"] = "apex" if backends.uses_apex_fusion(model) else "none"
    lines["engine"] = f"{config.rollout.engine}, {model.dtype}"
    return lines


def _outcome(test: Callable[[], Finding]) -> str:
    try:
        passed, detail = test()
    except NotRun as reason:
        return f"not run here, because {reason}"
    except Exception as error:  # whatever breaks in a back end is a finding, and the other tests go on
        return f"fail: {type(error).__name__}: {error}"
    return f"{'pass' if passed else 'fail'}: {detail}"
