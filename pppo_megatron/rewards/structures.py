"""Reads an answer's structure from the outside in: lists, then relations, unions, ratios and brackets."""

import itertools
import re
from collections.abc import Container, Iterator
from typing import Any

import sympy

from pppo_megatron.rewards import vocabulary
from pppo_megatron.rewards.expressions import Reading, UnreadableError, read_expression, variable
from pppo_megatron.rewards.labels import as_phrase, split_label
from pppo_megatron.rewards.notation import as_decimal
from pppo_megatron.rewards.numeric import begins_like, same_expression
from pppo_megatron.rewards.regions import MIRRORED, REAL_LINE, as_region
from pppo_megatron.rewards.tokens import OPENING_BRACKETS, Token, Tokens, is_enclosed, spelling, top_level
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

_SEPARATORS = (",", ";", "and", "or")
_EQUALS = ("=", r"\approx")
_RELATIONS = (*MIRRORED, r"\approx", r"\in")
_SET_OPERATORS = {r"\cup": sympy.Union, r"\cap": sympy.Intersection, r"\setminus": sympy.Complement}
_MOST_FREE_SIGNS = 3

_GREEK = "|".join(re.escape(letter) for letter in sorted(vocabulary.GREEK_LETTERS))
_VARIABLE = rf"(?:[a-zA-Z]|{_GREEK})(?:_(?:\{{.+\}}|\\?\w+))?'*"
_NAME = re.compile(
    rf"""(?:\\(?:Delta|vec|hat|overline|max|min))?{_VARIABLE}     # x, k_{{min}}, y', Δt
    | {_VARIABLE}(?:\^\{{-1\}})?\([^-+()]*\)                       # f(x), y(0), P(X=1)
    | (?:\\mathbb)?[fgPE][(\[].*[)\]]                                     # f(-1), E[X]
    | (?:m?\\angle|\\triangle|\\overline|\\vec)?[{{\[|]?[A-Z]{{1,4}}[}}\]|]?    # AB, ∠ABC, [ABC]
    | [a-wA-W](?:\+[a-wA-W])+                                     # the m + n that a competition asks for
    | m?\\angle\w | \\max | \\min | \\det\(?[A-Z]\)? | \\lim_.+
    | \\(?:sin|cos|tan)\(?(?:[A-Z]|{_GREEK})\)?                    # the sine of a named angle
    | \({_VARIABLE}(?:,{_VARIABLE})+\)                             # (x, y)
    | (?:{_VARIABLE}|[A-Z]{{2}})(?::(?:{_VARIABLE}|[A-Z]{{2}}))+    # a : b
    """,
    re.X,
)
_COORDINATE_NAMES = re.compile(r"\([xyz](?:,[xyz])+\)")
_POINT_NAME = re.compile(r"[A-Z]\(")
_PARAMETER = rf"(?:[a-z]|{_GREEK})"
_FUNCTION_HEAD = re.compile(rf"(?P<name>.+)\((?P<parameters>{_PARAMETER}(?:,{_PARAMETER})*)\)")


def read_value(tokens: Tokens, reading: Reading) -> Value:
    """What the tokens say. A part that cannot be read becomes `Verbatim`."""
    value_tokens, label = split_label(tokens)
    is_sentence = bool(tokens) and value_tokens[0] is not tokens[0]
    if is_sentence and not _split(value_tokens, _SEPARATORS)[1]:
        # It states one value. The commas and the "and" in its words make no list.
        return Labelled(_read_list(value_tokens, reading), label)
    return _read_list(tokens, reading)


def _split(tokens: Tokens, separators: Container[str]) -> tuple[list[Tokens], list[str]]:
    """The parts between the separators that no bracket encloses, and those separators."""
    parts = []
    found = []
    start = 0
    for index, token in top_level(tokens):
        if token.text in separators:
            parts.append(tokens[start:index])
            found.append(token.text)
            start = index + 1
    return [*parts, tokens[start:]], found


def _read_list(tokens: Tokens, reading: Reading) -> Value:
    parts, separators = _split(tokens, _SEPARATORS)
    items = []
    for part in parts:
        if part:  # ", and" leaves an empty one
            items += [_read_item(signed, reading) for signed in _with_each_sign(part)]
    if not items:
        return Verbatim(spelling(tokens))
    if len(items) == 1:
        return items[0]
    conjunction = next((word for word in ("or", "and") if word in separators), ",")
    return Collection(tuple(items), conjunction=conjunction)


def _with_each_sign(tokens: Tokens) -> Iterator[Tokens]:
    """An item once for each choice of its ± signs. They are chosen freely, unless a ∓ ties them together."""
    places = [index for index, token in enumerate(tokens) if token.text in (r"\pm", r"\mp")]
    if not places or len(places) > _MOST_FREE_SIGNS or any(token.text == r"\{" for token in tokens):
        yield tokens
        return
    choices = list(itertools.product("+-", repeat=len(places)))
    if any(tokens[index].text == r"\mp" for index in places):
        upper = tuple("+" if tokens[index].text == r"\pm" else "-" for index in places)
        choices = [upper, tuple("-" if sign == "+" else "+" for sign in upper)]
    for signs in choices:
        signed = list(tokens)
        for index, sign in zip(places, signs, strict=True):
            signed[index] = Token("symbol", sign)
        yield signed


