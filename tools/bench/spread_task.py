"""The toy task with a wide spread of difficulty: one to three candidates, and one to eight sums.

A question with one candidate and one sum is nearly always solved. With a cap of 32 tokens, one of seven or eight
sums never is. Unused places hold `?`.
"""

import random

from pppo_megatron.toy import task
from pppo_megatron.toy.task import Digits

CAP, SLIP, MOST = 32, 0.1, 8


def draw_digits(rng: random.Random) -> Digits:
    candidates = (rng.choices(range(10), k=rng.randint(1, 3)) * 3)[:3]
    return (*candidates, *rng.choices(range(10), k=rng.randint(1, MOST)))


def question(digits: Digits) -> str:
    return " ".join(map(str, ["max", *digits[:3], "+", *digits[3:], *"?" * (MOST + 4 - len(digits))]))


def demonstration(digits: Digits, rng: random.Random) -> str:
    return task.demonstration(digits, rng, SLIP)


answer = task.answer
