"""What a run saves, and when. A thread of each rank writes it while the engine samples."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from torch.distributed.checkpoint import CheckpointException

from pppo_megatron.config import Config
from pppo_megatron.errors import RunError
from pppo_megatron.model.source import ModelSource
from pppo_megatron.model.stored import read_weights
from pppo_megatron.rollout.engine import NamedTensors
from pppo_megatron.training import checkpoints
from pppo_megatron.training.checkpoints import Progress
from pppo_megatron.training.exports import export
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.provenance import Provenance
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.world import World


class Saver:
    """Made on every rank, whose calls are all collective. Leaving its `with` block lets a save in flight end.

    `provenance` is the run's, as at its start. Each folder gets a copy with its own step.
    """

    def __init__(
        self, config: Config, folder: RunFolder, source: ModelSource, provenance: Provenance, world: World
    ) -> None:
        self.config = config
        self.folder = folder
        self.source = source
        self.provenance = provenance
        self.world = world
        self.longest_seconds = 0.0
        """How long the slowest save so far took."""
        self._thread_world = world.for_another_thread()
        self._ended = threading.Event()
        self._ended.set()
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if kind is not KeyboardInterrupt:  # a second Ctrl-C stops at once
            self._ended.wait()

    def begin(self, trainer: Trainer, progress: Progress, stopping: bool = False) -> None:
        """Begin to write the folders that should hold this step and do not yet.

        The trainer's state is read where it lies, so call `wait` before anything changes or moves it.
        """
        self.wait()
        folders = self.world.lead(lambda: self._due(progress, stopping))
        if folders:
            arguments = (trainer, progress.model_copy(deep=True), folders)
            self._ended.clear()
            threading.Thread(target=self._write, args=arguments, daemon=True).start()

    def wait(self) -> None:
        """Return once no save is in flight. If the last one failed, raise its error."""
        self._ended.wait()
        if self._error:
            raise self._error

    def save_reference(self, trainer: Trainer, progress: Progress) -> None:
        """Export the trainer's weights as the run's reference model, at once."""
        with self._naming_the_cause(progress):
            self._export(self.folder.reference, trainer.weights(), progress, self.world)

    def _write(self, trainer: Trainer, progress: Progress, folders: list[Path]) -> None:
        """The thread's work. A model is exported from this step's checkpoint, which takes only the leader."""
        started = time.monotonic()
        checkpoint = self.folder.checkpoint(progress.step)
        try:
            with self._naming_the_cause(progress):
                for folder in folders:
                    if folder == checkpoint:
                        self._save_checkpoint(trainer, progress, folder)
                    elif self.world.leads:
                        weights = read_weights(checkpoint, self.source.config)
                        self._export(folder, weights, progress, self._thread_world)
        except BaseException as error:  # `wait` raises it on the main thread
            self._error = error
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - started)
        self._ended.set()

    def _due(self, progress: Progress, stopping: bool) -> list[Path]:
        step = progress.step
        settings = self.config.checkpoint
        if step == 0:
            return []
        exports = []
        if step == progress.best_step:
            exports.append(self.folder.best)
        if step == self.config.steps and progress.unfinished_line is None:
            exports.append(self.folder.final)
        folders = []
        scheduled = step % settings.every == 0 or settings.is_permanent(step)
        if (exports or scheduled or stopping) and not self.folder.checkpoint(step).exists():
            folders.append(self.folder.checkpoint(step))
        for folder in exports:
            held = Provenance.read(folder)
            # A step that was done again may have other weights, so a new checkpoint renews its exports.
            if folders or held is None or held.step != step:
                folders.append(folder)
        return folders

    def _save_checkpoint(self, trainer: Trainer, progress: Progress, folder: Path) -> None:
        world = self._thread_world
        settings = self.config.checkpoint
        with checkpoints.replacing(folder, world) as draft:
            trainer.save(draft, world)
            world.lead(lambda: self._describe(draft, progress))
            checkpoints.seal(draft, progress, world)

        def is_wanted(step: int) -> bool:
            # While steps change nothing, new checkpoints only repeat weights that may be damaged.
            return step == progress.best_step or settings.is_permanent(step) or progress.idle_steps > 0

        world.lead(lambda: checkpoints.prune(self.folder.checkpoints, settings.keep, is_wanted))

    def _export(self, folder: Path, weights: NamedTensors, progress: Progress, world: World) -> None:
        export(folder, weights, lambda draft: self._describe(draft, progress), world)

    @contextmanager
    def _naming_the_cause(self, progress: Progress) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointException) as error:
            message = f"cannot save step {progress.step} in {self.folder.path}: {_cause(error)}"
            raise RunError(message) from error

    def _describe(self, folder: Path, progress: Progress) -> None:
        self.source.describe(folder, self.config.model.dtype, self.config.data.chat_template)
        place = {"step": progress.step, "position": progress.position}
        self.provenance.model_copy(update=place).write(folder)


def _cause(error: BaseException) -> str:
    """A distributed save wraps each rank's own error, and torch's archive writer replaces the system's."""
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return str(error) if isinstance(error, OSError) else f"{error}; is the disk full?"
