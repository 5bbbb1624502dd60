"""A run's output folder: its layout, lock, settings and metrics. Only the leading rank writes here."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from pppo_megatron.config import Config, stored_config
from pppo_megatron.errors import InputError
from pppo_megatron.parsing import read_yaml
from pppo_megatron.training.checkpoints import remove, saved_steps

FORMAT = 2
HEADER = f"# The resolved settings of a pppo run. Run folder format {FORMAT}.\n"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.settings = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.rollouts = self.path / "rollouts"
        self.tokenizer = self.rollouts / "tokenizer.json"
        self.evaluations = self.path / "evaluations"
        self.final = self.path / "hf"
        self.best = self.path / "hf-best"
        self.reference = self.path / "reference"

    @property
    def outputs(self) -> list[Path]:
        """All that a run may write here."""
        folders = [self.checkpoints, self.rollouts, self.evaluations, self.final, self.best, self.reference]
        return [self.settings, self.metrics, *folders]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06}"

    def evaluation(self, step: int) -> Path:
        return self.evaluations / f"step-{step:06}"

    def rollouts_of(self, step: int) -> Path:
        return self.rollouts / f"step-{step:06}.jsonl"

    def validation_of(self, step: int) -> Path:
        return self.rollouts / f"validation-{step:06}.jsonl"

    def sampled_steps(self, validation: bool = False) -> dict[int, Path]:
        """The files of training samples, or of validation samples, by their step and in order."""
        kind = "validation" if validation else "step"
        paths = self.rollouts.glob(f"{kind}-" + "[0-9]" * 6 + ".jsonl")
        return dict(sorted((int(path.stem.removeprefix(f"{kind}-")), path) for path in paths))

    def latest_checkpoint(self) -> Path | None:
        return next(reversed(saved_steps(self.checkpoints).values()), None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process ends, however it ends."""
        lock = FileLock(self.path / ".lock", timeout=3)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is using output_dir {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write to output_dir {self.path}: {error}") from error
        try:
            yield
        finally:
            lock.release()

    def format(self) -> int | None:
        """The folder's format number, or None if no run wrote its settings."""
        start = self.settings.read_bytes()[:100] if self.settings.is_file() else b""
        found = re.search(rb"# The resolved settings of a pppo run\. Run folder format (\d+)\.", start)
        if found and int(found[1]) > FORMAT:
            raise InputError(
                f"{self.path} has format {int(found[1])}; this version reads up to format {FORMAT}"
            )
        return int(found[1]) if found else None

    def read_settings(self) -> Config:
        """The settings with which the run was last started. No code that they name is run."""
        if not self.settings.is_file():
            raise InputError(f"{self.path} is not a run's folder: it has no {self.settings.name}")
        return stored_config(read_yaml(self.settings), self.settings)

    def write_settings(self, config: Config) -> None:
        values = config.model_dump(mode="json", exclude={"accept_changed_code"})  # which holds for one resume
        replace_text(self.settings, HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def read_metrics(self) -> list[dict[str, Any]]:
        """The logged lines. A kill may have cut the last, and a machine's crash may have left NULs in their place."""
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        rows = []
        for number, line in enumerate(content.split(b"\n")[:-1], 1):
            if not (line := line.rpartition(b"\0")[2].strip()):
                continue
            try:
                row = json.loads(line)
                int(row["step"])
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f"{self.metrics} is damaged at line {number}; mend or delete that line"
                ) from None
            rows.append(row)
        return rows

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(_line(metrics))
            file.flush()
            os.fsync(file.fileno())  # before the checkpoint that says this step is done

    def rewind(self, step: int, keep_its_line: bool) -> None:
        """Take back the metrics and rollouts of the steps after `step`, which are about to be done again."""
        first_dropped = step + 1 if keep_its_line else step
        kept = [row for row in self.read_metrics() if row["step"] < first_dropped]
        replace_text(self.metrics, "".join(map(_line, kept)))
        self.rollouts.mkdir(exist_ok=True)
        for number, path in self.sampled_steps().items():
            if number > step:
                path.unlink()
        for number, path in self.sampled_steps(validation=True).items():
            if number >= first_dropped:
                path.unlink()
        for number, folder in saved_steps(self.evaluations).items():
            if number >= first_dropped:
                remove(folder)


def _line(metrics: dict[str, Any]) -> str:
    """JSON has no NaN."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
    return json.dumps(finite) + "\n"


def replace_text(path: Path, text: str) -> None:
    """A kill leaves the old text or the new, and never a part."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
