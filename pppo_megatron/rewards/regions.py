"""Sets of real numbers, whether written as intervals, as inequalities or in set-builder notation."""

from functools import reduce
from typing import Any

import sympy

from pppo_megatron.rewards.numeric import same_expression
from pppo_megatron.rewards.values import (
    Bracketed,
    Collection,
    Labelled,
    Named,
    Region,
    Relation,
    Scalar,
    Value,
)

REAL_LINE = sympy.Interval(-sympy.oo, sympy.oo)
MIRRORED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le", r"\ne": r"\ne", "=": "="}


def as_region(value: Value) -> Region | None:
    """The real numbers that `value` describes, or None if it is no such set."""
    match value:
        case Region():
            return value
        case Labelled():
            return as_region(value.value)
        case Scalar(expression) if expression.is_real:
            return Region(sympy.FiniteSet(expression))
        case Bracketed(brackets, (Scalar(start), Scalar(end))) if brackets != "<>":
            if not (start.is_extended_real and end.is_extended_real and start < end):
                return None
            return Region(sympy.Interval(start, end, brackets[0] == "(", brackets[1] == ")"))
        case Named(expression=variable) if variable is not None and (region := as_region(value.value)):
            return Region(region.points, variable)
        case Relation():
            return _solutions(value)
        case Collection():
            return _combined(value)
    return None


def same_region(gold: Region, answer: Region) -> bool:
    if None not in (gold.variable, answer.variable) and gold.variable != answer.variable:
        return False
    gold_pieces = _pieces(gold.points)
    pieces = _pieces(answer.points)
    if len(gold_pieces) != len(pieces):
        return False
    for (gold_ends, gold_openness), (ends, openness) in zip(gold_pieces, pieces, strict=True):
        if gold_openness != openness or not all(map(same_expression, gold_ends, ends)):
            return False
    return True


def _pieces(points: Any) -> list[tuple[tuple[Any, Any], tuple[bool, bool]]]:
    """The set's intervals and lone points from left to right, each with its ends and whether they are open."""
    pieces = []
    for part in points.args if points.is_Union else [points]:
        if part.is_Interval:
            pieces.append(((part.start, part.end), (bool(part.left_open), bool(part.right_open))))
        else:
            pieces += [((point, point), (False, False)) for point in part]
    return sorted(pieces, key=lambda piece: piece[0][0].evalf())


def _solutions(relation: Relation) -> Region | None:
    """Only where the variable stands alone between numbers. `x² < 4` is a question, and not its answer."""
    variables = {side for side in relation.sides if not side.is_number}
    if len(variables) != 1 or not (variable := variables.pop()).is_Symbol:
        return None
    points = REAL_LINE
    for left, operator, right in zip(relation.sides, relation.operators, relation.sides[1:], strict=False):
        if left == variable and right.is_extended_real:
            points &= _satisfying(operator, right)
        elif right == variable and left.is_extended_real:
            points &= _satisfying(MIRRORED[operator], left)
        else:
            return None
    return None if points.is_empty else Region(points, variable)


def _satisfying(operator: str, bound: Any) -> Any:
    if operator in ("<", r"\le"):
        return sympy.Interval(-sympy.oo, bound, right_open=operator == "<")
    if operator in (">", r"\ge"):
        return sympy.Interval(bound, sympy.oo, left_open=operator == ">")
    return sympy.FiniteSet(bound) if operator == "=" else REAL_LINE - sympy.FiniteSet(bound)


def _combined(collection: Collection) -> Region | None:
    """Conditions joined by "and" all hold. So do those joined by commas, if they can. Any others are pooled."""
    if collection.is_set and not all(isinstance(item, Scalar) for item in collection.items):
        return None
    parts = []
    variables = set()
    for item in collection.items:
        region = as_region(item)
        if region is None:
            return None
        parts.append(region.points)
        variables.add(region.variable)
    variables.discard(None)
    if len(variables) > 1:
        return None
    variable = variables.pop() if variables else None
    first = collection.items[0] if collection.items else None
    if isinstance(first, Relation) and first.operators == (r"\ne",):
        # In "x ≠ 1, 2" the later numbers are excluded too.
        parts = [REAL_LINE - part if part.is_FiniteSet else part for part in parts]
    elif not collection.is_set and any(isinstance(item, Scalar) for item in collection.items):
        return None  # "(2, ∞) or 5" is a hedge
    has_conditions = any(isinstance(item, Relation) for item in collection.items)
    if collection.conjunction != "or" and has_conditions:
        common = reduce(sympy.Intersection, parts)
        if not common.is_empty:
            return Region(common, variable)
        if collection.conjunction == "and":
            return None
    return Region(sympy.Union(*parts), variable)
