"""The parts of a training run, put together. All inputs are checked before a weight is loaded."""

import logging
from contextlib import ExitStack, closing
from typing import Any

from pppo_megatron.config import Config
from pppo_megatron.errors import InputError
from pppo_megatron.model.backends import uses_transformer_engine
from pppo_megatron.model.source import open_model
from pppo_megatron.policy import Policy
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rollout.sampler import Sampler
from pppo_megatron.start import Start, find_start
from pppo_megatron.training import checkpoints
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.metrics import Stopwatch
from pppo_megatron.training.monitor import Monitor, check_logging
from pppo_megatron.training.saving import Saver
from pppo_megatron.types import Group
from pppo_megatron.world import World

log = logging.getLogger(__name__)


class Run:
    """Made on every rank, with the engine awake and holding the trainer's weights. `stack` closes it."""

    def __init__(self, config: Config, world: World, stack: ExitStack) -> None:
        check_logging(config)
        uses_transformer_engine(config.model)  # refuses FP8 without it, before any server starts
        self.world = world
        self.folder = RunFolder(config.output_dir)
        self.clock = Stopwatch()
        grader = stack.enter_context(Grader(config.grading))
        start = world.lead(lambda: self._claim_the_folder(config, grader, stack))
        self.config = start.config
        self.method = start.config.algorithm.method
        self.inputs = start.inputs
        self.progress = start.progress
        self.provenance = start.provenance
        if start.checkpoint:
            checkpoints.verify(start.checkpoint, world)
            log.info("resuming after step %d", self.progress.step)

        self.source = open_model(str(self.inputs.model_folder))
        self.policy = stack.enter_context(
            closing(Policy(self.config, self.source, self.inputs.context, world))
        )
        self.policy.start(self.progress.step, start.reference, self.inputs.train[0].ids)
        self.sampler = Sampler(self.policy.engine, grader, self.source.decode, world, self.config.data.stop)
        self.saver = stack.enter_context(
            Saver(self.config, self.folder, self.source, start.provenance, world)
        )

        line_is_logged = self.progress.unfinished_line is None
        world.lead(lambda: self.folder.write_settings(self.config))
        world.lead(lambda: self.folder.rewind(self.progress.step, line_is_logged))
        if start.keeps_reference:
            with self.policy.trainer_at_hand() as trainer:
                self.saver.save_reference(trainer, self.progress)
        first_step = self.progress.step + 1 if line_is_logged else self.progress.step
        self._monitor = (
            Monitor(self.config, self.folder, self.source, first_step, stack) if world.leads else None
        )

    def record_samples(self, groups: list[Group]) -> None:
        if self._monitor:
            self._monitor.record_samples(self.progress.step, groups)

    def record(self, metrics: dict[str, Any]) -> None:
        """Log the current step's line."""
        if self._monitor:
            self._monitor.record({"step": self.progress.step} | metrics | self.clock.take())

    def begin_saving(self, stopping: bool = False) -> None:
        """Write what is due at this step, while the engine samples. A run that is `stopping` is due a checkpoint."""
        with self.clock("save"):
            self.saver.begin(self.policy.trainer, self.progress, stopping)

    def finish_saving(self) -> None:
        """Wait for a save in flight, which is reading the trainer's state."""
        with self.clock("save"):
            self.saver.wait()

    def _claim_the_folder(self, config: Config, grader: Grader, stack: ExitStack) -> Start:
        """The folder is made and locked only once the inputs have passed."""
        start = find_start(config, self.world.size, grader)
        stack.enter_context(self.folder.locked())
        if self.folder.latest_checkpoint() != start.checkpoint:
            raise InputError(f"another run has just written in output_dir {self.folder.path}")
        return start
