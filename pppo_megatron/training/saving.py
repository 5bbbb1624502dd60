"""What a run saves, and when."""

from dataclasses import dataclass
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from pppo_megatron.config import Config
from pppo_megatron.errors import RunError
from pppo_megatron.model.source import ModelSource
from pppo_megatron.training import checkpoints
from pppo_megatron.training.checkpoints import Progress
from pppo_megatron.training.exports import export
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.provenance import Provenance
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.world import World


@dataclass
class Saver:
    """Made on every rank, whose calls are all collective."""

    config: Config
    folder: RunFolder
    source: ModelSource
    provenance: Provenance
    """The run's, as at its start. Each folder gets a copy with its own step."""
    world: World

    def due(self, progress: Progress, stopping: bool = False) -> list[Path]:
        """The folders that should hold this step, and do not yet."""
        return self.world.lead(lambda: self._due(progress, stopping))

    def save(self, trainer: Trainer, progress: Progress, folders: list[Path]) -> None:
        try:
            for folder in folders:
                if folder.parent == self.folder.checkpoints:
                    self._save_checkpoint(trainer, progress, folder)
                else:
                    export(
                        folder, trainer.weights(), lambda draft: self._describe(draft, progress), self.world
                    )
        except (OSError, CheckpointException) as error:
            raise RunError(
                f"cannot save step {progress.step} in {self.folder.path}: {_cause(error)}"
            ) from error

    def _due(self, progress: Progress, stopping: bool) -> list[Path]:
        step, settings = progress.step, self.config.checkpoint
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
            if (
                folders or held is None or held.step != step
            ):  # a step that was done again may have other weights
                folders.append(folder)
        return folders

    def _save_checkpoint(self, trainer: Trainer, progress: Progress, folder: Path) -> None:
        world, settings = self.world, self.config.checkpoint
        with checkpoints.replacing(folder, world) as draft:
            trainer.save(draft)
            world.lead(lambda: self._describe(draft, progress))
            checkpoints.seal(draft, progress, world)

        def is_wanted(step: int) -> bool:
            # While steps change nothing, new checkpoints only repeat weights that may be damaged.
            return step == progress.best_step or settings.is_permanent(step) or progress.idle_steps > 0

        world.lead(lambda: checkpoints.prune(self.folder.checkpoints, settings.keep, is_wanted))

    def _describe(self, folder: Path, progress: Progress) -> None:
        self.source.describe(folder, self.config.model.dtype, self.config.data.chat_template)
        self.provenance.model_copy(update={"step": progress.step, "position": progress.position}).write(
            folder
        )


def _cause(error: BaseException) -> str:
    """A distributed save wraps each rank's own error, and torch's archive writer replaces the system's."""
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return str(error) if isinstance(error, OSError) else f"{error}; is the disk full?"
