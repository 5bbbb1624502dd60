"""The user's method and verifier travel with a launch, so that later edits never reach a job in the queue."""

import ast
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pppo_megatron.errors import InputError
from pppo_megatron.user_code import source_file


@dataclass
class UserFiles:
    """Python files as they were when they were added. Keys are paths within the copy."""

    contents: dict[Path, bytes] = field(default_factory=dict)
    neighbours: dict[Path, Path] = field(default_factory=dict)
    """Everything that lies beside those files. The copy links to it, for code that opens such a file."""

    def add(self, reference: str) -> str:
        """Take in the file that `reference` names, and all that it imports from its own or the working folder.

        Returns the reference to the same function or class, relative to the copy.
        """
        main = source_file(reference)
        folder = Path("code-" + hashlib.sha256(bytes(main.parent)).hexdigest()[:8])
        pending = [(main.parent, Path(main.name))]
        while pending:
            root, file = pending.pop()
            if folder / file in self.contents:
                continue
            self.contents[folder / file] = (root / file).read_bytes()
            if root == main.parent or file.parent.parts:
                self._add_neighbours((root / file).parent, folder / file.parent)
            for module in _imported_modules(root, file):
                pending += _find_module(module, [main.parent, Path.cwd()])
        return f"{folder / main.name}:{reference.rpartition(':')[2]}"

    @property
    def links(self) -> dict[Path, Path]:
        """The neighbours that are not copied themselves."""
        copied = set(self.contents)
        for file in self.contents:
            copied.update(file.parents)
        return {path: target for path, target in self.neighbours.items() if path not in copied}

    def write(self, destination: Path) -> None:
        """Make the copy."""
        for path, content in self.contents.items():
            (destination / path).parent.mkdir(parents=True, exist_ok=True)
            (destination / path).write_bytes(content)
        for path, target in self.links.items():
            (destination / path).symlink_to(target)

    def _add_neighbours(self, source: Path, copy: Path) -> None:
        for entry in source.iterdir():
            if entry.name != "__pycache__":
                self.neighbours.setdefault(copy / entry.name, entry)


def is_loose_file(reference: str) -> bool:
    """Whether `reference` is `FILE.py:name`, or `module:name` for a file in the working folder."""
    source = reference.rpartition(":")[0]
    if source.isidentifier():
        source += ".py"
    return source.endswith(".py") and os.path.isfile(os.path.expanduser(source))


def _imported_modules(root: Path, file: Path) -> Iterator[list[str]]:
    """The dotted name, split, of each module that an `import` anywhere in the file may load."""
    try:
        tree = ast.parse((root / file).read_bytes(), str(root / file))
    except SyntaxError as error:
        raise InputError(f"cannot load {root / file}: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            package = list(file.parts[: -node.level]) if node.level else []
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                yield [*package, *module, alias.name]


def _find_module(module: list[str], roots: list[Path]) -> list[tuple[Path, Path]]:
    """The files of a module and of its packages, each with the first of `roots` that has any."""
    if module[0] == "pppo_megatron":  # a launch has its own copy
        return []
    candidates = []
    for depth in range(1, len(module) + 1):
        path = Path(*module[:depth])
        candidates += [path.with_suffix(".py"), path / "__init__.py"]
    for root in roots:
        if found := [(root, file) for file in candidates if (root / file).is_file()]:
            return found
    return []