def _read_item(tokens: Tokens, reading: Reading) -> Value:
    try:
        sides, operators = _split(tokens, _RELATIONS)
        if not operators:
            return _read_side(tokens, reading)
        if operators == [r"\in"] and _is_name(sides[0]):
            return _named(sides[0], _read_side(sides[1], reading), reading)
        if all(operator in _EQUALS for operator in operators):
            return _read_equalities(sides, operators, reading)
        return _relation(sides, operators, reading)
    except UnreadableError:
        return Verbatim(spelling(tokens))


def _read_equalities(sides: list[Tokens], operators: list[str], reading: Reading) -> Value:
    """Tells a named value (`x = 6`) and a calculation (`20 + 7 = 27`) from an equation (`x + y = 6`)."""
    names = list(itertools.takewhile(_is_name, sides[:-1]))
    first = len(names) if sides[0] else 1  # an answer may open with "=" or "≈"
    forms = [_read_form(side, reading) for side in sides[first:]]
    value = _one_value(forms, operators[first:])
    may_be_result = bool(names) or operators[-1] == "="
    if value is None and may_be_result and _ends_a_calculation(sides, forms, is_named=bool(names)):
        value = forms[-1]
    if value is None:
        return _relation(sides, ["="] * len(operators), reading)
    named = [_named(name, value, reading) for name in names]
    if len(named) > 1:
        return Collection(tuple(named))
    return named[0] if named else value


def _read_form(tokens: Tokens, reading: Reading) -> Value:
    try:
        return _read_side(tokens, reading)
    except UnreadableError:
        return Verbatim(spelling(tokens))


def _one_value(forms: list[Value], operators: list[str]) -> Value | None:
    """The value that all sides of a chain state, or None if they state different things.

    An approximation that is off does not spoil the exact value before it, and is no answer itself.
    """
    agreeing = [forms[0]]
    first = _bare(forms[0])
    for operator, form in zip(operators, forms[1:], strict=True):
        other = _bare(form)
        if not isinstance(first, Scalar) or not isinstance(other, Scalar):
            return None
        if same_expression(first.expression, other.expression) or _approximates(other, first, operator):
            agreeing.append(form)
        elif operator == "=" or not first.expression.is_number:
            return None
    return agreeing[0] if len(agreeing) == 1 else Alternatives(tuple(agreeing))


def _approximates(rounded: Scalar, exact: Scalar, operator: str) -> bool:
    if rounded.decimal is None or (operator == "=" and "." not in str(rounded.decimal)):
        return False
    return begins_like(exact.expression, rounded.decimal)


def _ends_a_calculation(sides: list[Tokens], forms: list[Value], is_named: bool) -> bool:
    """Whether the last side is the result, although the steps before it cannot be checked.

    It is in "S = πr² = 4π", "2a + b = 4 + 3 = 7" and "2 hours = 120 minutes", and is not in "x² + y² = 25".
    """
    result = forms[-1]
    if isinstance(result, Verbatim):
        has_variables = any(_is_variable(token) for token in sides[-1])
    else:
        has_variables = not _is_number(result)
    if has_variables or all(isinstance(form, Scalar) and _is_number(form) for form in forms):
        return False
    variables = "".join(token.text for side in sides[:-1] for token in side if _is_variable(token))
    is_worked_out = _is_number(forms[-2]) and "x" not in variables and "y" not in variables
    return is_named or is_worked_out or not variables


def _is_variable(token: Token) -> bool:
    return token.kind == "letters" or token.text in vocabulary.GREEK_LETTERS


def _is_number(value: Value) -> bool:
    bare = _bare(value)
    return isinstance(bare, Scalar) and bool(bare.expression.is_number)


def _bare(value: Value) -> Value:
    return value.value if isinstance(value, Labelled) else value


def _is_name(tokens: Tokens) -> bool:
    is_words = bool(tokens) and all(token.kind == "word" for token in tokens)
    return is_words or bool(_NAME.fullmatch(spelling(tokens)))


def _named(name_tokens: Tokens, value: Value, reading: Reading) -> Value:
    name = spelling(name_tokens)
    if (head := _FUNCTION_HEAD.fullmatch(name)) and isinstance(value, Scalar):
        return Named(name, value, variable(head["name"]))
    if _COORDINATE_NAMES.fullmatch(name) and isinstance(value, Bracketed):
        names = name[1:-1].split(",")
        if len(names) == len(value.items):
            return Collection(tuple(map(Named, names, value.items)))
    if not re.fullmatch(_VARIABLE, name):
        is_words = all(token.kind == "word" for token in name_tokens)
        return Named(name.casefold() if is_words else name, value)
    expression = read_expression(name_tokens, reading)
    if isinstance(value, Scalar) and expression in value.expression.free_symbols:
        return Relation((expression, value.expression), ("=",))  # x = 2x + 1 names nothing
    return Named(name, value, expression)


