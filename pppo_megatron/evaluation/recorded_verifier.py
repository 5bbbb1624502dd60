"""Finding the verifier that a model was trained with, where it is safe to run.

A model may come from anyone, so what its folder names is never run. Only the settings of a run of the user's own
are followed, and only to a file that came neither with a model nor with a library. Nothing is imported here.
"""

import os
import re
import sys
from pathlib import Path

from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.origin import Origin
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.provenance import Provenance

LIBRARY = re.compile(r"/(?:site-packages|dist-packages|lib(?:64)?/python[\d.]+t?)/")
HUB_SNAPSHOT = re.compile(r"/(?:models|datasets|spaces)--[^/]+/(?:snapshots|blobs)/")


def find_verifier(origin: Origin, recorded: str) -> str:
    """A reference to the run's verifier that works from the current working directory.

    Args:
        origin: The model's.
        recorded: The reference that the model's folder holds. It is only quoted.

    Raises:
        InputError: The verifier is not at hand, or may be someone else's code. The user has to name it.
    """

    def refusal(reason: str) -> InputError:
        return InputError(
            f"{origin.folder} was trained with the verifier {recorded[:200]!r}, which is not run unasked, as {reason}. "
            "If you trust it, give grading.verifier=FILE.py:function; for the built-in rules, grading.verifier=null"
        )

    run = origin.run
    if run is None:
        raise refusal("the run that made the model is not at hand")
    if run.settings.stat().st_uid != os.getuid() or _is_downloaded(run.path):
        raise refusal(f"the run in {run.path} is not your own")

    settings = run.read_settings()
    source, _, name = (settings.grading.user_verifier or "").rpartition(":")
    found = _locate(source, _starting_directories(run, settings.output_dir))
    if found is None:
        raise refusal("its file cannot be found")
    directory, file = found
    if _is_downloaded(file) or file.is_relative_to(run.path.resolve()):
        raise refusal(f"{file} lies inside a model's or a run's folder")
    if LIBRARY.search(str(file)):  # some of their functions run the text that they are given
        raise refusal(f"{file} belongs to an installed library")

    is_in_a_package = "." in source and not source.endswith(".py")
    if is_in_a_package and directory in _import_path():  # its relative imports need its dotted name
        return f"{source}:{name}"
    return f"{file}:{name}"


def _starting_directories(run: RunFolder, output_dir: str) -> list[Path]:
    """Where the run's relative paths may start, the likeliest first."""
    directories = []
    here = Path(os.path.abspath(run.path))
    relative = Path(output_dir).parts
    if relative and here.parts[-len(relative) :] == relative and not os.path.isabs(output_dir):
        directories.append(here.parents[len(relative) - 1])  # which holds even if the project has moved
    latest = Provenance.read(run.latest_checkpoint() or run.final)
    if latest and latest.working_directory:
        directories.append(Path(latest.working_directory))
    return [*directories, Path.cwd()]


def _import_path() -> list[Path]:
    return [Path.cwd(), *(Path(entry).absolute() for entry in sys.path)]


def _locate(source: str, directories: list[Path]) -> tuple[Path, Path] | None:
    """The first directory that holds the file or the module `source`, and the file itself."""
    if source.endswith(".py"):
        names = [os.path.expanduser(source)]
    else:
        stem = source.replace(".", "/")
        names = [f"{stem}/__init__.py", f"{stem}.py"]
        directories = directories + _import_path()
    for directory in directories:
        for name in names:
            if source and os.path.isfile(directory / name):
                return directory, (directory / name).resolve()
    return None


def _is_downloaded(path: Path) -> bool:
    """Whether `path` lies in the Hub's cache, in a folder that the Hub's client filled, or in a model's folder."""
    path = path.resolve()
    if HUB_SNAPSHOT.search(f"{path}/"):
        return True
    for folder in (path, *path.parents):
        if os.path.isdir(folder / ".cache/huggingface/download"):
            return True
        has_weights = os.path.exists(folder / ".metadata") or any(folder.glob("*.safetensors"))
        if has_weights and os.path.exists(folder / "config.json"):
            return True
    return False
