"""A run's stored samples as text, for `pppo show` and for the report's viewer."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pppo_megatron.data.problem import Problem
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import as_in_format_1
from pppo_megatron.errors import InputError
from pppo_megatron.rewards.pool import extracted_answer
from pppo_megatron.training.folder import RunFolder

log = logging.getLogger(__name__)

Record = dict[str, Any]
Decode = Callable[[list[int]], str]


@dataclass(frozen=True, kw_only=True)
class ShownContinuation:
    length: int
    score: float
    correct: bool
    truncated: bool
    timed_out: bool
    text: str | None = None
    """None where the run did not keep its tokens."""
    answer: str | None = None
    """What the built-in grader reads as its answer. None with a user's verifier, or if it states none."""

    @property
    def outcome(self) -> str:
        if self.correct:
            return "right"
        if self.timed_out:
            return "timed out"
        return "cut off" if self.truncated else "wrong"


@dataclass(frozen=True, kw_only=True)
class ShownOutput(ShownContinuation):
    """Its `text` is what follows the prefix."""

    index: int
    prefix_length: int
    prefix: str | None
    reward: float
    advantage: float
    continuations: list[ShownContinuation]


@dataclass(frozen=True)
class ShownQuestion:
    question_id: str
    question: str
    gold: str | None
    kept: bool
    outputs: list[ShownOutput] = field(default_factory=list)


def read_samples(
    folder: RunFolder, step: int | None, validation: bool = False
) -> tuple[int, list[ShownQuestion]]:
    """A step's samples, or a validation's, with that step. By default, the latest."""
    config, files = folder.read_settings(), folder.sampled_steps(validation)
    kind = "validation samples" if validation else "samples"
    if not files:
        raise InputError(f"the run in {folder.path} has stored no {kind}")
    if step is None:
        step = max(files)
    if step not in files:
        steps = ", ".join(map(str, files)) if len(files) <= 12 else f"{min(files)} to {max(files)}"
        raise InputError(f"the run in {folder.path} has {kind} of steps {steps}, and not of step {step}")
    decode = _decoder(folder, config.model.path)
    try:
        records = [json.loads(line) for line in files[step].read_bytes().splitlines()]
        if records and "index" not in records[0]:
            records = _from_format_1(records, folder, decode)
        return step, _questions(records, decode, built_in_grader=not config.grading.user_verifier)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise InputError(f"{files[step]} is damaged: {error!r}") from None


def _decoder(folder: RunFolder, model: str) -> Decode:
    """Format 1 kept a tokenizer only beside its weights."""
    beside_weights = [*folder.path.glob("hf*/tokenizer.json"), *folder.checkpoints.glob("*/tokenizer.json")]
    for path in (folder.tokenizer, *beside_weights, Path(model, "tokenizer.json").expanduser()):
        if path.is_file():
            tokenizer = Tokenizer.from_file(str(path))
            return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
    raise InputError(f"the run in {folder.path} holds no tokenizer.json with which to read its samples")


def _from_format_1(records: list[Record], folder: RunFolder, decode: Decode) -> list[Record]:
    """Those lines had no question or gold, which are looked up in the training set if it is still on this disk."""
    config, problems = folder.read_settings(), {}
    if all(os.path.exists(os.path.expanduser(source)) for source in config.data.sources):
        try:
            problems = {
                p.id: p for p in read_problems(as_in_format_1(config.data), config.seed, need_golds=False)
            }
        except InputError as error:
            log.warning("golds are not shown: %s", error)
    for number, record in enumerate(records):
        record |= {"index": number % config.algorithm.outputs, "length": len(record["output_ids"])}
        if problem := problems.get(record["question_id"]):
            record |= {
                "question": problem.question,
                "gold": problem.answer,
                "answer_type": problem.answer_type,
            }
        else:
            record |= {"question": decode(record["prompt_ids"]), "gold": None, "answer_type": "math"}
    return records


def _questions(records: list[Record], decode: Decode, built_in_grader: bool) -> list[ShownQuestion]:
    questions: list[ShownQuestion] = []
    problem = None
    for record in records:
        if record["index"] == 0:
            questions.append(
                ShownQuestion(record["question_id"], record["question"], record["gold"], record["kept"])
            )
            if built_in_grader:
                problem = Problem("", record["question"], record["gold"] or "", record["answer_type"])
        questions[-1].outputs.append(_output(record, decode, problem))
    return questions


def _output(record: Record, decode: Decode, problem: Problem | None) -> ShownOutput:
    """With no `problem`, no answer is extracted."""
    ids, cut = record["output_ids"], record["prefix_length"]
    prefix = decode(ids[:cut]).rstrip("\ufffd") if ids else None  # a character may straddle the cut

    def shown(response: Record, rest: list[int] | None) -> dict[str, Any]:
        fields = {
            "length": response["length"],
            "score": float(response["score"] if "score" in response else response["correct"]),
            "correct": response["correct"],
            "truncated": response.get("truncated", False),
            "timed_out": response.get("timed_out", False),
        }
        if rest is None or prefix is None:
            return fields
        whole = ids[:cut] + rest
        fields["text"] = decode(whole)[len(prefix) :]
        if problem and not fields["truncated"]:
            opening = "<think>" if decode(record["prompt_ids"][-4:]).rstrip().endswith("<think>") else ""
            fields["answer"] = extracted_answer(problem, opening + decode(whole[:-1]))
        return fields

    return ShownOutput(
        **shown(record, ids[cut:] if ids else None),
        index=record["index"],
        prefix_length=cut,
        prefix=prefix,
        reward=record["reward"],
        advantage=record["advantage"],
        continuations=[ShownContinuation(**shown(c, c.get("ids"))) for c in record["continuations"]],
    )
