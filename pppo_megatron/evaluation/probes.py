"""The Beginning Lock-in Effect (Fig. 1b, 2a and 2b), and the transfer of prefixes to another model (Fig. 5)."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from pppo_megatron.config import ProbeConfig
from pppo_megatron.data.problem import Prompt
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.evaluation.evaluation import Subject
from pppo_megatron.evaluation.results import Cut, LockIn, Transfer
from pppo_megatron.evaluation.samples import Record, SavedSampler
from pppo_megatron.evaluation.statistics import accuracy, difference
from pppo_megatron.evaluation.tables import lock_in_tables, transfer_table
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.model.source import ModelSource
from pppo_megatron.world import World

log = logging.getLogger(__name__)

Openings = list[list[list[int]]]
"""For each question, the ids of its prefixes."""


def probe_model(world: World, config: ProbeConfig) -> None:
    subject = Subject(config.model.path, config, world)
    if path := config.probe.finisher:
        results: list = list(transfers(subject, Subject(path, config, world), config))
        tables = [transfer_table(results)]
    else:
        words = {word: _word_ids(word, subject.source) for word in config.probe.words}
        with subject.running() as saved:
            results = [r for name in subject.prompts if (r := lock_in(saved, subject, name, words, config))]
        if not results:
            raise RunError("there is nothing to probe: use other questions, or raise evaluation.samples")
        tables = lock_in_tables(results)
    if world.leads:
        print(*(table.markdown() for table in tables), sep="\n")
        log.info("samples and results are in %s", config.output_dir)


def lock_in(
    saved: SavedSampler, subject: Subject, name: str, words: dict[str, list[int]], config: ProbeConfig
) -> LockIn | None:
    """On the questions that were answered both rightly and wrongly, so that difficulty cannot pose as lock-in."""
    settings, cap = config.probe, subject.cap
    records = saved.sample(f"{name}-outputs", subject.prompts[name], config.evaluation.samples, cap, ids=True)
    mixed = [
        (p, r) for p, r in zip(subject.prompts[name], records, strict=True) if len(set(r["correct"])) > 1
    ]
    log.info("%s: %d of %d questions have a right and a wrong output", name, len(mixed), len(records))
    if not mixed:
        saved.take_files()
        return None
    prompts = [prompt for prompt, _ in mixed]

    def grades(right: bool, eta: float, word: str | None = None) -> list[list[bool]]:
        ending = words[word] if word else []
        openings = [[p + ending for p in _prefixes(r, eta, settings.outputs, right)] for _, r in mixed]
        label = f"{name}-{'right' if right else 'wrong'}-{eta}" + (
            f"-word{list(words).index(word)}" if word else ""
        )
        return _finish(saved, label, prompts, openings, settings.continuations, cap)

    # Fresh samples: those that chose the questions are known to be neither all right nor all wrong.
    unprompted = _finish(
        saved, f"{name}-unprompted", prompts, [[[]]] * len(prompts), config.evaluation.samples, cap
    )
    cuts = {eta: (grades(True, eta), grades(False, eta)) for eta in sorted({settings.eta, *settings.sweep})}
    result = LockIn(
        model=config.model.path,
        benchmark=name,
        questions=len(prompts),
        eta=settings.eta,
        unprompted=accuracy(unprompted),
        cuts={
            e: Cut(right=accuracy(r), wrong=accuracy(w), gap=difference(r, w)) for e, (r, w) in cuts.items()
        },
        recovery={w: difference(grades(False, settings.eta, w), cuts[settings.eta][1]) for w in words},
        sample_files=saved.take_files(),
    )
    if subject.world.leads:
        result.save(saved.folder)
    return result


def transfers(opener: Subject, finisher: Subject, config: ProbeConfig) -> Iterator[Transfer]:
    """The two models run one after the other. Prefixes are cut from outputs whatever their grade."""
    settings, written = config.probe, {}
    with opener.running() as saved:
        for name, prompts in opener.prompts.items():
            records = saved.sample(f"{name}-opener", prompts, settings.outputs, opener.cap, ids=True)
            by_id = {
                prompt.problem.id: (prompt, record) for prompt, record in zip(prompts, records, strict=True)
            }
            written[name] = by_id, saved.take_files()
    with finisher.running() as saved:
        for name, (by_id, files) in written.items():
            prompts = [prompt for prompt in finisher.prompts[name] if prompt.problem.id in by_id]
            theirs = [by_id[prompt.problem.id] for prompt in prompts]
            openings = [
                [
                    translate(prefix, opener.source, their_prompt, finisher.source, prompt)
                    for prefix in _prefixes(record, settings.eta, settings.outputs)
                ]
                for prompt, (their_prompt, record) in zip(prompts, theirs, strict=True)
            ]
            count, cap = settings.continuations, finisher.cap
            alone = _finish(
                saved, f"{name}-alone", prompts, [[[]]] * len(prompts), settings.outputs * count, cap
            )
            together = _finish(saved, f"{name}-together", prompts, openings, count, cap)
            result = Transfer(
                model=config.model.path,
                benchmark=name,
                questions=len(prompts),
                sample_files=files + saved.take_files(),
                eta=settings.eta,
                finisher=str(settings.finisher),
                opener_alone=accuracy([record["correct"] for _, record in theirs]),
                finisher_alone=accuracy(alone),
                together=accuracy(together),
                gain=difference(together, alone),
            )
            if finisher.world.leads:
                result.save(saved.folder)
            yield result


def translate(
    ids: list[int], opener: ModelSource, asked: Prompt, finisher: ModelSource, asks: Prompt
) -> list[int]:
    """A prefix in the finisher's tokens. Only a model that knows `<think>` can be expected to close it."""
    vocabulary = finisher.tokenizer.get_added_vocab()
    same_tokens = len(opener.tokenizer) == len(finisher.tokenizer) and all(
        opener.tokenizer.convert_ids_to_tokens(i) == finisher.tokenizer.convert_ids_to_tokens(i) for i in ids
    )
    if same_tokens and asked.opens_thinking == asks.opens_thinking:
        return ids
    text = "<think>\n" * asked.opens_thinking + opener.decode(ids).rstrip("\ufffd")  # half of a character
    if asks.opens_thinking or "<think>" not in vocabulary:
        text = text.removeprefix("<think>").lstrip("\n")
    return finisher.tokenizer.encode(text, add_special_tokens=False)


def _prefixes(record: Record, eta: float, most: int, right: bool | None = None) -> list[list[int]]:
    outputs = (
        ids for ids, grade in zip(record["ids"], record["correct"], strict=True) if right in (None, grade)
    )
    return [ids[: prefix_length(eta, len(ids))] for ids in islice(outputs, most)]


def _finish(
    saved: SavedSampler, label: str, prompts: list[Prompt], openings: Openings, count: int, cap: int
) -> list[list[bool]]:
    """For each question, the grades of `count` continuations from each of its openings."""
    opened = [
        replace(p, opening=ids[: cap - 1]) for p, mine in zip(prompts, openings, strict=True) for ids in mine
    ]
    records = iter(saved.sample(label, opened, count, cap))
    return [
        [grade for record in islice(records, len(mine)) for grade in record["correct"]] for mine in openings
    ]


def _word_ids(word: str, model: ModelSource) -> list[int]:
    ids = model.tokenizer.encode(f" {word}", add_special_tokens=False)
    if model.tokenizer.unk_token_id in ids:
        raise InputError(f"the model's tokenizer cannot spell {word!r}; change probe.words, or set it to []")
    return ids
