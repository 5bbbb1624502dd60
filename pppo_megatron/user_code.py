"""Loads a user's function or class from a reference: `path/to/file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pppo_megatron.errors import InputError

_loaded: dict[Path, tuple[bytes, ModuleType]] = {}
"""For each file that has been run: its source at the time, and the module that it made."""


def load_object(reference: str) -> Any:
    """Imports the function or class that `reference` names.

    A file may import the files beside it and those in the working directory. It runs once in a process,
    and again if it has been edited since.

    Args:
        reference: `path/to/file.py:name`, or `module:name` for a module that is installed or in the
            working directory.

    Raises:
        InputError: The reference is malformed, its code fails to import, or it has no such name.
    """
    source, name = _split(reference)
    with _importing(source):
        module = (
            _run_file(source_file(reference)) if source.endswith(".py") else importlib.import_module(source)
        )
    if not hasattr(module, name):
        raise InputError(f"{source} has no function or class named {name}")
    return getattr(module, name)


def source_file(reference: str) -> Path:
    """The absolute path of the file that `reference` points into. The file itself is not run.

    Raises:
        InputError: The reference is malformed, or there is no such file or module.
    """
    source, _ = _split(reference)
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"cannot load {source}: No such file")
        return path
    with _importing(source):
        spec = importlib.util.find_spec(source)
    if spec is None or not spec.has_location or spec.origin is None:
        raise InputError(f"cannot load {source}: No module named {source!r} is installed or in {os.getcwd()}")
    return Path(spec.origin).resolve()


def describe_error(error: BaseException) -> str:
    """An exception in one line, with the place that raised it."""
    summary = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or frames[-1].filename == __file__ or frames[-1].filename.startswith("<"):
        return summary
    return f"{summary} ({frames[-1].filename}, line {frames[-1].lineno})"


def _split(reference: str) -> tuple[str, str]:
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"write {reference!r} as module:name or path/to/file.py:name")
    return source, name


@contextmanager
def _importing(source: str) -> Iterator[None]:
    """Searches the working directory first, and reports whatever the user's code raises as bad input."""
    importlib.invalidate_caches()
    for path, (_, module) in list(_loaded.items()):
        # A file that was loaded by its path must not stand in for another module of the same name.
        if module.__name__ == source:
            del _loaded[path]
            sys.modules.pop(source, None)
    try:
        with _searched_first(os.getcwd()):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {source}: {describe_error(error)}") from error


@contextmanager
def _searched_first(folder: str) -> Iterator[None]:
    """Afterwards the folder is searched last: imports inside functions work, and it hides no library."""
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def _run_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    if path in _loaded and _loaded[path][0] == source:
        return _loaded[path][1]
    name = _module_name(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses and pickle look a class's module up here
    try:
        with _searched_first(str(path.parent)):
            # Compiled afresh, as Python's bytecode cache misses an edit made within the same second.
            exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _loaded[path] = (source, module)
    return module


def _module_name(path: Path) -> str:
    """The file's own name, under which a subprocess can import it too, unless another module has it."""
    if path.stem in sys.modules:
        is_free = getattr(sys.modules[path.stem], "__file__", None) == str(path)
    elif path.stem.isidentifier():
        spec = importlib.util.find_spec(path.stem)
        is_free = spec is None or spec.origin == str(path)
    else:
        is_free = False
    return path.stem if is_free else f"user_code_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
