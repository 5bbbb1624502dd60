"""`pppo-run.json`, which tells of a checkpoint or an exported model which run made it, and at which step."""

import hashlib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from pppo_megatron.config import Config, stored_config
from pppo_megatron.errors import InputError
from pppo_megatron.methods.loading import BUILT_IN
from pppo_megatron.rewards import fingerprint
from pppo_megatron.user_code import source_file

FILE = "pppo-run.json"


class Sources(BaseModel):
    """What a run's paths held. Contents are compared, so a path may be spelt another way, or move."""

    weights: str
    """The fingerprint of the weights that the run began with."""
    verifier: str
    method: str
    columns: str
    """A digest of the golds and columns that a user's verifier reads."""


class Provenance(BaseModel):
    step: int
    position: int
    """Where the next question stands in the run's order of questions. A run that branches off goes on from it."""
    settings: dict[str, Any]
    sources: Sources
    working_directory: str | None = None
    """Where the run was started, which its relative paths refer to."""
    began_in_format_1: bool = False
    """The run's data is read as it was then."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a folder that no run wrote, or that one wrote in format 1."""
        if not (folder / FILE).exists():
            return None
        try:
            return cls.model_validate_json((folder / FILE).read_bytes())
        except ValidationError as error:
            raise InputError(f"{folder / FILE} is damaged; restore it, or move {folder} away") from error

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @property
    def config(self) -> Config:
        return stored_config(self.settings, Path(FILE))


def describe_code(config: Config) -> dict[str, str]:
    """The `verifier` and the `method` of `Sources`."""
    method = config.algorithm.name
    if method not in BUILT_IN:
        digest = hashlib.sha256(source_file(method).read_bytes()).hexdigest()
        method = f"{method.rpartition(':')[2]} (source {digest[:16]})"
    return {"verifier": fingerprint.describe(config.grading), "method": method}
