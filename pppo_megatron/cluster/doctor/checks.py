"""What `pppo doctor` prints: versions, back ends, and a verdict for each self-test."""

import json
import math
import os
import platform
import tempfile
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer import Adam
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from pppo_megatron.cluster.doctor import attention, trials
from pppo_megatron.cluster.plan.shapes import model_config
from pppo_megatron.config import Config
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.model import backends
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.ranks import run_ranks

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
# For a gradient's relative error and for log-probs in nats. A wrong name, mask or reduction gives 0.5 or more.
LIMITS = {"float32": 2e-3, "bfloat16": 0.08, "fp8": 0.3}


class NotRun(Exception):
    """With the reason why this machine or recipe has no use for a test."""


def examine(config: Config) -> None:
    if "RANK" in os.environ:
        raise InputError("pppo doctor starts its own ranks: run it once on a machine, not under torchrun")
    like, failed = model_config(config), []
    for name, value in _set_up(config).items():
        print(f"{name:<20}{value}")
    print(flush=True)
    disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="pppo-doctor-") as scratch:
        trials.write_model(Path(scratch, "model"), like)
        tests = SelfTests(config, Path(scratch, "model"))
        for name, test in {
            "trainer against transformers": tests.local_layers,
            "Transformer Engine against transformers": tests.transformer_engine,
            "parallel against single": tests.parallel,
            f"{config.rollout.engine} engine against trainer": tests.engine,
            "shared reads against SGLang's attention": tests.shared_reads,
            "memory released when colocated": tests.memory,
        }.items():
            try:
                passed, detail = test()
                verdict = f"{'pass' if passed else 'fail'}: {detail}"
            except NotRun as reason:
                passed, verdict = True, f"not run here, because {reason}"
            except (
                Exception
            ) as error:  # whatever breaks in a back end is a finding, and the other tests go on
                passed, verdict = False, f"fail: {type(error).__name__}: {error}"
            failed += [name] * (not passed)
            print(f"{name:<42}{verdict}", flush=True)
    if failed:
        raise RunError(f"failed: {'; '.join(failed)}")


def _set_up(config: Config) -> dict[str, str]:
    model, gpus = config.model, torch.cuda.device_count()
    lines = {"python": platform.python_version()}
    lines |= {name: next((d.version for d in distributions(name=name)), "not installed") for name in PACKAGES}
    layers = f"Transformer Engine{' in FP8' * model.fp8}"
    if not backends.uses_transformer_engine(model):
        layers = f"Megatron's own, because {backends.why_not_transformer_engine(model)}"
    return lines | {
        "devices": f"{gpus} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL"
        if gpus
        else "CPU, gloo",
        "layers": layers,
        "cross-entropy": backends.row_kernel(model).__name__.removesuffix("_rows").replace("_", " ").title(),
        "Adam": Adam.__module__.partition(".")[0],
        "gradient fusion": "apex" if backends.uses_apex_fusion(model) else "none",
        "engine": f"{config.rollout.engine}, {model.dtype}",
    }


