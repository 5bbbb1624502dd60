"""Reads the tokens of one expression, with no commas or relations in it, as an exact sympy value."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

import sympy

from pppo_megatron.rewards import vocabulary
from pppo_megatron.rewards.tokens import Token, Tokens, spelling

_LARGEST_EXPONENT = 10**6
_LARGEST_FACTORIAL = 10**5
_CONSTANTS = {"e": sympy.E, "i": sympy.I, r"\pi": sympy.pi, r"\infty": sympy.oo}
_TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"\\{name}": getattr(sympy, name)
        for name in (*_TRIGONOMETRIC, "sinh", "cosh", "tanh", "coth", "sech", "csch")
    },
    **{f"\\arc{name}": getattr(sympy, f"a{name}") for name in _TRIGONOMETRIC},
    r"\ln": sympy.log,
    r"\lg": lambda value: sympy.log(value, 10),
    r"\log": sympy.log,
    r"\exp": lambda value: _power(sympy.E, value),
}
_OF_SEVERAL = {r"\max": sympy.Max, r"\min": sympy.Min, r"\gcd": sympy.gcd}
_BRACKETS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "(": (")", lambda value: value),
    "[": ("]", lambda value: value),
    "{": ("}", lambda value: value),
    r"\{": (r"\}", sympy.frac),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
}
_ACCENTS = (r"\overline", r"\vec", r"\hat", r"\tilde", r"\dot", r"\ddot")
_FACTOR_COMMANDS = {r"\frac", r"\sqrt", r"\binom", *_CONSTANTS, *_ACCENTS, *vocabulary.GREEK_LETTERS}
_FUNCTION_LETTERS = {*"ghuyFGHP", r"\Gamma", r"\delta", r"\phi", r"\psi", r"\sigma", r"\zeta"}
_END = Token("symbol", "")


class UnreadableError(Exception):
    """The tokens are no mathematics that we can read. They then match only a gold spelt the same way."""


@dataclass(frozen=True)
class Reading:
    """One way to read the notations that have two meanings."""

    percent_is_hundredth: bool = True
    """35% is 0.35, but it is 35 where the question asks "what percent"."""
    log_is_natural: bool = False


def read_expression(tokens: Tokens, reading: Reading) -> Any:
    """A sympy expression or matrix. Decimals become exact fractions, and letters keep their case."""
    parser = _Parser(tokens, reading)
    value = parser.sum()
    parser.expect(_END.text)
    if value.has(sympy.nan, sympy.zoo):
        raise UnreadableError
    return value


def variable(name: str) -> Any:
    return sympy.Symbol(name)


@cache
def _unknown(name: str, *arguments: Any) -> Any:
    """Stands for a value that is not to be computed. It equals only itself."""
    return sympy.Dummy(name)


def _exceeds(value: Any, limit: int) -> bool:
    return bool(value.is_number and value.is_finite and abs(value.evalf()) > limit)


def _power(base: Any, exponent: Any) -> Any:
    if base not in (0, 1, -1) and _exceeds(exponent, _LARGEST_EXPONENT):
        return _unknown("power", base, exponent)
    return base**exponent


class _Parser:
    """Recursive descent: a sum of products of powers of atoms."""

    def __init__(self, tokens: Tokens, reading: Reading) -> None:
        self._reading = reading
        self._rest: list[Token] = []  # the tokens still to be read, the next one last
        for token in reversed(tokens):
            if token.kind == "letters":
                self._rest += [Token("letters", letter) for letter in reversed(token.text)]
            else:
                self._rest.append(token)
        self._last = _END
        self._inside_bars = False
        self._inside_trigonometry = False

    def peek(self, ahead: int = 0) -> Token:
        return self._rest[-1 - ahead] if ahead < len(self._rest) else _END

    def take(self) -> Token:
        if not self._rest:
            raise UnreadableError
        self._last = self._rest.pop()
        return self._last

    def accept(self, *texts: str) -> str | None:
        return self.take().text if self.peek().text in texts else None

    def expect(self, text: str) -> None:
        if self.peek().text != text:
            raise UnreadableError
        if self._rest:
            self.take()

    def sum(self) -> Any:
        value = self.product()
        while sign := self.accept("+", "-"):
            term = self.product()
            value = value + term if sign == "+" else value - term
        if infix := self.accept(r"\over", r"\choose"):
            below = self.sum()
            return value / below if infix == r"\over" else sympy.binomial(value, below)
        return value

    def product(self) -> Any:
        value = self.signed(self.side_by_side)
        while operator := self.accept(r"\cdot", "/"):
            if operator == r"\cdot":
                value *= self.signed(self.side_by_side)
            elif value.is_Rational and self.peek().kind == "number":
                value = self.side_by_side(value / self.power())  # 1/2 x is half of x
            else:
                value /= self.signed(self.side_by_side)  # a/2b has 2b below the line
        return value

    def signed(self, operand: Callable[[], Any]) -> Any:
        if sign := self.accept("+", "-"):
            value = self.signed(operand)
            return value if sign == "+" else -value
        return operand()

    def side_by_side(self, first: Any = None, until_function: bool = False) -> Any:
        value = self.power() if first is None else first
        while self.starts_factor() and not (until_function and self.starts_function()):
            value *= self.power()
        return value

    def starts_function(self) -> bool:
        return self.peek().text in _FUNCTIONS or (self.peek().text, self.peek(1).text) == ("e", "^")

    def starts_factor(self) -> bool:
        token = self.peek()
        if token.kind == "number":
            return self._last.kind not in ("number", "letters", "word")  # "4 7" and "x2" are no products
        if token.kind == "word":
            return len(token.text) == 1 or token.text in vocabulary.NUMBER_WORDS or self.peek(1).text == "("
        if token.text == "|":
            return not self._inside_bars
        known = (_BRACKETS, _FUNCTIONS, _OF_SEVERAL, _FACTOR_COMMANDS)
        return (
            token.kind == "letters" or token.text.startswith(r"\begin") or any(token.text in k for k in known)
        )

    def power(self) -> Any:
        value = self.mixed_number() or self.atom()
        while suffix := self.accept("^", "!", "%", "°"):
            if suffix == "^":
                value = _power(value, self.exponent())
            elif suffix == "!":
                factorial = sympy.factorial2 if self.accept("!") else sympy.factorial
                is_huge = _exceeds(value, _LARGEST_FACTORIAL)
                value = _unknown(factorial.__name__, value) if is_huge else factorial(value)
            elif suffix == "%" and self._reading.percent_is_hundredth:
                value /= 100
            elif suffix == "°" and self._inside_trigonometry:
                value *= sympy.pi / 180
        return value

    def exponent(self) -> Any:
        value = self.signed(lambda: self.atom(takes_suffixes=False))
        return _power(value, self.exponent()) if self.accept("^") else value

    def mixed_number(self) -> Any:
        r"""Reads `2\frac14` or `2 1/4`, a whole number before a proper fraction. None for anything else."""
        if not self.peek().text.isdigit():
            return None
        before = list(self._rest)
        whole = int(self.take().text)
        parts = []
        if self.accept(r"\frac"):
            parts = [self.argument(), self.argument()]
        elif self.peek().text.isdigit() and self.peek(1).text == "/" and self.peek(2).text.isdigit():
            parts = [sympy.Integer(self.take().text)]
            self.expect("/")
            parts.append(sympy.Integer(self.take().text))
        if parts and all(part.is_Integer for part in parts) and 0 < parts[0] < parts[1]:
            return whole + parts[0] / parts[1]
        self._rest = before
        return None

    def atom(self, takes_suffixes: bool = True) -> Any:
        """Without `takes_suffixes`, as in an exponent, a letter takes no subscript and is no function."""
        token = self.take()
        if token.kind == "number":
            return sympy.Rational(*Decimal(token.text).as_integer_ratio())
        if token.text in _BRACKETS:
            closing, function = _BRACKETS[token.text]
            return function(self.enclosed(closing))
        if token.text == "|":
            return sympy.Abs(self.enclosed("|"))
        if token.text == r"\frac":
            return self.argument() / self.argument()
        if token.text == r"\binom":
            return self.binomial()
        if token.text == r"\sqrt":
            return self.root()
        if token.text in _FUNCTIONS:
            return self.function(token.text)
        if token.text in _OF_SEVERAL:
            return _OF_SEVERAL[token.text](*self.arguments())
        if token.text.startswith(r"\begin"):
            return self.matrix(token.text)
        if token.text in vocabulary.NUMBER_WORDS:
            return sympy.Integer(vocabulary.NUMBER_WORDS[token.text])
        if token.kind == "word" and len(token.text) > 1 and self.peek().text == "(":  # Re(z), sgn(x)
            return _unknown(token.text, *self.arguments())
        return self.named_value(token, takes_suffixes)

    def enclosed(self, closing: str) -> Any:
        was_inside_bars = self._inside_bars
        self._inside_bars = closing == "|"
        value = self.sum()
        self.expect(closing)
        self._inside_bars = was_inside_bars
        return value

    def argument(self) -> Any:
        r"""A command's argument: a group in braces, or else one character, as in `\frac12`."""
        token = self.peek()
        if token.kind == "number" and len(token.text) > 1 and token.text[0].isdigit():
            self._rest[-1:] = [Token("number", token.text[1:]), Token("number", token.text[0])]
        return self.atom(takes_suffixes=False)

    def arguments(self) -> list[Any]:
        closing = {"(": ")", r"\{": r"\}"}.get(self.take().text, "none")
        values = [self.sum()]
        while self.accept(","):
            values.append(self.sum())
        self.expect(closing)
        return values

    def binomial(self) -> Any:
        total = self.argument()
        chosen = self.argument()
        if _exceeds(chosen, _LARGEST_FACTORIAL):
            return _unknown("binomial", total, chosen)
        return sympy.binomial(total, chosen)

    def root(self) -> Any:
        degree = self.enclosed("]") if self.accept("[") else sympy.Integer(2)
        radicand = self.atom(takes_suffixes=False)
        if degree.is_odd and radicand.is_negative:
            return -_power(-radicand, 1 / degree)
        return _power(radicand, 1 / degree)

    def function(self, name: str) -> Any:
        base = None
        if name == r"\log" and self.accept("_"):
            has_operand = self.peek(1).kind != "symbol" or self.peek(1).text in ("(", "{", "^")
            base = self.atom(takes_suffixes=False) if has_operand else self.argument()  # \log_23
        elif name == r"\log" and not self._reading.log_is_natural:
            base = 10
        power = self.signed(self.argument) if self.accept("^") else sympy.Integer(1)
        is_trigonometric = name[1:] in _TRIGONOMETRIC
        if is_trigonometric and power == -1:
            name = rf"\arc{name[1:]}"
            power = sympy.Integer(1)
        was_inside_trigonometry = self._inside_trigonometry
        self._inside_trigonometry = is_trigonometric
        if self.peek().text in ("(", "{", "[", "|"):
            operand = self.atom()
        else:
            operand = self.signed(lambda: self.side_by_side(until_function=True))
        self._inside_trigonometry = was_inside_trigonometry
        return _power(_FUNCTIONS[name](operand) if base is None else sympy.log(operand, base), power)

    def matrix(self, opening: str) -> Any:
        if opening == r"\begin{array}":
            self.raw_argument()  # the columns' alignment
        elif not opening.endswith("matrix}"):
            raise UnreadableError
        closing = opening.replace("begin", "end")
        rows = []
        while not self.accept(closing):
            rows.append([self.sum()])
            while self.accept("&"):
                rows[-1].append(self.sum())
            if self.peek().text != closing:
                self.expect("\\\\")
        matrix = sympy.ImmutableMatrix(rows)
        return matrix.det() if opening == r"\begin{vmatrix}" else matrix

    def named_value(self, token: Token, takes_suffixes: bool) -> Any:
        """A constant, a variable with its subscript and primes, or the value of an unknown function."""
        name = token.text
        if name in _ACCENTS:
            name += self.raw_argument()
        elif not (len(name) == 1 and name.isalpha()) and name not in _FACTOR_COMMANDS:
            raise UnreadableError
        while takes_suffixes and (suffix := self.accept("_", "'")):
            name += f"_{self.raw_argument()}" if suffix == "_" else suffix
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if takes_suffixes and self.peek().text == "(":
            # x(x + 1) and g(h + 1) are products. f(x + 1) and y(0) are not.
            has_one_token = self.peek(2).text in (")", ",")
            if name == "f" or name.endswith("'") or (has_one_token and name in _FUNCTION_LETTERS):
                return _unknown(name, *self.arguments())
        return variable(name)

    def raw_argument(self) -> str:
        """The spelling of a subscript or another argument that is a name and not a value."""
        if not self.accept("{"):
            return self.take().text
        tokens: list[Token] = []
        depth = 1
        while True:
            token = self.take()
            depth += {"{": 1, "}": -1}.get(token.text, 0)
            if depth == 0:
                return spelling(tokens).replace("\\", "")
            tokens.append(token)
