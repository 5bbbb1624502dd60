"""Writing the trained model as a Hugging Face folder, beside whatever its user has put there since."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from pppo_megatron.model.hf_files import INDEX, write_weights
from pppo_megatron.rollout.engine import NamedTensors
from pppo_megatron.training import provenance
from pppo_megatron.world import World

OUR_WEIGHTS = re.compile(r"model(-\d{5})?\.safetensors")


def export(folder: Path, weights: NamedTensors, describe: Callable[[Path], None], world: World) -> None:
    """All ranks call this, as all take part in gathering `weights`. `describe` writes the other files into a folder."""
    if not world.leads:
        for _ in weights:
            pass
        return
    folder = folder.resolve()  # it may be a link to another disk
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        describe(draft)
        write_weights(draft, weights)
        if folder.exists():
            _replace_weights(folder, draft)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace_weights(folder: Path, draft: Path) -> None:
    """A kill leaves weights missing, and never those of two steps together. The provenance marks the folder whole."""
    (folder / provenance.FILE).unlink(missing_ok=True)
    (folder / INDEX).unlink(missing_ok=True)
    for path in list(folder.iterdir()):
        if OUR_WEIGHTS.fullmatch(path.name):
            path.unlink()
    for path in sorted(draft.iterdir(), key=lambda path: path.name == provenance.FILE):
        if not (folder / path.name).exists():  # a run's description never changes, unless its user edits it
            path.rename(folder / path.name)
