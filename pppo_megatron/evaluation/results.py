"""What `pppo eval` and `pppo probe` write, and `pppo report` reads.

Results of folder format 1 load through the same types. The fields that they lack keep their defaults.
"""

import hashlib
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.statistics import Estimate
from pppo_megatron.training.folder import replace_text

OTHERS = "other"
"""The subfolder for results that are quicker than the one filed under their name, or that it has displaced."""


class QuestionSamples(BaseModel):
    """One line of a sample file. Each list has one entry for each of the question's samples."""

    question_id: str
    question: str = ""
    gold: str
    opening: str
    """The start that a probe gave every response."""
    grader: str | None = None
    """What gave these grades. Every evaluation that uses the file grades it again."""
    correct: list[bool]
    scores: list[float] = []
    exhausted: list[bool] = []
    """The answer ran into the grader's time or memory limit, which made it wrong."""
    truncated: list[bool]
    lengths: list[int]
    responses: list[str]
    ids: list[list[int]] = []


def read_sample_file(path: Path) -> list[QuestionSamples]:
    try:
        return [QuestionSamples.model_validate_json(line) for line in path.read_bytes().splitlines()]
    except ValidationError:
        raise damaged_samples(path) from None


def damaged_samples(path: Path) -> InputError:
    return InputError(f"{path} is damaged; delete it, and it will be sampled again")


class Conditions(BaseModel):
    """How a model was put to the test. Figures from different conditions cannot be compared."""

    model_config = ConfigDict(frozen=True)

    prompts: str
    """A digest of the questions, their golds and their wording. It is the same for every model and seed."""
    grader: str
    temperature: float
    top_p: float
    top_k: int | None
    kv_dtype: str
    """`auto` for the model's own type, or `fp8`."""


class Producer(BaseModel):
    """The weights that wrote a result's samples, and the engine that ran them."""

    model: str
    step: int | None = None
    """The training step of the weights. None if no run made them, or if format 1 left it unknown."""
    weights: str | None = None
    """Their fingerprint."""
    dtype: str | None = None
    engine: str | None = None
    levers: list[str] = []
    """The departures from stock decoding that the engine was allowed."""
    seed: int | None = None


class Result(Producer):
    KIND: ClassVar[str]
    benchmark: str
    questions: int
    partial: bool = False
    """`evaluation.questions` was set, so the benchmark may have more."""
    samples: int = 0
    """For each question."""
    cap: int = 0
    conditions: Conditions | None = None
    sample_files: list[str]
    """Relative to the output folder."""

    @model_validator(mode="after")
    def _step_in_format_1(self) -> Self:
        if self.step is None and (named := re.search(r" at step (\d+)$", self.model)):
            self.step = int(named[1])
        return self

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        """The results of this kind that lie directly in `folder`: in an output folder, one for each benchmark."""
        return [cls._read(path) for path in sorted(folder.glob(f"*.{cls.KIND}.json"))]

    def read_samples(self, folder: Path) -> list[QuestionSamples]:
        """The lines of the sample files, given the output folder."""
        lines = []
        for name in self.sample_files:
            lines += read_sample_file(folder / name)
        return lines

    def as_metrics(self) -> dict[str, Any]:
        """The fields as plain values, with the conditions among them. An estimate `x` is `x`, `x_low` and `x_high`."""
        metrics = self.model_dump()
        conditions = metrics.pop("conditions") or {}
        for name, value in self:
            if isinstance(value, Estimate):
                metrics |= value.as_metrics(name)
        return metrics | conditions

    def save(self, folder: Path) -> Path:
        """File the result without losing any other, and return its path.

        It takes its benchmark's name, unless a fuller result of the same weights has that.
        """
        path = folder / f"{self.benchmark}.{self.KIND}.json"
        text = self.model_dump_json(indent=1)
        try:
            filed = self._read(path) if path.exists() else self
        except InputError:  # it is damaged, and writing it again is the remedy
            filed = self
        if filed.weights in (None, self.weights) and self._is_quicker_than(filed):
            return self._set_aside(folder, text)
        if filed != self:
            self._set_aside(folder, path.read_text(encoding="utf-8"))
        replace_text(path, text)
        return path

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} is damaged; run the command that wrote it again") from error

    def _is_quicker_than(self, other: Self) -> bool:
        if self.questions != other.questions:
            return self.partial and self.questions < other.questions
        return (self.samples, self.cap) < (other.samples, other.cap)

    def _set_aside(self, folder: Path, text: str) -> Path:
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        path = folder / OTHERS / f"{self.benchmark}.{digest}.{self.KIND}.json"
        path.parent.mkdir(exist_ok=True)
        replace_text(path, text)
        return path


class Evaluation(Result):
    """avg@k on one benchmark. Accuracies and rates are fractions."""

    KIND = "eval"
    accuracy: Estimate
    short_cap: int
    short_accuracy: Estimate
    """With every sample that is longer than `short_cap` counted as wrong."""
    score: float | None = None
    """The mean reward, which for the built-in graders is the accuracy."""
    pass_at: dict[int, float]
    mean_length: float
    truncation_rate: float
    exhausted: int = 0
    """Samples that are wrong because their answer ran into the grader's time or memory limit."""
    trained_questions: int | None = None
    """How many of the questions the model's run had drawn for training by its step. None if that is unknown."""

    @property
    def basis(self) -> Hashable:
        """Equal for two evaluations exactly when their `short_accuracy` may be pooled or compared."""
        return self.benchmark, self.questions, self.samples, self.short_cap, self.conditions


class Cut(BaseModel):
    """Accuracy from the prefixes of right outputs and of wrong ones."""

    right: Estimate
    wrong: Estimate
    gap: Estimate


class LockIn(Result):
    """The lock-in, recovery and sweep probes. `questions` counts those with a right and a wrong output."""

    KIND = "lock-in"
    eta: float
    unprompted: Estimate
    """Accuracy with no prefix."""
    cuts: dict[float, Cut]
    """By η."""
    recovery: dict[str, Estimate]
    """For each word, the accuracy that it adds to the wrong outputs' prefixes."""


class Transfer(Result):
    """The finisher continues the prefixes of `model`, the opener."""

    KIND = "transfer"
    eta: float
    finisher: str
    finisher_step: int | None = None
    finisher_weights: str | None = None
    opener_alone: Estimate
    finisher_alone: Estimate
    together: Estimate
    gain: Estimate
    """Over the finisher alone."""
