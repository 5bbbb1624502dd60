"""A reward for Countdown: reach `target` with + − × ÷, using each of `numbers` once. The set needs no gold.

pppo train countdown.yaml
"""

import ast
import operator
import re
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def reward(question: str, response: str, gold: None, *, numbers: list[int], target: int) -> dict[str, float]:
    """1 for reaching the target, 0.5 for any expression of the right numbers, and 0.1 for one of others.

    `numbers` and `target` are the row's columns of those names. Entries besides `score` are logged.
    """
    stated = re.findall(r"Answer:([\d+\-*/() ]{1,200})", response)
    try:
        expression = ast.parse(stated[-1].strip(), mode="eval").body
        reached = value(expression)
    except (IndexError, SyntaxError, ValueError, ZeroDivisionError):
        return {"score": 0.0, "readable": 0.0}
    used = sorted(int(number) for number in re.findall(r"\d+", stated[-1]))
    if used != sorted(numbers):
        return {"score": 0.1, "readable": 1.0}
    return {"score": 1.0 if reached == target else 0.5, "readable": 1.0}


def value(node: ast.expr) -> Fraction:
    """Exact arithmetic on the four operations. The model's text is never run as code."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](value(node.left), value(node.right))
    raise ValueError("not arithmetic")
