"""The checkpoints of a run: written whole or not at all, checked when read, and pruned."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pppo_megatron.errors import InputError
from pppo_megatron.methods.prefix import Schedule
from pppo_megatron.world import World

FORMAT, MANIFEST = 1, "pppo.json"


class Progress(BaseModel):
    """All the loop's state. Every random stream is named by the seed and the step, so none needs saving."""

    data: str
    """A digest of the prompts and their answers."""
    schedule: Schedule
    step: int = 0
    position: int = 0
    """Questions drawn so far."""
    validations: list[tuple[int, float, float]] = []
    """The step, the η it was trained at, and the accuracy."""

    @property
    def best_step(self) -> int | None:
        return max(self.validations, key=lambda entry: entry[2])[0] if self.validations else None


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
        if (found := _Version.model_validate_json(text).format) != FORMAT:
            raise InputError(f"{folder} has checkpoint format {found}; this version reads format {FORMAT}")
        return Manifest.model_validate_json(text)
    except (OSError, ValidationError) as error:
        raise _damaged(folder, MANIFEST) from error


def verify(folder: Path, world: World) -> None:
    files = read_manifest(folder).files
    for name, digest in _digests(folder, list(files), world).items():
        if digest != files[name]:
            raise _damaged(folder, name)


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    found = ((path.name.removeprefix("step-"), path) for path in checkpoints.glob("step-*"))
    return dict(sorted((int(number), path) for number, path in found if number.isdecimal()))


def prune(checkpoints: Path, keep: int, best_step: int | None) -> None:
    for step, folder in list(saved_steps(checkpoints).items())[:-keep]:
        if step != best_step:
            remove(folder)
    for leftover in checkpoints.glob(".step-*"):  # of a run that was killed
        shutil.rmtree(leftover)


def _digests(folder: Path, names: list[str], world: World) -> dict[str, str]:
    mine = {
        name: _digest(folder / name) for name in names[world.rank :: world.size] if (folder / name).exists()
    }
    return dict.fromkeys(names, "missing") | {
        name: d for share in world.gather(mine) for name, d in share.items()
    }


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
