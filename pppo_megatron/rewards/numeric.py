"""Whether two expressions are equal: exactly where they are rational, otherwise to some 100 digits."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import sympy

_ROUNDED_DIGITS = 6
# Where the variables are tried: above 1, below 1, negative, of both signs, and far out.
_TRIAL_VALUES = [
    [(17, 13), (37, 11), (47, 19), (83, 17), (127, 23)],
    [(7, 11), (3, 13), (8, 17), (2, 19), (20, 23)],
    [(-31, 7), (-19, 11), (-37, 13), (-10, 17), (-120, 19)],
    [(53, 7), (-27, 13), (6, 11), (-71, 17), (101, 19)],
    [(1303, 11), (701, 13), (199, 17), (4001, 19), (601, 23)],
    [(-1201, 13), (431, 7), (-97, 11), (911, 19), (-53, 17)],
]
_COUNTING_VARIABLES = ("k", "m", "n", "N")


def same_expression(first: Any, second: Any) -> bool:
    """Expressions with variables must agree at every trial point that lies in the domain of both."""
    if first == second:
        return True
    if not first.free_symbols and not second.free_symbols:
        return _is_zero(first - second)
    # ln(x²) and 2 ln(x) are one answer, although only one is real at a negative x. ln|x| and ln(x) are not.
    has_bars = first.has(sympy.Abs) or second.has(sympy.Abs)
    points = _trial_points(first, second)
    real_points = [point for point in points if _is_real_at(first, point) and _is_real_at(second, point)]
    agreed = False
    for one, other in _values_at(points if has_bars else real_points or points, first, second):
        if not _is_zero(one - other):
            return False
        agreed = True
    return agreed


def constant_ratio(first: Any, second: Any) -> Any:
    """The number c other than 0 for which `first` is c times `second`, or None if there is none."""
    for one, other in _values_at(_trial_points(first, second), first, second):
        if not _is_zero(one) and not _is_zero(other):
            return one / other if same_expression(first * other, second * one) else None
    return None


def rounds_to(value: Any, decimal: Decimal) -> bool:
    """A value with no finite decimal form may be given correctly rounded, to six digits or more."""
    if not value.is_number or len(decimal.as_tuple().digits) < _ROUNDED_DIGITS or _last_place(decimal) >= 1:
        return False
    if value.is_Rational and 10 ** value.q.bit_length() % value.q == 0:
        return False
    return _distance(value, decimal) * 2 < _last_place(decimal)


def begins_like(value: Any, decimal: Decimal) -> bool:
    """Whether `decimal` is `value` rounded or cut off, to however few digits."""
    return bool(value.is_number) and _distance(value, decimal) < _last_place(decimal)


def _last_place(decimal: Decimal) -> Any:
    return sympy.Integer(10) ** int(decimal.as_tuple().exponent)


def _distance(value: Any, decimal: Decimal) -> Any:
    gap = value - sympy.Rational(*decimal.as_integer_ratio())
    return abs(gap if gap.is_Rational else gap.evalf(30))


def _trial_points(first: Any, second: Any) -> list[dict[Any, Any]]:
    variables = sorted(first.free_symbols | second.free_symbols, key=sympy.default_sort_key)
    # ⌈n/2⌉ and ⌊(n + 1)/2⌋ agree only at whole numbers.
    rounds = any(side.has(sympy.floor, sympy.ceiling) for side in (first, second))
    points = []
    for values in _TRIAL_VALUES:
        point = {}
        for index, symbol in enumerate(variables):
            lap, place = divmod(index, len(values))
            numerator, denominator = values[place]
            if rounds and symbol.name in _COUNTING_VARIABLES:
                point[symbol] = sympy.Integer(abs(numerator) + lap)
            else:
                point[symbol] = sympy.Rational(numerator, denominator + 30 * lap)
        points.append(point)
    return points


def _values_at(points: list[dict[Any, Any]], first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """The values of both at each point where both are finite."""
    for point in points:
        one = first.xreplace(point)
        other = second.xreplace(point)
        if not any(side.has(sympy.nan, sympy.zoo, sympy.oo, -sympy.oo) for side in (one, other)):
            yield one, other


def _is_real_at(expression: Any, point: dict[Any, Any]) -> bool:
    """Whether no root or logarithm of a variable quantity has a negative argument there."""
    for part in expression.atoms(sympy.Pow, sympy.log):
        is_restricted = isinstance(part, sympy.log) or not part.exp.is_Integer
        argument = part.args[0]
        if is_restricted and argument.free_symbols and argument.xreplace(point).evalf().is_negative:
            return False
    return True


def _is_zero(value: Any) -> bool:
    """A true gap keeps its size when it is computed to more digits. A rounding error shrinks."""
    if value.is_Rational:
        return bool(value == 0)
    rough = abs(value.evalf(20, maxn=60))
    if not rough.is_Number or not rough.is_finite:
        return False
    fine = abs(value.evalf(100, maxn=300))
    return bool(fine == 0 or fine * 10**40 < rough)
