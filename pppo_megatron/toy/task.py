"""Start from the largest of three digits, then add four more, modulo 10.

    max 3 8 1 + 4 7 2 9 ?
    8 + 4 = 2 + 7 = 9 + 2 = 1 + 9 = 0 </think> Answer: 0

The lock-in is planted. Demonstrations open with any of the three digits, so only the reward can teach the
comparison, and nothing later repairs a wrong opening. They also slip in their sums, so that one output is
a noisy grade of its opening and continuations have something to add.
"""

import random

WORDS = [*"0123456789", "+", "=", "max", "?", "</think>", "Answer:"]
SLIP = 0.35

Digits = tuple[int, ...]


def draw_digits(rng: random.Random) -> Digits:
    """A problem: three digits to compare, and four to add."""
    return tuple(rng.choices(range(10), k=7))


def question(digits: Digits) -> str:
    """The problem as the model sees it."""
    return "max {} {} {} + {} {} {} {} ?".format(*digits)


def answer(digits: Digits) -> int:
    """The gold answer."""
    return (max(digits[:3]) + sum(digits[3:])) % 10


def demonstration(digits: Digits, rng: random.Random, slip: float = SLIP) -> str:
    """A worked answer that opens with any of the three digits. Each sum is a random digit with probability `slip`."""
    total = rng.choice(digits[:3])
    text = str(total)
    for term in digits[3:]:
        total = rng.randrange(10) if rng.random() < slip else (total + term) % 10
        text += f" + {term} = {total}"
    return f"{text} </think> Answer: {total}"
