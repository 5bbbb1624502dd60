"""The checkpoints of a run: written whole or not at all, checked when read, and pruned."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pppo_megatron.errors import InputError
from pppo_megatron.methods.prefix import Schedule
from pppo_megatron.world import World

MANIFEST = "pppo.json"
FORMAT = 2
READABLE_FORMATS = (1, 2)


class Change(BaseModel):
    """A setting that was changed at a resume."""

    step: int
    """The first step that ran with the new value."""
    key: str
    before: Any
    after: Any


class Progress(BaseModel):
    """All the loop's state. Every random stream is named by the seed and the step, so none needs saving."""

    data: str
    """A digest of the prompts and their answers."""
    schedule: Schedule
    step: int = 0
    position: int = 0
    """Where the next question stands in the endless order of questions."""
    validations: list[tuple[int, float, float]] = []
    """The step, the η it was trained at, and the mean score."""
    unfinished_line: dict[str, Any] | None = None
    """This step's metrics, for as long as its validation and evaluation are still to come."""
    idle_steps: int = 0
    """Steps since the last update."""
    nonfinite_steps: int = 0
    """Those of them whose gradient was not finite."""
    changes: list[Change] = []

    @property
    def best_step(self) -> int | None:
        """The trained step with the best validation; of equal ones, the first."""
        scores = {step: score for step, _, score in self.validations if step > 0}
        return max(scores, key=scores.__getitem__, default=None)


class _Version(BaseModel):
    format: int


class Manifest(_Version):
    files: dict[str, str]
    """Each file's SHA-256."""
    progress: Progress | None = None
    """Absent from a converted model, which holds only weights."""


@contextmanager
def replacing(folder: Path, world: World) -> Iterator[Path]:
    """All ranks fill a draft, which takes the folder's name only once it is complete."""
    draft = folder.with_name(f".{folder.name}.draft")
    if world.leads:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    world.barrier()
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)  # it may be what filled the disk
        raise
    world.barrier()
    if world.leads:
        remove(folder)
        draft.rename(folder)
    world.barrier()


def remove(folder: Path) -> None:
    """Renamed first, so that a kill never leaves half a folder under a real name."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


def seal(folder: Path, progress: Progress | None, world: World) -> None:
    """Force the files to disk and write the manifest."""
    names = world.lead(lambda: sorted(path.name for path in folder.iterdir()))
    manifest = Manifest(format=FORMAT, files=_digests(folder, names, world), progress=progress)
    if world.leads:
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        _digest(folder / MANIFEST)


def read_manifest(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST).read_bytes()
        if (found := _Version.model_validate_json(text).format) not in READABLE_FORMATS:
            raise InputError(
                f"{folder} has checkpoint format {found}; this version reads up to format {FORMAT}"
            )
        return Manifest.model_validate_json(text)
    except (OSError, ValidationError) as error:
        raise _damaged(folder, MANIFEST) from error


def verify(folder: Path, world: World) -> None:
    """Refuse a checkpoint whose files are not those that were written."""
    files = read_manifest(folder).files
    for name, digest in _digests(folder, list(files), world).items():
        if digest != files[name]:
            raise _damaged(folder, name)


def saved_steps(parent: Path) -> dict[int, Path]:
    """The folders named `step-N` in `parent`, by N and in order."""
    found = {path.name.removeprefix("step-"): path for path in parent.glob("step-*")}
    return dict(sorted((int(number), path) for number, path in found.items() if number.isdecimal()))


def prune(checkpoints: Path, keep: int, is_wanted: Callable[[int], bool]) -> None:
    """Remove all but the latest `keep`, the wanted steps, and those that the user has touched."""
    for step, folder in list(saved_steps(checkpoints).items())[:-keep]:
        if not is_wanted(step) and _holds_only_our_files(folder):
            remove(folder)
    for pattern in (".step-*.draft", ".step-*.old"):  # left by a run that was killed
        for leftover in checkpoints.glob(pattern):
            if leftover.is_symlink():
                leftover.unlink()
            else:
                shutil.rmtree(leftover)


def _holds_only_our_files(folder: Path) -> bool:
    try:
        ours = {MANIFEST, *read_manifest(folder).files}
    except InputError:
        return False
    return not folder.is_symlink() and ours >= set(os.listdir(folder))


def _digests(folder: Path, names: list[str], world: World) -> dict[str, str]:
    """Each rank reads a share of the files."""
    mine = {}
    for name in names[world.rank :: world.size]:
        mine[name] = _digest(folder / name) if (folder / name).exists() else "missing"
    digests: dict[str, str] = {}
    for share in world.gather(mine):
        digests.update(share)
    return {name: digests[name] for name in names}


def _digest(path: Path) -> str:
    """Of what is on the disk: the file is synced first."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _damaged(folder: Path, name: str) -> InputError:
    return InputError(
        f"the checkpoint {folder} is damaged: {name} is missing or has changed. "
        "Restore it, or move that folder away to resume from the checkpoint before it"
    )
