"""The self-tests of `pppo doctor`: which trials each one runs, and what it accepts."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pppo_megatron.cluster.doctor import levers, libraries, trials
from pppo_megatron.cluster.plan.shapes import model_config
from pppo_megatron.config import Config
from pppo_megatron.isolation import call_in_new_process
from pppo_megatron.model import backends
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.ranks import run_ranks
from pppo_megatron.rollout.settings import RolloutSettings

# For a gradient's relative error and for log-probs in nats. A wrong name, mask or reduction gives 0.5 or more.
LIMITS = {"float32": 2e-3, "bfloat16": 0.08, "fp8": 0.3}


class NotRun(Exception):
    """With the reason why this machine or recipe has no use for a test."""


class Finding(NamedTuple):
    passed: bool
    detail: str


class SelfTests:
    """Tests of the paths that a recipe takes, on a small random model of its architecture."""

    def __init__(self, config: Config, scratch: Path) -> None:
        self.config = config
        self.scratch = scratch
        self.like = model_config(config)
        self.gpus = torch.cuda.device_count()
        self._timings: dict[tuple[str, ...], levers.Timing] = {}

    def by_name(self) -> dict[str, Callable[[], Finding]]:
        """Every test, in the order in which to run them."""
        tests = {
            "libraries": self.libraries,
            "trainer against transformers": self.local_layers,
            "Transformer Engine against transformers": self.transformer_engine,
            "parallel against single": self.parallel,
            f"{self.config.rollout.engine} engine against trainer": self.engine,
            "memory released when colocated": self.memory,
            "stock decoding": self.stock_decoding,
        }
        return tests | {f"+ {lever}": partial(self.lever, lever) for lever in levers.LEVERS}

    def libraries(self) -> Finding:
        if faults := libraries.faults():
            return Finding(False, "; ".join(faults))
        return Finding(True, "no second copy of cuDNN, cuBLAS or NCCL is loaded")

    def local_layers(self) -> Finding:
        model = self.config.model.model_copy(update={"transformer_engine": False, "fp8": False})
        return compare(self._update(model), self._reference, model)

    def transformer_engine(self) -> Finding:
        if reason := backends.why_not_transformer_engine(self.config.model):
            raise NotRun(reason)
        return compare(self._single, self._reference, self.config.model)

    def parallel(self) -> Finding:
        """Two ranks along each axis that the recipe divides, or tensor parallelism if it divides none."""
        if not self._has_devices(2):
            raise NotRun("it needs two GPUs")
        model = self.config.model
        divided = [axis for axis, size in self.config.parallel.model_dump().items() if (size or 1) > 1]
        verdicts = {}
        for axis in divided or ["tensor"]:
            verdicts[axis] = compare(self._update(model, **{axis: 2}), self._single, model)
        details = "; ".join(f"{axis}=2: {verdict.detail}" for axis, verdict in verdicts.items())
        return Finding(all(verdict.passed for verdict in verdicts.values()), details)

    def engine(self) -> Finding:
        """The recipe's engine gets its weights by the recipe's route, twice."""
        rollout, ranks = self.small_fleet()
        limit = LIMITS["fp8"] if rollout.kv_dtype == "fp8" else _limit(self.config.model)
        before, after = self._turns.gaps
        detail = f"log-probs {before:.1e}, and {after:.1e} after an update (limit {limit:g})"
        if rollout.engine == "sglang":
            servers = f"{rollout.sglang.servers} server(s) of {rollout.sglang.tensor_parallel} rank(s)"
            detail += f"; `{rollout.sglang.route}` sync from {ranks} rank(s) to {servers} on this machine"
        return Finding(before <= limit and after <= limit, detail)

    def memory(self) -> Finding:
        if not self.gpus:
            raise NotRun("there is no GPU")
        if not self.config.rollout.colocated:
            raise NotRun("the engine has GPUs of its own")
        seen = self._turns
        # A sleeping engine keeps its CUDA context and its kernels.
        passed = seen.engine_freed > seen.engine_took / 2 > 0 and seen.trainer_freed >= seen.optimizer_state
        engine = f"the engine gave back {seen.engine_freed >> 20} of {seen.engine_took >> 20} MiB"
        return Finding(passed, f"{engine}, the trainer {seen.trainer_freed >> 20} MiB")

    def stock_decoding(self) -> Finding:
        return self._judge(self._timing(()), LIMITS[self.config.model.dtype])

    def lever(self, name: str) -> Finding:
        """Decoding with this lever and those before it, against decoding with only those before it."""
        earlier = levers.LEVERS[: levers.LEVERS.index(name)]
        timing = self._timing((*earlier, name))
        if name not in timing.levers:
            raise NotRun("the engine does not use it on this device")
        passed, detail = self._judge(timing, LIMITS["fp8" if name == "FP8 KV" else self.config.model.dtype])
        if not self.gpus:
            return Finding(passed, detail)
        cost = timing.pass_seconds / self._timing(earlier).pass_seconds
        if name == "drafts":  # random text gains nothing from drafts, so only their cost can be measured
            return Finding(passed, f"{detail}, so they pay above {cost:.2f} tokens a pass")
        return Finding(passed, f"{detail}, {1 / cost:.2f}× as fast")

    def small_fleet(self) -> tuple[RolloutSettings, int]:
        """The recipe's engine cut down to at most two ranks a side, and the number of trainer ranks to go with it.

        Placement and sync route stay. Servers under `urls` hold the user's model, so one of our own stands in.
        """
        rollout = self.config.rollout
        sglang = rollout.sglang
        width = min(2, sglang.tensor_parallel)
        if rollout.engine == "embedded":
            return rollout, 1
        if sglang.colocated:
            ranks = 2 if self.config.parallel.ranks(self.gpus) > 1 and self._has_devices(2) else 1
            width = min(width, ranks)
            servers = ranks // width
        elif self._has_devices(2):
            ranks = 1
            width = width if self._has_devices(3) else 1
            servers = 1
        else:
            raise NotRun("a disaggregated server needs a second GPU")
        changes = {"servers": servers, "tensor_parallel": width, "nodes": 0, "urls": ()}
        changes["bucket_megabytes"] = 0.5  # several buckets, as for a real model
        return rollout.model_copy(update={"sglang": sglang.model_copy(update=changes)}), ranks

    def _has_devices(self, count: int) -> bool:
        """A CPU runs any number of ranks."""
        return self.gpus == 0 or self.gpus >= count

    def _judge(self, timing: levers.Timing, limit: float) -> Finding:
        error = timing.log_prob_error
        detail = f"log-probs {error:.1e} (limit {limit:g})"
        if self.gpus:  # a CPU's few passes are too short to time
            detail += f"; {1000 * timing.pass_seconds:.1f} ms a pass"
        return Finding(error <= limit, detail)

    @cached_property
    def _model(self) -> Path:
        trials.write_model(self.scratch / "model", self.like)
        return self.scratch / "model"

    @cached_property
    def _narrow_model(self) -> Path:
        levers.write_narrow_model(self.scratch / "narrow", self.like)
        return self.scratch / "narrow"

    @cached_property
    def _reference(self) -> trials.Update:
        return trials.reference(self._model)

    @cached_property
    def _single(self) -> trials.Update:
        return self._update(self.config.model)

    @cached_property
    def _turns(self) -> trials.Turns:
        rollout, ranks = self.small_fleet()
        config = self.config.model_copy(update={"rollout": rollout})
        return self._run(ranks, trials.engine_trial, self._model, config)

    def _update(self, model: ModelSettings, **layout: int) -> trials.Update:
        ranks = 2 if layout else 1
        return self._run(ranks, trials.trainer_trial, self._model, model, ParallelSettings(**layout))

    def _timing(self, names: tuple[str, ...]) -> levers.Timing:
        if names not in self._timings:
            rollout = levers.with_levers(self.config.rollout, names)
            dtype = getattr(torch, self.config.model.dtype)
            self._timings[names] = self._run(1, levers.lever_trial, self._narrow_model, rollout, dtype)
        return self._timings[names]

    def _run[T](self, ranks: int, trial: Callable[..., T], *arguments: Any) -> T:
        """On a GPU each trial gets a new process, as one bad kernel would fail every later call in its own."""
        if self.gpus:
            return call_in_new_process(f"{__name__}:on_ranks", ranks, trial, *arguments)
        return on_ranks(ranks, trial, *arguments)


def on_ranks[T](ranks: int, trial: Callable[..., T], *arguments: Any) -> T:
    """The first rank's result of `trial(world, *arguments)`."""
    return run_ranks(lambda: ranks, trial, *arguments)


def compare(got: trials.Update, want: trials.Update, model: ModelSettings) -> Finding:
    """Passes if the mean log-prob and every parameter's gradient are within the limit for the model's type."""
    limit = _limit(model)
    gap = float((got.log_probs - want.log_probs).abs().mean())
    errors = {}
    for name, gradient in want.gradients.items():
        error = (got.gradients[name] - gradient).norm() / gradient.norm()
        errors[name] = float(error.nan_to_num(math.inf))
    worst = max(errors, key=errors.__getitem__)
    where = f" in {worst}" if errors[worst] > limit else ""
    detail = f"log-probs {gap:.1e}, gradients {errors[worst]:.1e}{where} (limit {limit:g})"
    return Finding(gap <= limit and errors[worst] <= limit, detail)


def _limit(model: ModelSettings) -> float:
    return LIMITS["fp8" if model.fp8 else model.dtype]
