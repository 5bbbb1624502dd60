"""The Beginning Lock-in Effect (Fig. 1b, 2a and 2b), and the transfer of prefixes to another model (Fig. 5)."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from pppo_megatron.config import ProbeConfig
from pppo_megatron.data.problem import Prompt
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.evaluation.evaluation import engine_ranks, file_result
from pppo_megatron.evaluation.results import Cut, LockIn, QuestionSamples, Result, Transfer
from pppo_megatron.evaluation.samples import SavedSampler
from pppo_megatron.evaluation.settings import ProbeSettings
from pppo_megatron.evaluation.statistics import Grades, accuracy, difference
from pppo_megatron.evaluation.subject import Subject
from pppo_megatron.evaluation.tables import lock_in_tables, transfer_table
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.model.source import ModelSource
from pppo_megatron.ranks import run_ranks
from pppo_megatron.world import World

log = logging.getLogger(__name__)

type Openings = list[list[list[int]]]
"""For each question, the ids of each of its prefixes."""


def probe_on_this_machine(config: ProbeConfig) -> Sequence[Result]:
    """Start the ranks that the engine needs, or join those of torchrun, and probe on them."""
    return run_ranks(lambda: engine_ranks(config), probe_model, config)


def probe_model(world: World, config: ProbeConfig) -> Sequence[Result]:
    """One rank's part of `pppo probe`."""
    settings = config.probe
    results: Sequence[Result]
    with ExitStack() as stack:
        subject = Subject(config.model.path, config, world, stack)
        if settings.finisher:
            # Both models get the opener's wording and grader, or their figures could not be compared.
            finisher = Subject(settings.finisher, subject.config, world, stack, subject.problems)
            results = transfers(subject, finisher, settings)
            tables = [transfer_table(results)]
        else:
            results = lock_ins(subject, settings)
            tables = lock_in_tables(results)
    if world.leads:
        print(*(table.markdown() for table in tables), sep="\n")
        log.info("samples and results are in %s", config.output_dir)
    return results


def lock_ins(subject: Subject, settings: ProbeSettings) -> list[LockIn]:
    """One result for each benchmark that has a question to probe."""
    words = {word: _word_ids(word, subject.source) for word in settings.words}
    results = []
    with subject.running() as saved:
        for name, prompts in subject.prompts.items():
            result = _lock_in(saved, name, prompts, subject.cap, words, settings)
            if result:
                results.append(result)
                if subject.world.leads:
                    file_result(result, saved.folder)
    if not results:
        raise RunError("there is nothing to probe: use other questions, or raise evaluation.samples")
    return results


def _lock_in(
    saved: SavedSampler,
    name: str,
    all_prompts: list[Prompt],
    cap: int,
    words: dict[str, list[int]],
    settings: ProbeSettings,
) -> LockIn | None:
    """On the questions that were answered both rightly and wrongly, so that difficulty cannot pose as lock-in."""
    count = saved.config.evaluation.samples
    sampled = saved.sample(f"{name}-outputs", all_prompts, count, cap, ids=True)
    prompts = []
    questions = []
    for prompt, question in zip(all_prompts, sampled, strict=True):
        if any(question.correct) and not all(question.correct):
            prompts.append(prompt)
            questions.append(question)
    log.info("%s: %d of %d questions have a right and a wrong output", name, len(prompts), len(all_prompts))
    if not prompts:
        saved.take_files()
        return None

    def continued(label: str, eta: float, right: bool, ending: list[int]) -> Grades:
        openings = []
        for question in questions:
            openings.append([ids + ending for ids in _prefixes(question, eta, settings.outputs, right)])
        return _finish(saved, f"{name}-{label}", prompts, openings, settings.continuations, cap)

    # Fresh samples: those that chose the questions are known to be neither all right nor all wrong.
    unprompted = _grades(saved.sample(f"{name}-unprompted", prompts, count, cap))
    cuts = {}
    from_wrong = {}
    for eta in sorted({settings.eta, *settings.sweep}):
        right = continued(f"right-{eta}", eta, right=True, ending=[])
        wrong = continued(f"wrong-{eta}", eta, right=False, ending=[])
        cuts[eta] = Cut(right=accuracy(right), wrong=accuracy(wrong), gap=difference(right, wrong))
        from_wrong[eta] = wrong
    recovery = {}
    for number, (word, ids) in enumerate(words.items()):
        with_word = continued(f"wrong-{settings.eta}-word{number}", settings.eta, right=False, ending=ids)
        recovery[word] = difference(with_word, from_wrong[settings.eta])
    return LockIn(
        **saved.describe(name, prompts, count, cap),
        eta=settings.eta,
        unprompted=accuracy(unprompted),
        cuts=cuts,
        recovery=recovery,
    )


