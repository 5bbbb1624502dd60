"""The parts of a training run, put together. All inputs are checked before a weight is read."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException

from pppo_megatron.config import Config
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.evaluation.evaluation import evaluate
from pppo_megatron.evaluation.samples import SavedSampler
from pppo_megatron.inputs import read_inputs
from pppo_megatron.methods.prefix import Schedule
from pppo_megatron.model.backends import uses_transformer_engine
from pppo_megatron.model.build import build_model, start_parallel
from pppo_megatron.model.hf_files import write_weights
from pppo_megatron.model.loading import load_model
from pppo_megatron.model.offload import Offload
from pppo_megatron.model.source import open_model
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.rollout.sampler import Sampler
from pppo_megatron.training import checkpoints
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.monitor import Monitor, Stopwatch, check_logging
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Group
from pppo_megatron.world import World

log = logging.getLogger(__name__)


class Run:
    """Made on every rank, with the engine awake and holding the trainer's weights. `stack` closes it."""

    def __init__(self, config: Config, world: World, stack: ExitStack) -> None:
        self.config, self.world, self.folder = config, world, RunFolder(config.output_dir)
        self.clock = Stopwatch()
        check_logging(config)
        uses_transformer_engine(config.model)  # refuses FP8 without it, before any server starts
        grader = stack.enter_context(Grader(config.grading))
        self.inputs = world.lead(lambda: read_inputs(config, world.size))
        self.source = open_model(str(self.inputs.model_folder))
        world.lead(lambda: stack.enter_context(self.folder.locked()))
        self.progress = self._starting_point()
        first_step = self.progress.step + 1 if self.progress.step else 0

        dtype = getattr(torch, config.model.dtype)
        engine = start_engine(
            config.rollout, self.source, dtype, self.inputs.context, world, self.folder.path
        )
        self.engine = stack.enter_context(closing(engine))
        self.sampler = Sampler(self.engine, grader, self.source.decode, world)
        self._offloads: list[Offload] = []
        self.engine.sleep()
        self.trainer = self._start_trainer()
        self.reference = self._load_reference() if config.algorithm.kl else None
        self._hand_over()
        self.clock.take()

        world.lead(lambda: self.folder.begin(config, first_step))
        self._monitor = Monitor(config, self.folder, first_step, stack) if world.leads else None

    @contextmanager
    def trainer_turn(self) -> Iterator[Trainer]:
        """The trainer has the devices; afterwards the engine has them again, with the trainer's weights."""
        with self.clock("sync"):
            self.engine.sleep()
            while self._offloads:
                self._offloads.pop().restore()
        yield self.trainer
        with self.clock("sync"):
            self._hand_over()

    def evaluate(self) -> dict[str, float]:
        config, step = self.config, self.progress.step
        saved = SavedSampler(self.sampler, config.evaluation, config.seed, self.folder.evaluation(step), step)
        cap = min(config.evaluation.max_response_tokens, config.rollout.max_response_tokens)
        with self.clock("evaluation"):
            results = evaluate(saved, f"{self.folder.path} at step {step}", self.inputs.benchmarks, cap)
        return {f"evaluation/{result.benchmark}": result.accuracy.mean for result in results}

    def record(self, metrics: dict[str, Any], groups: list[Group]) -> None:
        if self._monitor:
            self._monitor.record({"step": self.progress.step} | metrics | self.clock.take(), groups)

    def save(self, stopping: bool = False) -> None:
        """Whatever is due at this step and is not there yet."""
        step, settings = self.progress.step, self.config.checkpoint
        last, best = step == self.config.steps, step == self.progress.best_step
        due = step > 0 and (last or best or stopping or step % settings.every == 0)
        checkpoint = due and not self.world.lead(self.folder.checkpoint(step).exists)
        exports = [self.folder.best] * best + [self.folder.final] * last
        if not checkpoint and not exports:
            return
        with self.trainer_turn(), self.clock("save"):
            try:
                if checkpoint:
                    self._save_checkpoint()
                for folder in exports:
                    self._export(folder)
            except (OSError, CheckpointException) as error:
                raise RunError(f"cannot save step {step} in {self.folder.path}: {_cause(error)}") from error

    def _starting_point(self) -> checkpoints.Progress:
        prompts = [
            (prompt.ids, prompt.problem.answer) for prompt in self.inputs.train + self.inputs.validation
        ]
        digest = hashlib.sha256(repr(prompts).encode()).hexdigest()
        saved = self.world.lead(lambda: self.folder.saved_progress(self.config))
        if saved is None:
            return checkpoints.Progress(data=digest, schedule=Schedule(self.config.algorithm.prefix.start))
        if saved.data != digest:
            raise InputError(
                f"data.train no longer gives the prompts that the run in {self.folder.path} began with"
            )
        checkpoints.verify(self.folder.checkpoint(saved.step), self.world)
        log.info("resuming after step %d", saved.step)
        return saved

    def _start_trainer(self) -> Trainer:
        config, hf, step = self.config, self.source.config, self.progress.step
        start_parallel(config.parallel)
        if step:
            gpt = build_model(hf, config.model, config.parallel)
        else:
            gpt = load_model(self.source.folder, hf, config.model, config.parallel)
        trainer = Trainer(gpt, hf, config.model, config.optimizer, config.rollout.temperature, self.world)
        if step:
            trainer.load(self.folder.checkpoint(step))
        return trainer

    def _load_reference(self) -> Passes:
        """The model that the run began with, in the trainer's layout. A resume reads it from `model.path` again."""
        config = self.config
        gpt = load_model(self.source.folder, self.source.config, config.model, config.parallel)
        return Passes(gpt, config.model, config.rollout.temperature, self.world)

    def _hand_over(self) -> None:
        self.engine.load_weights(self.trainer.weights(), self.progress.step)
        if self.world.device.type == "cuda" and self.config.rollout.colocated:
            self._offload()
        self.engine.wake()

    def _offload(self) -> None:
        self._offloads = [self.trainer.offload()]
        if self.reference:
            self._offloads.append(Offload(list(self.reference.model.parameters())))

    def _save_checkpoint(self) -> None:
        progress, world = self.progress, self.world
        with checkpoints.replacing(self.folder.checkpoint(progress.step), world) as draft:
            self.trainer.save(draft)
            world.lead(lambda: self.source.describe(draft, self.config.model.dtype))
            checkpoints.seal(draft, progress, world)
        world.lead(
            lambda: checkpoints.prune(
                self.folder.checkpoints, self.config.checkpoint.keep, progress.best_step
            )
        )

    def _export(self, folder: Path) -> None:
        with checkpoints.replacing(folder, self.world) as draft:
            tensors = self.trainer.weights()
            if self.world.leads:
                self.source.describe(draft, self.config.model.dtype)
                write_weights(draft, tensors)
            for _ in tensors:  # the other ranks only send
                pass


def _cause(error: BaseException) -> str:
    """A distributed save wraps each rank's own error, and torch's archive writer replaces the system's."""
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return str(error) if isinstance(error, OSError) else f"{error}; is the disk full?"