@dataclass
class SelfTests:
    """Each returns whether it passed, and what it saw."""

    config: Config
    folder: Path

    def local_layers(self) -> tuple[bool, str]:
        model = self.config.model.model_copy(update={"transformer_engine": False, "fp8": False})
        return _compare(self._trainer(model), self._reference, model)

    def transformer_engine(self) -> tuple[bool, str]:
        if reason := backends.why_not_transformer_engine(self.config.model):
            raise NotRun(reason)
        return _compare(self._single, self._reference, self.config.model)

    def parallel(self) -> tuple[bool, str]:
        """Two ranks along each axis that the recipe divides, or tensor parallelism if it divides none."""
        if torch.cuda.device_count() == 1:
            raise NotRun("it needs two GPUs")
        sizes, results = self.config.parallel.model_dump(), {}
        for axis in [axis for axis, size in sizes.items() if (size or 1) > 1] or ["tensor"]:
            got = self._trainer(self.config.model, **{axis: 2})
            results[axis] = _compare(got, self._single, self.config.model)
        details = "; ".join(f"{axis}=2: {detail}" for axis, (_, detail) in results.items())
        return all(passed for passed, _ in results.values()), details

    def engine(self) -> tuple[bool, str]:
        (before, after), limit = self._engine["gaps"], _limit(self.config.model)
        detail = f"log-probs {before:.1e}, and {after:.1e} after an update (limit {limit:g})"
        return before <= limit and after <= limit, detail

    def shared_reads(self) -> tuple[bool, str]:
        rollout = self.config.rollout
        if rollout.engine != "sglang" or not rollout.sglang.shared_reads:
            raise NotRun("rollout.sglang.shared_reads is off")
        folder, limit = self.folder.with_name("attention"), _limit(self.config.model)
        run_ranks(lambda: 1, attention.attention_trial, folder, self.config)
        (stock_gap, stock_seconds), (gap, seconds) = json.loads((folder / "result.json").read_text())
        speed = f"{stock_seconds / seconds:.2f} times its speed"
        if not torch.cuda.is_available():
            speed += ", in Triton's interpreter"
        return gap <= limit, f"log-probs {gap:.1e}, and its own {stock_gap:.1e} (limit {limit:g}); {speed}"

    def memory(self) -> tuple[bool, str]:
        if not torch.cuda.is_available():
            raise NotRun("there is no GPU")
        if not self.config.rollout.colocated:
            raise NotRun("the engine has GPUs of its own")
        # A sleeping engine keeps its CUDA context and its kernels.
        (freed, taken), (released, state) = (self._engine["memory"][who] for who in ("engine", "trainer"))
        detail = f"the engine gave back {freed >> 20} of {taken >> 20} MiB, the trainer {released >> 20} MiB"
        return freed > taken / 2 > 0 and released >= state, detail

    @cached_property
    def _reference(self) -> dict[str, Tensor]:
        return trials.reference(self.folder)

    @cached_property
    def _single(self) -> dict[str, Tensor]:
        return self._trainer(self.config.model)

    @cached_property
    def _engine(self) -> dict[str, Any]:
        """One server of our own, on one GPU. Those under `urls` hold the user's model and are left alone."""
        rollout, result = self.config.rollout, self.folder.with_name("engine.json")
        if not rollout.colocated and torch.cuda.device_count() == 1:
            raise NotRun("a disaggregated server needs a second GPU")
        server = rollout.sglang.model_copy(
            update={"servers": 1, "tensor_parallel": 1, "nodes": 0, "urls": ()}
        )
        rollout = rollout.model_copy(update={"sglang": server, "embedded": type(rollout.embedded)()})
        run_ranks(
            lambda: 1,
            trials.engine_trial,
            self.folder,
            self.config.model_copy(update={"rollout": rollout}),
            result,
        )
        return json.loads(result.read_text())

    def _trainer(self, model: ModelSettings, **layout: int) -> dict[str, Tensor]:
        parallel, result = (
            ParallelSettings(**layout),
            Path(tempfile.mkdtemp(dir=self.folder.parent), "result"),
        )
        run_ranks(lambda: 2 if layout else 1, trials.trainer_trial, self.folder, model, parallel, result)
        return load_file(result)


def _limit(model: ModelSettings) -> float:
    return LIMITS["fp8" if model.fp8 else model.dtype]


def _compare(got: dict[str, Tensor], want: dict[str, Tensor], model: ModelSettings) -> tuple[bool, str]:
    gap, limit = float((got[trials.LOG_PROBS] - want[trials.LOG_PROBS]).abs().mean()), _limit(model)
    errors = {
        name: float(((got[name] - tensor).norm() / tensor.norm()).nan_to_num(math.inf))
        for name, tensor in want.items()
        if name != trials.LOG_PROBS
    }
    worst = max(errors, key=errors.__getitem__)
    where = f" in {worst}" if errors[worst] > limit else ""
    return (
        gap <= limit and not where,
        f"log-probs {gap:.1e}, gradients {errors[worst]:.1e}{where} (limit {limit:g})",
    )
