"""Multiple-choice questions: a row's options as a lettered list, and its gold as a letter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from pppo_megatron.data.cells import as_text, digest, unquoted_list
from pppo_megatron.errors import InputError

INSTRUCTION = "Answer with the letter of the right choice."
_LETTER = re.compile(r"\(?([A-Za-z])(?:\s?[).:](?:\s.*)?)?")


@dataclass(frozen=True)
class Options:
    """The options of one question."""

    texts: list[str]
    labels: list[str]
    """The set's own name for each, such as `1` or `A`. Empty if it gives none."""
    written: str = ""
    """All of them in one text, where the set has lettered them itself."""

    @property
    def listing(self) -> str:
        lines = [f"({letter}) {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False)]
        return self.written or "\n".join(lines)

    def after(self, question: str) -> str:
        return f"{question}\n\n{self.listing}\n\n{INSTRUCTION}"


def read_options(cells: Sequence[Any]) -> Options | None:
    """From one cell that holds them all, or from a cell for each. None if the row has none."""
    cell = unquoted_list(cells[0]) if len(cells) == 1 else list(cells)
    match cell:
        case {"label": list(labels), "text": list(texts)}:
            pass
        case [{"label": _, "text": _}, *_] if all(isinstance(option, dict) for option in cell):
            labels = [option.get("label") for option in cell]
            texts = [option.get("text") for option in cell]
        case dict() if all(len(label) == 1 for label in cell):
            labels = sorted(label for label in cell if cell[label] is not None)
            texts = [cell[label] for label in labels]
        case list():
            labels = []
            texts = cell
        case _:
            return Options([], [], as_text(cell)) if as_text(cell) else None

    texts = [as_text(text) for text in texts]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) > len(ascii_uppercase):
        raise InputError(f"it has {len(texts)} options, which is more than there are letters.")
    return Options(_without_letters(texts), [as_text(label) for label in labels]) if texts else None


def _without_letters(texts: list[str]) -> list[str]:
    """`A) 21` and `B) 23` are `21` and `23`."""
    bare = []
    for letter, text in zip(ascii_uppercase, texts, strict=False):
        lettered = re.match(rf"\(?{letter}\s?[).:]\s*(?=\S)", text, re.IGNORECASE)
        if not lettered:
            return texts
        bare.append(text[lettered.end() :])
    return bare


def gold_letters(questions: Sequence[tuple[Options, str]]) -> list[str] | None:
    """The letter of each question's gold, or None if the golds can be read in no way or in more than one.

    A set names its golds in one way: by letter or label, by the option's text, or by its place from 0 or from 1.
    The way is the one that fits every row, and failing that the one that fits most. A row that it misses gets "".
    """
    readings = []
    for way in (_by_label, _by_text, _from_zero, _from_one):
        readings.append([way(options, gold) for options, gold in questions])
    fewest_misses = min(letters.count("") for letters in readings)
    if fewest_misses > len(questions) / 2:
        return None
    best = [letters for letters in readings if letters.count("") == fewest_misses]
    labels_fit = best[0] is readings[0]
    if labels_fit or all(letters == best[0] for letters in best):
        return best[0]
    return None


def golds_are_values(questions: Sequence[tuple[Options, str]]) -> bool:
    """Whether the golds are the right options themselves, and not their letters or places."""
    if any(_by_label(options, gold) for options, gold in questions):
        return False
    return all(options.written or _by_text(options, gold) for options, gold in questions)


def _letter_at(options: Options, place: int) -> str:
    return ascii_uppercase[place] if 0 <= place < len(options.texts) else ""


def _by_label(options: Options, gold: str) -> str:
    if gold in options.labels:
        return _letter_at(options, options.labels.index(gold))
    letter = _LETTER.fullmatch(gold)
    if not letter:
        return ""
    if options.written:
        return letter[1].upper()
    return _letter_at(options, ascii_uppercase.index(letter[1].upper()))


def _by_text(options: Options, gold: str) -> str:
    return _letter_at(options, options.texts.index(gold)) if options.texts.count(gold) == 1 else ""


def _from_zero(options: Options, gold: str) -> str:
    return _letter_at(options, int(gold)) if re.fullmatch(r"\d\d?", gold) else ""


def _from_one(options: Options, gold: str) -> str:
    return _letter_at(options, int(gold) - 1) if re.fullmatch(r"\d\d?", gold) else ""


def shuffled_options(question: str, right: str, wrong: Sequence[str], seed: int) -> Options:
    """For a set that keeps the right option apart from the wrong ones, as GPQA does."""
    texts = sorted({right, *wrong} - {""}, key=lambda text: digest(f"{seed}:{question}{text}"))
    return Options(texts, [])
