"""A run's output folder: its lock, settings, metrics and rollouts. Only the leading rank writes here."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from pppo_megatron.config import Config, changed_meaning, load_config
from pppo_megatron.errors import InputError
from pppo_megatron.methods.rewards import group_advantages, reward
from pppo_megatron.training.checkpoints import Progress, read_manifest, remove, saved_steps
from pppo_megatron.types import Group

HEADER = "# The resolved settings of a pppo run. Run folder format 1.\n"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.settings, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoints, self.rollouts = self.path / "checkpoints", self.path / "rollouts"
        self.final, self.best = self.path / "hf", self.path / "hf-best"
        self.evaluations = self.path / "evaluations"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06}"

    def evaluation(self, step: int) -> Path:
        return self.evaluations / f"step-{step:06}"

    def rollouts_of(self, step: int) -> Path:
        return self.rollouts / f"step-{step:06}.jsonl"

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

    def saved_progress(self, config: Config) -> Progress | None:
        """Where to resume, if anywhere. Refuses a folder that holds anything but an earlier part of this run."""
        outputs = (self.settings, self.metrics, self.checkpoints, self.rollouts, self.final, self.best)
        if not (self.settings.exists() and self.settings.read_bytes().startswith(HEADER.encode())):
            if taken := [path.name for path in (*outputs, self.evaluations) if path.exists()]:
                raise InputError(
                    f"output_dir {self.path} is no pppo run, and its {taken[0]} would be overwritten"
                )
            return None
        steps, before = saved_steps(self.checkpoints), load_config(str(self.settings))
        logged = max((row["step"] for row in self.read_metrics()), default=0)
        if (steps or logged) and (changes := changed_meaning(before, config)):
            raise InputError(
                f"output_dir {self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Change them back to resume it, or choose another output_dir"
            )
        if not steps:
            if self.final.exists() or logged > before.checkpoint.every:
                raise InputError(
                    f"the run in output_dir {self.path} has lost its checkpoints, and starting again would "
                    "overwrite its results; choose another output_dir"
                )
            return None
        if max(steps) > config.steps:
            raise InputError(
                f"steps={config.steps}, but the run in {self.path} has already done {max(steps)}"
            )
        return read_manifest(steps[max(steps)]).progress

    def begin(self, config: Config, first_step: int) -> None:
        """Save the settings, and take back the records of steps that are about to be done again."""
        replace_text(
            self.settings,
            HEADER + yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True),
        )
        replace_text(
            self.metrics, "".join(_line(row) for row in self.read_metrics() if row["step"] < first_step)
        )
        self.rollouts.mkdir(exist_ok=True)
        for path in self.rollouts.glob("step-" + "[0-9]" * 6 + ".jsonl"):
            if int(path.stem.removeprefix("step-")) >= first_step:
                path.unlink()
        for step, folder in saved_steps(self.evaluations).items():
            if step >= first_step:
                remove(folder)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Whole lines only: a kill may have cut the last."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1] if line]

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(_line(metrics))
            file.flush()
            os.fsync(file.fileno())  # before the checkpoint that says this step is done

    def add_rollouts(self, step: int, groups: list[Group]) -> None:
        lines = (
            json.dumps(record, separators=(",", ":")) + "\n" for group in groups for record in _records(group)
        )
        replace_text(self.rollouts_of(step), "".join(lines))


def _records(group: Group) -> Iterator[dict[str, Any]]:
    for output, advantage in zip(group.outputs, group_advantages(group), strict=True):
        yield {
            "question_id": group.prompt.problem.id,
            "prompt_ids": group.prompt.ids,
            "output_ids": output.ids,
            "prefix_length": output.prefix_length,
            "correct": output.correct,
            "truncated": output.truncated,
            "continuations": [{"length": c.length, "correct": c.correct} for c in output.continuations],
            "reward": reward(output),
            "advantage": advantage,
            "kept": group.kept,
        }


def _line(metrics: dict[str, Any]) -> str:
    """JSON has no NaN."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
    return json.dumps(finite) + "\n"


def replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
