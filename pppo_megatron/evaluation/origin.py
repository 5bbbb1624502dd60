"""Which run made a model, at which step and with which settings."""

import os
from dataclasses import dataclass
from pathlib import Path

from pppo_megatron.config import Config
from pppo_megatron.data.settings import as_in_format_1
from pppo_megatron.errors import InputError
from pppo_megatron.training import changes
from pppo_megatron.training.checkpoints import MANIFEST, read_manifest, saved_steps
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.provenance import Provenance, Sources

FORMAT_1_LIMITS = {"time_limit_seconds": 1.5, "memory_limit_mb": 1024}
"""Format 1 stored these defaults for every grader. They are too tight for a user's verifier."""


@dataclass(frozen=True)
class Origin:
    """What the files in and around a model's folder say of it. None of the code that they name has been run."""

    folder: Path
    """Where the weights are."""
    provenance: Provenance | None = None
    settings: Config | None = None
    """Those of the run that made the model, if they are known."""
    run: RunFolder | None = None
    """That run's folder, if it is at hand."""

    def find_step(self) -> int | None:
        """The training step of the weights. For an export of format 1, this may read the run's checkpoints."""
        if self.provenance:
            return self.provenance.step
        if (self.folder / MANIFEST).exists() and (progress := read_manifest(self.folder).progress):
            return progress.step
        if not self.run:
            return None
        if self.folder.name == self.run.best.name:
            return _best_step_in_format_1(self.run)
        step = _step_with_the_same_weights(self.folder, self.run)
        if step is None and self.folder.name == self.run.final.name and not self.run.latest_checkpoint():
            steps = self.run.read_settings().steps  # a finished run, whose checkpoints have been deleted
            return steps if steps == _last_logged_step(self.run) else None
        return step


def is_run(path: Path) -> bool:
    """A model's own folder never counts as a run, whatever else has been put in it."""
    return not (path / "config.json").exists() and RunFolder(path).format() is not None


def find_origin(path: Path) -> Origin:
    """The origin of the model in `path`. A run's folder stands for the run's latest weights."""
    folder = _latest_weights(RunFolder(path)) if is_run(path) else path
    provenance = Provenance.read(folder)
    around = _run_around(folder)
    if not provenance:
        return Origin(folder, None, _settings_of(around) if around else None, around)

    settings = provenance.config
    if around and _is_written_by(around, folder):
        return Origin(folder, provenance, settings, around)
    # A copy or a conversion. Its run may still be where it was written.
    recorded = Path(provenance.working_directory or "", os.path.expanduser(settings.output_dir))
    for candidate in filter(None, [around, RunFolder(recorded)]):
        if _is_the_same_run(candidate, settings):
            return Origin(folder, provenance, settings, candidate)
    return Origin(folder, provenance, settings)


def carry_over_from_format_1(source: Path, target: Path) -> None:
    """Give the conversion of a run's model the provenance that format 1 left to the run's folder."""
    if not source.is_dir() or Provenance.read(source):
        return
    origin = find_origin(source)
    step = origin.find_step()
    if origin.run is None or origin.settings is None or step is None:
        return
    progress = read_manifest(source).progress if (source / MANIFEST).exists() else None
    provenance = Provenance(
        step=step,
        position=progress.position if progress else 0,
        settings=origin.settings.model_dump(mode="json") | {"output_dir": os.path.abspath(origin.run.path)},
        sources=Sources(weights="", verifier="", method="", columns=""),  # which format 1 did not record
        began_in_format_1=True,
    )
    provenance.write(target)


def _latest_weights(run: RunFolder) -> Path:
    """`hf/` is written at a run's last step, so it is out of date while the run is being extended."""
    checkpoints = saved_steps(run.checkpoints)
    if not checkpoints:
        if run.final.is_dir():
            return run.final
        raise InputError(f"the run in {run.path} has not saved a checkpoint yet")
    latest = max(checkpoints)
    exported = Provenance.read(run.final)
    if exported and latest <= exported.step <= _last_logged_step(run):
        return run.final
    return checkpoints[latest]


def _last_logged_step(run: RunFolder) -> int:
    return max((line["step"] for line in run.read_metrics()), default=0)


def _run_around(folder: Path) -> RunFolder | None:
    """Links are tried both ways: a run's `hf/` may point out of it, and a user's link may point into it."""
    for place in (Path(os.path.abspath(folder)), folder.resolve()):
        parent = place.parent.parent if place.parent.name == "checkpoints" else place.parent
        if is_run(parent):
            return RunFolder(parent)
    return None


def _is_written_by(run: RunFolder, folder: Path) -> bool:
    written = [run.final, run.best, *saved_steps(run.checkpoints).values()]
    return any(path.exists() and path.samefile(folder) for path in written)


def _is_the_same_run(run: RunFolder, settings: Config) -> bool:
    """Whether the run's settings differ from these in no more than a resume may change."""
    try:
        if not is_run(run.path):
            return False
        return all(map(changes.is_tunable, changes.differences(settings, _settings_of(run))))
    except (InputError, OSError):  # the path came from another machine, and means something else here
        return False


def _settings_of(run: RunFolder) -> Config:
    settings = run.read_settings()
    if run.format() != 1:
        return settings
    unchosen = [name for name, usual in FORMAT_1_LIMITS.items() if getattr(settings.grading, name) == usual]
    grading = settings.grading.model_copy(update=dict.fromkeys(unchosen))
    return settings.model_copy(update={"data": as_in_format_1(settings.data), "grading": grading})


def _best_step_in_format_1(run: RunFolder) -> int | None:
    """The first of the best validations, step 0 included. Each later best was exported with a checkpoint."""
    last_saved = max(saved_steps(run.checkpoints), default=None)
    accuracies = {}
    for line in run.read_metrics():
        if "validation_accuracy" in line and (last_saved is None or line["step"] <= last_saved):
            accuracies[line["step"]] = line["validation_accuracy"]
    return max(accuracies, key=accuracies.__getitem__, default=None)


def _step_with_the_same_weights(folder: Path, run: RunFolder) -> int | None:
    # These import `transformers`, which takes seconds that reading a command's settings should not.
    from pppo_megatron.model.fingerprint import weights_fingerprint
    from pppo_megatron.model.source import read_config

    wanted = weights_fingerprint(folder, read_config(folder))
    for step, checkpoint in reversed(saved_steps(run.checkpoints).items()):
        if weights_fingerprint(checkpoint, read_config(checkpoint)) == wanted:
            return step
    return None
