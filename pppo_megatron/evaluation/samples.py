"""Drawing and grading samples for validation, benchmarks and probes, and keeping them on disk."""

import hashlib
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from pppo_megatron.config import Config, EvalConfig
from pppo_megatron.data.problem import Prompt
from pppo_megatron.evaluation.conditions import prompts_digest
from pppo_megatron.evaluation.results import (
    Conditions,
    Producer,
    QuestionSamples,
    damaged_samples,
    read_sample_file,
)
from pppo_megatron.evaluation.settings import EvaluationSettings
from pppo_megatron.rewards.verdict import Verdict, with_lowest_scores
from pppo_megatron.rollout.engine import Engine, Sampling
from pppo_megatron.rollout.sampler import Plan, Sampler, stream_seed
from pppo_megatron.rollout.settings import ValidationSettings
from pppo_megatron.training.folder import replace_text
from pppo_megatron.types import Group


def sampling_plan(settings: EvaluationSettings | ValidationSettings, count: int, cap: int) -> Plan:
    """`count` whole outputs of up to `cap` tokens for each question."""
    return Plan(count, cap, Sampling(settings.temperature, settings.top_p, settings.top_k))


def kv_dtype(engine: Engine) -> str:
    """As the engine really runs: one whose fast path failed its check has gone back to the model's type."""
    return "fp8" if "FP8 KV" in engine.levers else "auto"


def without_texts(group: Group) -> QuestionSamples:
    """A group's grades and lengths, from which all figures are computed."""
    problem = group.prompt.problem
    return QuestionSamples(
        question_id=problem.id,
        question=problem.question,
        gold=problem.answer,
        opening="",
        truncated=[output.truncated for output in group.outputs],
        lengths=[len(output.ids) for output in group.outputs],
        responses=[],
        **_grades([output.verdict for output in group.outputs]),
    )


def _grades(verdicts: list[Verdict]) -> dict[str, Any]:
    return {
        "correct": [verdict.correct for verdict in verdicts],
        "scores": [verdict.score for verdict in verdicts],
        "exhausted": [verdict.exhausted for verdict in verdicts],
    }


@dataclass
class SavedSampler:
    """Keeps samples on disk a batch at a time, and never draws a batch twice. All ranks make the same calls.

    Grades are never reused. A batch that is found on disk is graded again, as the grader may have changed.
    """

    sampler: Sampler
    config: Config | EvalConfig
    folder: Path
    producer: Producer
    grader: str
    """Its description."""
    model_files: object = None
    """Whatever else about a stored model decides its samples."""
    _files: list[str] = field(default_factory=list)

    def sample(
        self, name: str, prompts: list[Prompt], count: int, cap: int, ids: bool = False
    ) -> list[QuestionSamples]:
        """The grades and lengths of `count` samples for each prompt, and their tokens if `ids` is true."""
        world = self.sampler.world
        plan = sampling_plan(self.config.evaluation, count, cap)
        batches = list(batched(prompts, max(1, self.config.evaluation.batch_samples // count)))
        dropped: dict[str, list] = {"responses": []} if ids else {"responses": [], "ids": []}
        questions = []
        for number, batch in enumerate(map(list, batches), 1):
            seed = stream_seed(self.config.seed, name, number)
            file = f"samples/{name}-{number:04}-{self._digest(batch, plan, seed)}.jsonl"
            path = self.folder / file
            groups = None
            if not world.lead(path.exists):
                groups = self.sampler.sample(batch, plan, seed, f"{name} {number}/{len(batches)}")
            questions += self._keep(path, batch, groups, dropped)
            self._files.append(file)
        return questions

    def describe(self, benchmark: str, prompts: list[Prompt], count: int, cap: int) -> dict[str, Any]:
        """The fields that every `Result` has. Its sample files are those used since the last call."""
        settings = self.config.evaluation
        conditions = Conditions(
            prompts=prompts_digest(prompts, self.config.data, self.config.grading),
            grader=self.grader,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            kv_dtype=kv_dtype(self.sampler.engine),
        )
        return self.producer.model_dump() | {
            "benchmark": benchmark,
            "questions": len(prompts),
            "partial": settings.questions is not None,
            "samples": count,
            "cap": cap,
            "conditions": conditions,
            "sample_files": self.take_files(),
        }

    def take_files(self) -> list[str]:
        """The sample files used since the last call."""
        files = self._files
        self._files = []
        return files

    def _digest(self, batch: list[Prompt], plan: Plan, seed: int) -> str:
        """Of all that decides a batch's tokens, so that no file is ever stale. Golds and graders do not."""
        producer = self.producer.model_dump(exclude={"model", "step"})
        tokens = [(prompt.ids, prompt.opening) for prompt in batch]
        facts = (producer, self.model_files, self.sampler.stop, tokens, plan.outputs, plan.max_tokens)
        return hashlib.sha256(repr((facts, plan.sampling, seed)).encode()).hexdigest()[:12]

    def _keep(
        self, path: Path, batch: list[Prompt], groups: list[Group] | None, dropped: dict[str, list]
    ) -> list[QuestionSamples]:
        """Write new `groups`, or grade the file again. The large `dropped` fields reach only the disk."""

        def on_the_leader() -> list[QuestionSamples]:
            lines = [self._line(group) for group in groups] if groups else self._graded_again(path, batch)
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(path, "".join(line.model_dump_json() + "\n" for line in lines))
            return [line.model_copy(update=dropped) for line in lines]

        return self.sampler.world.lead(on_the_leader)

    def _line(self, group: Group) -> QuestionSamples:
        decode = self.sampler.decode
        texts = {
            "grader": self.grader,
            "opening": decode(group.prompt.opening),
            "responses": [decode(output.ids) for output in group.outputs],
            "ids": [output.ids for output in group.outputs],
        }
        return without_texts(group).model_copy(update=texts)

    def _graded_again(self, path: Path, batch: list[Prompt]) -> list[QuestionSamples]:
        lines = read_sample_file(path)
        if len(lines) != len(batch) or any(len(line.ids) != len(line.truncated) for line in lines):
            raise damaged_samples(path)
        pending = []
        for prompt, line in zip(batch, lines, strict=True):
            samples = zip(line.ids, line.truncated, strict=True)
            pending.append([self.sampler.grade(prompt, prompt.opening + ids, cut) for ids, cut in samples])

        graded = []
        for prompt, line, futures in zip(batch, lines, pending, strict=True):
            verdicts = with_lowest_scores([future.result() for future in futures])
            asked = {"question_id": prompt.problem.id, "gold": prompt.problem.answer, "grader": self.grader}
            graded.append(line.model_copy(update=asked | _grades(verdicts)))
        return graded
