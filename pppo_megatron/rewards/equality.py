"""Whether an answer's value is the gold's, for each pair of kinds."""

import re
from collections.abc import Sequence
from typing import Any

import sympy

from pppo_megatron.rewards.numeric import constant_ratio, rounds_to, same_expression
from pppo_megatron.rewards.regions import MIRRORED, as_region, same_region
from pppo_megatron.rewards.structures import function_parts
from pppo_megatron.rewards.values import (
    Alternatives,
    Bracketed,
    Collection,
    Labelled,
    Matrix,
    Named,
    Ratio,
    Region,
    Relation,
    Scalar,
    Value,
    Verbatim,
)

# Names within one of these are coordinates in this order, whatever order the answer gives them in.
_NAME_ORDERS = [
    *(list(letters) for letters in ("abcdef", "ABCDEF", "hk", "mn", "pqrs", "st", "uvw", "xyzw")),
    ["r", r"\theta", "z"],
    [r"\alpha", r"\beta", r"\gamma"],
]
_INDEXED_NAME = re.compile(r"(?P<letter>.+)_\{?(?P<index>\d+)\}?")


def same_value(gold: Value, answer: Value) -> bool:
    match gold, answer:
        case Alternatives(forms), _:
            return any(same_value(form, answer) for form in forms)
        case _, Alternatives(forms):
            return any(same_value(gold, form) for form in forms)
        case Labelled(), Labelled():
            return gold.label.agrees_with(answer.label) and same_value(gold.value, answer.value)
        case (Collection(), _) | (_, Collection()):
            return _same_with_collection(gold, answer)
        case (Named(), _) | (_, Named()):
            return _same_with_name(gold, answer)
        case Labelled(value), _:
            return same_value(value, answer)
        case _, Labelled(value):
            return same_value(gold, value)
        case Scalar(), Scalar():
            return _same_scalar(gold, answer)
        case Verbatim(), Verbatim():
            return gold == answer
        case (Ratio(), _) | (_, Ratio()):
            return _same_ratio(_ratio_parts(gold), _ratio_parts(answer))
        case Matrix(), Matrix():
            return gold.shape == answer.shape and _same_in_order(gold.entries, answer.entries)
        case Bracketed(), Bracketed() if len(gold.items) == 2 and "<>" not in (
            gold.brackets,
            answer.brackets,
        ):
            return _openness(gold) == _openness(answer) and _same_in_order(gold.items, answer.items)
        case (Bracketed() | Matrix(), Bracketed() | Matrix()):
            return _same_in_order(_coordinates(gold), _coordinates(answer))
        case Relation(), Relation() if _same_relation(gold, answer):
            return True
        case Bracketed(), Relation() if _states_interval(answer, gold):
            return True
        case Relation(), Bracketed() if _states_interval(gold, answer):
            return True
    return _same_as_regions(gold, answer)


def _same_scalar(gold: Scalar, answer: Scalar) -> bool:
    if same_expression(gold.expression, answer.expression):
        return True
    if answer.decimal is not None:
        return rounds_to(gold.expression, answer.decimal)
    return gold.decimal is not None and rounds_to(answer.expression, gold.decimal)


def _same_in_order(gold: Sequence[Value] | None, answer: Sequence[Value] | None) -> bool:
    if gold is None or answer is None or len(gold) != len(answer):
        return False
    return all(map(same_value, gold, answer))


def _same_in_any_order(gold: Sequence[Value], answer: Sequence[Value]) -> bool:
    """Each item must have a partner of its own, so that `9, 2, 2` is not `9, 9, 2`."""
    unmatched = list(answer)
    if len(gold) != len(unmatched):
        return False
    for item in gold:
        partner = next((index for index, other in enumerate(unmatched) if same_value(item, other)), None)
        if partner is None:
            return False
        del unmatched[partner]
    return True


def _same_as_regions(gold: Value, answer: Value) -> bool:
    """Only where one of them is plainly a set of numbers. Lists of points are not merged as if intervals."""
    if not _is_region(gold) and not _is_region(answer):
        return False
    gold_region = as_region(gold)
    region = as_region(answer)
    return gold_region is not None and region is not None and same_region(gold_region, region)


def _is_region(value: Value) -> bool:
    if isinstance(value, Collection):
        return any(map(_is_region, value.items))
    if isinstance(value, Named | Labelled):
        return _is_region(value.value)
    return isinstance(value, Region | Relation)


