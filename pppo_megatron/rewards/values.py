"""The kinds of thing that an answer can be."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pppo_megatron.rewards.labels import Label


@dataclass(frozen=True)
class Scalar:
    expression: Any
    decimal: Decimal | None = None
    """The digits, if it was written as a plain number, which may be a rounding."""


@dataclass(frozen=True)
class Matrix:
    shape: tuple[int, int]
    entries: tuple[Scalar, ...]


@dataclass(frozen=True)
class Verbatim:
    """Words, or LaTeX that we cannot read. It equals only the same text."""

    text: str


@dataclass(frozen=True)
class Labelled:
    value: "Value"
    label: Label


@dataclass(frozen=True)
class Ratio:
    parts: tuple[Any, ...]


@dataclass(frozen=True)
class Bracketed:
    """A tuple or an interval. `(1, 2)` can be either."""

    brackets: str
    items: tuple["Value", ...]


@dataclass(frozen=True)
class Collection:
    """A list such as `1, 2` or `x < 1 or x > 2`, or a set in braces."""

    items: tuple["Value", ...]
    is_set: bool = False
    conjunction: str = ","
    """`and`, `or`, or a comma if it has neither word."""


@dataclass(frozen=True)
class Named:
    """`x = 6`, `f(t) = 2t`, `(x, y) = (1, 2)` or `x ∈ [0, 1]`."""

    name: str
    value: "Value"
    expression: Any = None
    """The name as an expression, where it is one, so that the whole can also be read as an equation."""


@dataclass(frozen=True)
class Alternatives:
    """Forms of one value, as in `√2 ≈ 1.41`."""

    forms: tuple["Value", ...]


@dataclass(frozen=True)
class Relation:
    """An equation or an inequality, or a chain of them."""

    sides: tuple[Any, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Region:
    """A set of real numbers, as a sympy set."""

    points: Any
    variable: Any = None
    """The variable, if an inequality named one."""


Value = (
    Scalar
    | Matrix
    | Verbatim
    | Labelled
    | Ratio
    | Bracketed
    | Collection
    | Named
    | Alternatives
    | Relation
    | Region
)
