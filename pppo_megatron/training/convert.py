"""Conversion between Hugging Face folders and Megatron checkpoints, on the CPU and a parameter at a time."""

import logging
import shutil
from pathlib import Path

import torch
from filelock import FileLock

from pppo_megatron.errors import InputError
from pppo_megatron.model.description import read_description, write_description
from pppo_megatron.model.hf_files import INDEX, write_weights
from pppo_megatron.model.megatron_files import write_checkpoint
from pppo_megatron.model.source import DESCRIPTION, model_folder, read_config
from pppo_megatron.model.stored import is_megatron, open_weights, read_weights
from pppo_megatron.training import checkpoints
from pppo_megatron.world import World

log = logging.getLogger(__name__)

KINDS = {True: "a Megatron checkpoint", False: "a Hugging Face model"}
ABOUT_WEIGHTS = (INDEX, "pytorch_model.bin.index.json", "metadata.json", checkpoints.MANIFEST)


def convert(source: str, target: str, to_megatron: bool | None = None) -> None:
    """Turn a Hugging Face model into a Megatron checkpoint, or the reverse.

    Args:
        source: a Hub id or a folder. Its kind decides the direction.
        target: a new or empty folder, which is filled only once the result is complete.
        to_megatron: if given, the direction that the caller expects. The other is then refused.
    """
    destination = Path(target).expanduser().resolve()
    world = World(torch.device("cpu"))
    refuse_if_taken(destination)
    folder = model_folder(source)
    if steps := checkpoints.saved_steps(folder / "checkpoints") or checkpoints.saved_steps(folder):
        raise InputError(f"{folder} holds several checkpoints; name one, such as {steps[max(steps)]}")
    config = read_config(folder)
    from_megatron = is_megatron(folder)
    if to_megatron == from_megatron:
        raise InputError(f"{folder} is already {KINDS[from_megatron]}")
    if from_megatron and (folder / checkpoints.MANIFEST).exists():
        checkpoints.verify(folder, world)
    lock = destination.with_name(f".{destination.name}.lock")  # two conversions would share one draft
    with FileLock(lock), checkpoints.replacing(destination, world) as draft:
        copy_side_files(folder, draft)
        write_description(draft, read_description(folder, config.tie_word_embeddings))
        if from_megatron:
            write_weights(draft, read_weights(folder, config))
        else:
            write_checkpoint(draft, config, open_weights(folder, config))
            checkpoints.seal(draft, None, world)
        refuse_if_taken(destination)  # again, as minutes may have passed
    lock.unlink(missing_ok=True)
    log.info("wrote %s to %s", KINDS[not from_megatron], destination)


def copy_side_files(source: Path, target: Path) -> None:
    """Copy the small files beside the weights, except those that say how the weights are stored."""
    for pattern in DESCRIPTION:
        for path in source.glob(pattern):
            if path.name not in ABOUT_WEIGHTS:
                shutil.copyfile(path, target / path.name)


def refuse_if_taken(target: Path) -> None:
    """A conversion overwrites nothing."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder; choose another target")
    if target == Path.cwd():  # the draft takes its place, which would leave the shell in a deleted folder
        raise InputError("the target cannot be the current folder; name a folder inside it")