@dataclass(frozen=True)
class _Opened:
    """The opener's outputs on one benchmark."""

    by_id: dict[str, tuple[Prompt, QuestionSamples]]
    description: dict[str, Any]


def transfers(opener: Subject, finisher: Subject, settings: ProbeSettings) -> list[Transfer]:
    """The two models run one after the other. Prefixes are cut from outputs whatever their grade."""
    opened = {}
    with opener.running() as saved:
        for name, prompts in opener.prompts.items():
            questions = saved.sample(f"{name}-opener", prompts, settings.outputs, opener.cap, ids=True)
            by_id = {p.problem.id: (p, question) for p, question in zip(prompts, questions, strict=True)}
            opened[name] = _Opened(by_id, saved.describe(name, prompts, settings.outputs, opener.cap))
    results = []
    with finisher.running() as saved:
        for name, outputs in opened.items():
            results.append(_transfer(saved, name, outputs, opener, finisher, settings))
            if finisher.world.leads:
                file_result(results[-1], saved.folder)
    return results


def _transfer(
    saved: SavedSampler,
    name: str,
    opened: _Opened,
    opener: Subject,
    finisher: Subject,
    settings: ProbeSettings,
) -> Transfer:
    prompts = [prompt for prompt in finisher.prompts[name] if prompt.problem.id in opened.by_id]
    openings = []
    opener_grades = []
    for prompt in prompts:
        asked, question = opened.by_id[prompt.problem.id]
        prefixes = _prefixes(question, settings.eta, settings.outputs)
        openings.append([translate(ids, opener.source, asked, finisher.source, prompt) for ids in prefixes])
        opener_grades.append(question.correct)

    count = settings.continuations
    alone = _grades(saved.sample(f"{name}-alone", prompts, settings.outputs * count, finisher.cap))
    together = _finish(saved, f"{name}-together", prompts, openings, count, finisher.cap)
    files = opened.description["sample_files"] + saved.take_files()
    description: dict[str, Any] = opened.description | {"questions": len(prompts), "sample_files": files}
    return Transfer(
        **description,
        eta=settings.eta,
        finisher=saved.producer.model,
        finisher_step=saved.producer.step,
        finisher_weights=saved.producer.weights,
        opener_alone=accuracy(opener_grades),
        finisher_alone=accuracy(alone),
        together=accuracy(together),
        gain=difference(together, alone),
    )


def translate(
    ids: list[int], opener: ModelSource, opener_prompt: Prompt, finisher: ModelSource, finisher_prompt: Prompt
) -> list[int]:
    """A prefix in the finisher's tokens. Only a model that knows `<think>` can be expected to close it."""
    same_tokens = len(opener.tokenizer) == len(finisher.tokenizer) and (
        opener.tokenizer.convert_ids_to_tokens(ids) == finisher.tokenizer.convert_ids_to_tokens(ids)
    )
    if same_tokens and opener_prompt.opens_thinking == finisher_prompt.opens_thinking:
        return ids
    text = opener.decode(ids).rstrip("\ufffd")  # the cut may have split a character
    if opener_prompt.opens_thinking:
        text = f"<think>\n{text}"
    if finisher_prompt.opens_thinking or "<think>" not in finisher.tokenizer.get_added_vocab():
        text = text.removeprefix("<think>").lstrip("\n")
    return finisher.tokenizer.encode(text, add_special_tokens=False)


def _prefixes(question: QuestionSamples, eta: float, most: int, right: bool | None = None) -> list[list[int]]:
    """Those of the question's first `most` outputs: the right ones, the wrong ones or, by default, any."""
    graded = zip(question.ids, question.correct, strict=True)
    outputs = [ids for ids, correct in graded if right is None or correct == right]
    return [ids[: prefix_length(eta, len(ids))] for ids in outputs[:most]]


def _finish(
    saved: SavedSampler, label: str, prompts: list[Prompt], openings: Openings, count: int, cap: int
) -> Grades:
    """For each question, the grades of `count` continuations from each of its openings."""
    opened = []
    for prompt, prefixes in zip(prompts, openings, strict=True):
        opened += [replace(prompt, opening=ids[: cap - 1]) for ids in prefixes]
    by_opening = iter(_grades(saved.sample(label, opened, count, cap)))
    return [list(chain.from_iterable(islice(by_opening, len(prefixes)))) for prefixes in openings]


def _grades(questions: list[QuestionSamples]) -> Grades:
    return [question.correct for question in questions]


def _word_ids(word: str, model: ModelSource) -> list[int]:
    ids = model.tokenizer.encode(f" {word}", add_special_tokens=False)
    if model.tokenizer.unk_token_id in ids:
        raise InputError(f"the model's tokenizer cannot spell {word!r}; change probe.words, or set it to []")
    return ids