def function_parts(name: str) -> tuple[str, list[Any]]:
    """`f` and its variables, for the name `f(x, y)`. Any other name comes back with no variables."""
    if head := _FUNCTION_HEAD.fullmatch(name):
        return head["name"], [variable(parameter) for parameter in head["parameters"].split(",")]
    return name, []


def _relation(sides: list[Tokens], operators: list[str], reading: Reading) -> Relation:
    if any(operator not in MIRRORED for operator in operators):
        raise UnreadableError
    return Relation(tuple(_scalar(side, reading) for side in sides), tuple(operators))


def _scalar(tokens: Tokens, reading: Reading) -> Any:
    value = _bare(_read_side(tokens, reading))
    if not isinstance(value, Scalar):
        raise UnreadableError
    return value.expression


def _read_side(tokens: Tokens, reading: Reading) -> Value:
    """A value with no relation at its top level."""
    if phrase := as_phrase(tokens):
        return Verbatim(phrase)
    value_tokens, label = split_label(tokens)
    if len(value_tokens) < len(tokens):
        return Labelled(_read_bare(value_tokens, reading), label)
    return _read_bare(tokens, reading)


def _read_bare(tokens: Tokens, reading: Reading) -> Value:
    text = spelling(tokens)
    if text in (r"\emptyset", r"\{\}"):
        return Collection((), is_set=True)
    if text == r"\mathbbR":
        return Region(REAL_LINE)
    if text.startswith(r"\mathbbR-"):
        tokens = [tokens[0], Token("command", r"\setminus"), *tokens[2:]]
    parts, operators = _split(tokens, _SET_OPERATORS)
    if operators:
        return _read_set_operations(parts, operators, reading)
    parts, colons = _split(tokens, [":"])
    if colons:
        return Ratio(tuple(_scalar(part, reading) for part in parts))
    if is_enclosed(tokens) and (value := _read_enclosed(tokens, reading)):
        return value
    if _POINT_NAME.match(text) and is_enclosed(tokens[1:]) and (point := _read_enclosed(tokens[1:], reading)):
        return Named(tokens[0].text, point)
    expression = read_expression(tokens, reading)
    if expression.is_Matrix:
        return Matrix(expression.shape, tuple(Scalar(entry) for entry in expression))
    return Scalar(expression, as_decimal(tokens))


def _read_set_operations(parts: list[Tokens], operators: list[str], reading: Reading) -> Value:
    values = [_read_side(part, reading) for part in parts]
    regions = [region.points for region in map(as_region, values) if region is not None]
    if len(regions) < len(values):
        if set(operators) != {r"\cup"}:
            raise UnreadableError
        return Collection(tuple(values), conjunction="or")  # intervals with variables at their ends
    points = regions[0]
    for operator, other in zip(operators, regions[1:], strict=True):
        points = _SET_OPERATORS[operator](points, other)
    return Region(points)


def _read_enclosed(tokens: Tokens, reading: Reading) -> Value | None:
    """A set, a tuple or an interval. None if the brackets only group an expression."""
    inside = tokens[1:-1]
    if tokens[0].text == r"\begin{cases}" and "&" not in spelling(inside).replace("&=", ""):
        # A system of equations, and not a function defined piece by piece.
        rows, _ = _split([token for token in inside if token.text not in ("&", ",")], ["\\\\"])
        return Collection(tuple(_read_item(row, reading) for row in rows if row))
    if tokens[0].text not in OPENING_BRACKETS:
        return None
    if tokens[0].text == r"\{":
        if built := _read_set_builder(inside, reading):
            return built
        content = _read_list(inside, reading)
        items = content.items if isinstance(content, Collection) and not content.is_set else (content,)
        return Collection(items, is_set=True)
    parts, separators = _split(inside, (",", ";"))
    if not separators:
        return None
    if tokens[0].text == "{":
        return Collection(tuple(_read_item(part, reading) for part in parts), is_set=True)
    brackets = "<>" if tokens[0].text == r"\langle" else tokens[0].text + tokens[-1].text
    return Bracketed(brackets, tuple(_read_item(part, reading) for part in parts))


def _read_set_builder(inside: Tokens, reading: Reading) -> Region | None:
    """`x | 1 < x < 2` or `x ∈ ℝ : x ≠ 0`. The variable is bound, so its name does not matter."""
    parts, bars = _split(inside, ("|", ":"))
    if len(bars) != 1:
        return None
    name = spelling(parts[0]).removesuffix(r"\in\mathbbR")
    condition = as_region(_read_list(parts[1], reading))
    if condition is None or condition.variable != variable(name):
        raise UnreadableError
    return Region(condition.points)
