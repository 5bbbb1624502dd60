"""Mathematical equality, on math-verify. Only workers import this: a comparison may never return."""

import logging
import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from pppo_megatron.rewards.notation import normalize, plain_verdict

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off

# math-verify's unit rule would read "2t" as 2; `normalize` has removed the units already.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(malformed_operators=True, nits=True, boxed="none")
)
_DECIMAL = re.compile(r"\d*\.\d+(?:[eE][-+]?\d{1,3})?|\d+[eE][-+]\d{1,3}")
_ROUNDED_DIGITS = 6
_HUGE = 10**6


def reply_matches(gold: str, reply: str) -> bool:
    """For a reply with no box and no "Answer:" line."""
    found = parse(reply, extraction_mode="first_match", parsing_timeout=None)
    if not found:
        return False
    # The text goes through our own rules. It has lost its percent sign, which the expression keeps.
    percent = isinstance(found[0], sympy.Basic) and found[0].has(sympy.UnevaluatedExpr)
    return answer_matches(gold, str(found[-1]).rstrip("\\%") + "%" * percent)


def answer_matches(gold: str, answer: str) -> bool:
    if (verdict := plain_verdict(gold, answer)) is not None:
        return verdict
    gold, answer = normalize(gold)[0], normalize(answer)[0]
    # 35% stands for 35 where the question asks what percent, and otherwise for 0.35.
    readings = ["", r"\cdot\frac{1}{100}"] if ("%" in gold) != ("%" in answer) else [""]
    return any(_equal(gold.replace("%", sign), answer.replace("%", sign)) for sign in readings)


def _equal(gold_text: str, answer_text: str) -> bool:
    gold, answer = _parse(gold_text), _parse(answer_text)
    if gold is None or answer is None:
        return False
    with suppress(Exception):  # sympy raises all kinds on odd input; math-verify then decides alone
        if _is_huge(gold) or _is_huge(answer):
            return bool(gold == answer)
        if isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr):
            gold, answer = _with_imaginary_unit(gold), _with_imaginary_unit(answer)
        if _differ(_value(gold), _value(answer)):
            return _rounds_to(_value(gold), answer_text) or _rounds_to(_value(answer), gold_text)
    return bool(
        verify(gold, answer, numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=None)
    )


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """Decimals become fractions first, because math-verify compares floats to six places only."""
    exact = _DECIMAL.sub(lambda m: r"\frac{{{}}}{{{}}}".format(*Decimal(m[0]).as_integer_ratio()), text)
    found = parse(f"$${exact}$$", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _with_imaginary_unit(expression: Any) -> Any:
    """The parser reads i as a variable."""
    return expression.subs({symbol: sympy.I for symbol in expression.free_symbols if symbol.name == "i"})


def _value(expression: Any) -> Any:
    """The 6 of `x = 6`."""
    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol and expression.rhs.is_number:
        return expression.rhs
    return expression


def _is_huge(expression: Any) -> bool:
    """Finds towers and vast factorials from the leaves up, so that none is ever evaluated."""
    for node in sympy.postorder_traversal(expression):
        if isinstance(node, sympy.Pow | sympy.exp | sympy.factorial) and node.args[0] not in (0, 1, -1):
            size = node.args[-1]
            if size.is_number and size.is_finite is not False and abs(size.evalf()) > _HUGE:
                return True
    return False


def _differ(gold: Any, answer: Any) -> bool:
    """Proves two expressions unequal at one point. This is quick, and holds however small the gap."""
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (gold, answer)):
        return False
    gap = gold - answer
    # A name, not a symbol: math-verify makes a symbol real or complex by what stands near it.
    names = sorted({symbol.name for symbol in gap.free_symbols})
    point = {symbol: sympy.Rational(17 + 6 * names.index(symbol.name), 13) for symbol in gap.free_symbols}
    size = abs(gap.subs(point).doit().evalf(15, strict=True))
    return bool(size.is_Float and size > 0)


def _rounds_to(value: Any, text: str) -> bool:
    """A value with no finite decimal form may be given correctly rounded, to enough digits."""
    decimal = re.fullmatch(r"(?:\w ?= ?)?(-?\d*\.(\d+))", text)
    if not decimal or not value.is_number or len(Decimal(decimal[1]).as_tuple().digits) < _ROUNDED_DIGITS:
        return False
    value = value.doit()
    if value.is_Rational and 10 ** value.q.bit_length() % value.q == 0:
        return False
    return bool(abs(value - sympy.Rational(decimal[1])) * 2 * 10 ** len(decimal[2]) < 1)