def _openness(pair: Bracketed) -> list[bool]:
    """Whether each end is open. An end at infinity always is."""
    return [
        bracket in "()" or (isinstance(end, Scalar) and bool(end.expression.is_infinite))
        for bracket, end in zip(pair.brackets, pair.items, strict=True)
    ]


def _coordinates(value: Value) -> Sequence[Value] | None:
    """The entries of a point or a vector, or of a list that can stand for one. A set in braces cannot."""
    match value:
        case Named() | Labelled():
            return _coordinates(value.value)
        case Matrix(shape, entries) if 1 in shape:
            return entries
        case Bracketed(brackets, items) if brackets in ("()", "<>") or (brackets == "[]" and len(items) > 2):
            return items
        case Collection(items, is_set=False) if value.conjunction != "or":
            names = _names(value)
            if not names:
                return items
            if len(set(names)) == len(items):
                return [items[names.index(name)] for name in _in_usual_order(names)]
    return None


def _names(collection: Collection) -> list[str]:
    return [item.name for item in collection.items if isinstance(item, Named)]


def _in_usual_order(names: list[str]) -> list[str]:
    for order in _NAME_ORDERS:
        if set(names) <= set(order):
            return sorted(names, key=order.index)
    indices = {name: int(match["index"]) for name in names if (match := _INDEXED_NAME.fullmatch(name))}
    return sorted(names, key=indices.__getitem__) if len(indices) == len(names) else names


def _names_several_things(value: Value) -> bool:
    """`x = 1, y = 2` does. `x_1 = 1, x_2 = 2` may be the roots of one equation, in any order."""
    if not isinstance(value, Collection):
        return False
    letters = {_INDEXED_NAME.sub(r"\g<letter>", name) for name in _names(value)}
    return len(letters) > 1


def _same_with_collection(gold: Value, answer: Value) -> bool:
    if (_is_region(gold) or _is_region(answer)) and as_region(gold) and as_region(answer):
        return _same_as_regions(gold, answer)
    if isinstance(gold, Collection) and isinstance(answer, Collection):
        return _same_collections(gold, answer)
    collection, other = (gold, answer) if isinstance(gold, Collection) else (answer, gold)
    assert isinstance(collection, Collection)
    if isinstance(other, Named | Labelled) and isinstance(other.value, Collection):
        return same_value(gold, other.value) if other is answer else same_value(other.value, answer)
    if collection is gold and len(collection.items) == 1:
        return same_value(collection.items[0], answer)
    # The gold's one value may be stated twice, as in "8 or 2³".
    repeats_one_value = collection is answer and collection.items and not _names_several_things(collection)
    if repeats_one_value and all(same_value(gold, item) for item in collection.items):
        return True
    return _same_in_order(_coordinates(gold), _coordinates(answer))


def _same_collections(gold: Collection, answer: Collection) -> bool:
    # Roots may be joined by either word. Conditions and names may not.
    has_conditions = any(isinstance(item, Relation | Verbatim) for item in gold.items)
    if has_conditions and {gold.conjunction, answer.conjunction} == {"and", "or"}:
        return False
    both_have_names = bool(_names(gold)) and bool(_names(answer))
    if not both_have_names and (_names_several_things(gold) or _names_several_things(answer)):
        return _same_in_order(_coordinates(gold), _coordinates(answer))
    return _same_in_any_order(gold.items, answer.items)


def _same_with_name(gold: Value, answer: Value) -> bool:
    if isinstance(gold, Relation) or isinstance(answer, Relation):
        return _same_as_equations(gold, answer) or _same_as_regions(gold, answer)
    if isinstance(gold, Named) and isinstance(answer, Named):
        if _same_named(gold, answer):
            return True
        are_functions = bool(function_parts(gold.name)[1] and function_parts(answer.name)[1])
        return not are_functions and _same_as_equations(gold, answer)
    if isinstance(gold, Named):
        return same_value(gold.value, answer)
    assert isinstance(answer, Named)
    return same_value(gold, answer.value)


