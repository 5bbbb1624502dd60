"""Compares a gold and an answer as mathematics. A comparison may never return, so workers run it."""

import itertools
import logging
import re
from functools import lru_cache

import sympy
from math_verify import ExprExtractionConfig, LatexExtractionConfig, LatexNormalizationConfig, parse

from pppo_megatron.rewards.equality import same_value
from pppo_megatron.rewards.expressions import Reading
from pppo_megatron.rewards.notation import answer_tokens, plain_verdict
from pppo_megatron.rewards.structures import read_value
from pppo_megatron.rewards.tokens import Token, Tokens, spelling, top_level

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off

# math-verify's own removal of units would read "2t" as 2, so it leaves them to us.
_EXTRACTION = [
    LatexExtractionConfig(normalization_config=LatexNormalizationConfig(basic_latex=True, units=False)),
    ExprExtractionConfig(),
]
# A closing remark on the variables' range, matched against the spelling of its tokens.
_QUANTIFIER = re.compile(
    r"""[,;]?\(?(?:
        (?:\\forall|for(?:all|any|every|each|some))(?!.*(?:=|,\d|except|but))   # for all x > 0
      | (?:for|where|with)?[a-zA-Z](?:,[a-zA-Z])*\\in\\mathbb[A-Z](?:\^\+)?\)?$  # , k ∈ Z
      | (?:for|where|with)[^\d=<>]*(?:constant|integer|real|reals|number)s?[a-zA-Z]?\)?$  # where c is a constant
    )""",
    re.X,
)
_cached_value = lru_cache(maxsize=1024)(read_value)


def reply_matches(gold: str, reply: str) -> bool:
    """For a reply with no box and no "Answer:" line: math-verify picks the text, and our rules judge it."""
    found = parse(reply, _EXTRACTION, extraction_mode="first_match", parsing_timeout=None)
    if not found:
        return False
    text = str(found[-1])
    # The text may have lost its percent sign, which the expression keeps.
    if isinstance(found[0], sympy.Basic) and found[0].has(sympy.UnevaluatedExpr) and "%" not in text:
        text += "%"
    return answer_matches(gold, text)


def answer_matches(gold: str, answer: str) -> bool:
    if (verdict := plain_verdict(gold, answer)) is not None:
        return verdict
    gold_tokens, gold_range = _without_quantifiers(answer_tokens(gold))
    tokens, answer_range = _without_quantifiers(answer_tokens(answer))
    if gold_range and answer_range and gold_range != answer_range:
        return False
    try:
        return any(
            same_value(_cached_value(gold_tokens, reading), _cached_value(tokens, reading))
            for reading in _readings(gold_tokens, tokens)
        )
    except MemoryError:
        raise
    except Exception:
        return False  # sympy raises all kinds on what has no value, such as the sum of a matrix and a number


def _without_quantifiers(tokens: Tokens) -> tuple[Tokens, set[str]]:
    """The tokens without remarks such as "for all x ∈ ℝ", and the number sets and bounds that those name."""
    kept: list[Token] = []
    limits = set()
    for _, group in itertools.groupby(tokens, key=lambda token: token.text == "or"):
        alternative = list(group)
        end = _start_of_quantifier(alternative)
        kept += alternative[:end]
        for token in alternative[end:]:
            if token.kind == "number" or token.text.startswith(r"\mathbb"):
                limits.add(token.text)
    return tuple(kept), limits


def _start_of_quantifier(tokens: Tokens) -> int:
    for index, token in top_level(tokens):
        opens_remark = token.text in (",", ";", "(", r"\forall", "for", "where", "with")
        if index and opens_remark and _QUANTIFIER.match(spelling(tokens[index:])):
            return index
    return len(tokens)


def _readings(gold: Tokens, answer: Tokens) -> list[Reading]:
    """A notation with two meanings is tried with both, where only one of the two texts uses it."""
    gold_texts = {token.text for token in gold}
    texts = {token.text for token in answer}
    percents = [True, False] if ("%" in gold_texts) != ("%" in texts) else [True]
    logs = [False, True] if r"\log" in gold_texts | texts else [False]
    return [Reading(percent, log) for percent, log in itertools.product(percents, logs)]