def _same_named(gold: Named, answer: Named) -> bool:
    gold_name, gold_variables = function_parts(gold.name)
    name, variables = function_parts(answer.name)
    if gold_variables and variables:
        if gold_name != name or len(gold_variables) != len(variables):
            return False
        if isinstance(gold.value, Scalar) and isinstance(answer.value, Scalar):
            # f(t) = 5t and f(x) = 5x are one function.
            common = [sympy.Dummy() for _ in variables]
            gold_body = gold.value.expression.xreplace(dict(zip(gold_variables, common, strict=True)))
            body = answer.value.expression.xreplace(dict(zip(variables, common, strict=True)))
            return same_expression(gold_body, body)
    is_graph = (gold_name == "y" and bool(variables)) or (name == "y" and bool(gold_variables))
    return (is_graph or _could_be_one_name(gold_name, name)) and same_value(gold.value, answer.value)


def _could_be_one_name(first: str, second: str) -> bool:
    """`k` may be `k_{min}`, and a word such as "area" may be any letter."""
    if first == second or first == second.partition("_")[0] or second == first.partition("_")[0]:
        return True
    is_word = [len(name) > 2 and name.isalpha() and name.islower() for name in (first, second)]
    return is_word[0] != is_word[1]


def _same_as_equations(gold: Value, answer: Value) -> bool:
    gold_equation = _as_relation(gold)
    equation = _as_relation(answer)
    if gold_equation is None or equation is None:
        return False
    return _same_relation(gold_equation, equation)


def _as_relation(value: Value) -> Relation | None:
    if isinstance(value, Named) and value.expression is not None and isinstance(value.value, Scalar):
        return Relation((value.expression, value.value.expression), ("=",))
    return value if isinstance(value, Relation) else None


def _same_relation(gold: Relation, answer: Relation) -> bool:
    """Link by link, with the answer's chain read in either direction."""
    if len(gold.operators) != len(answer.operators):
        return False
    gold_links = _links(gold)
    links = _links(answer)
    return all(map(_same_link, gold_links, links)) or all(map(_same_link, gold_links, reversed(links)))


def _links(relation: Relation) -> list[tuple[Any, str]]:
    """Each comparison of a chain, as an expression and how it compares with 0."""
    pairs = zip(relation.sides, relation.operators, relation.sides[1:], strict=False)
    return [(left - right, operator) for left, operator, right in pairs]


def _same_link(gold: tuple[Any, str], answer: tuple[Any, str]) -> bool:
    gold_side, gold_operator = gold
    side, operator = answer
    if not gold_side.free_symbols or gold_operator not in (operator, MIRRORED[operator]):
        return False
    if operator == "=":  # y = 1/x is xy = 1
        gold_side = gold_side.as_numer_denom()[0]
        side = side.as_numer_denom()[0]
    factor = constant_ratio(gold_side, side)
    if factor is None:
        return False
    if operator in ("=", r"\ne"):
        return True
    return gold_operator == (operator if factor.evalf().is_positive else MIRRORED[operator])


def _states_interval(relation: Relation, interval: Bracketed) -> bool:
    """For intervals with variables at their ends, which are no `Region`: `a < x ≤ 2a` states `(a, 2a]`."""
    ends = [end.expression for end in interval.items if isinstance(end, Scalar)]
    unknowns = [side for side in relation.sides if side.is_Symbol and side not in ends]
    if len(ends) != 2 or len(interval.items) != 2 or len(unknowns) != 1:
        return False
    sides = [ends[0], unknowns[0], ends[1]]
    operators = ["<" if is_open else r"\le" for is_open in _openness(interval)]
    if sides[-1] == sympy.oo:
        del sides[-1], operators[-1]
    if sides[0] == -sympy.oo and operators:
        del sides[0], operators[0]
    return _same_relation(Relation(tuple(sides), tuple(operators)), relation)


def _ratio_parts(value: Value) -> Sequence[Any]:
    if isinstance(value, Scalar):
        return (value.expression, sympy.Integer(1))  # 3 : 4 is 3/4
    return value.parts if isinstance(value, Ratio) else ()


def _same_ratio(gold: Sequence[Any], answer: Sequence[Any]) -> bool:
    if len(gold) != len(answer):
        return False
    pivot = next((index for index, part in enumerate(gold) if part != 0), None)
    if pivot is None or same_expression(answer[pivot], sympy.Integer(0)):
        return False
    pairs = zip(gold, answer, strict=True)
    return all(same_expression(ours * answer[pivot], theirs * gold[pivot]) for ours, theirs in pairs)
