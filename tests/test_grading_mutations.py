"""No change to the value of a real gold is accepted."""

import json
import random
import re
from pathlib import Path

import pytest

from pppo_megatron.rewards.maths import math_reward

pytest.importorskip("math_verify")

NUMBER = re.compile(r"(?<![\\\w.])\d+(?:\.\d+)?|(?<=[a-z])\d+")
VARIABLE = re.compile(r"(?<![\\A-Za-z{])[a-df-hj-z](?![A-Za-z(])")


def replaced(gold, match, text):
    return gold[: match.start()] + text + gold[match.end() :]


def mutations(gold, rng):
    """Answers that look like `gold` and have another value."""
    for number in NUMBER.finditer(gold):
        last = (int(number[0][-1]) + rng.randint(1, 9)) % 10
        yield replaced(gold, number, f"{number[0][:-1]}{last}")
        yield replaced(gold, number, f"{rng.randint(1, 9)}{number[0]}")
    for sign in re.finditer(r"(?<=[\w}) ])[+-]", gold):
        yield replaced(gold, sign, "+" if sign[0] == "-" else "-")
    value = gold.rpartition("=")[2].rpartition("\\in ")[2]
    for letter in VARIABLE.finditer(gold, len(gold) - len(value)):
        if "text" not in gold and "box" not in gold:
            yield replaced(gold, letter, letter[0].upper())
            yield replaced(gold, letter, "w")
    if re.fullmatch(r".*[(\[].*,.*[)\]]", gold) and "infty" not in gold:
        yield gold.translate(str.maketrans("()[]", "[]()")) if gold.count(",") == 1 else gold + ", 1"
        yield re.sub(r"[(\[]", r"\\{", re.sub(r"[)\]]", r"\\}", gold))
    if re.search(r"[1-9]", gold) and "=" not in gold:
        yield f"-({gold})"
        yield f"({gold}) + 10^{{-30}}"
        yield f"({gold})(2)"
        yield f"{gold} m g h"
        yield f"{gold} ab"
    yield f"x^2 + y^2 = {gold}"
    yield f"3u + 2v - 7 = {gold}"
    yield rf"{gold} \text{{ or }} {rng.randint(10**6, 10**7)}"
    yield rf"\text{{not }} {gold}"
    yield rf"\text{{at least }} {gold}"
    yield rf"{rng.randint(10**6, 10**7)}.5 \approx {gold}"
    yield f"x > {gold}"


def assert_no_mutation_passes(golds):
    rng = random.Random(0)
    accepted = []
    tried = 0
    for gold in sorted(set(golds)):
        assert math_reward("", rf"\boxed{{{gold}}}", gold) == 1
        for answer in mutations(gold, rng):
            tried += 1
            if math_reward("", rf"\boxed{{{answer}}}", gold):
                accepted.append((gold, answer))
    assert not accepted
    assert tried > 10 * len(set(golds))


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_no_mutation_of_a_labelled_gold_is_accepted():
    cases = [case for path in (Path(__file__).parent / "data").glob("grading_*.jsonl") for case in read(path)]
    assert_no_mutation_passes([case["gold"] for case in cases if case["answer_type"] == "math"])


@pytest.mark.parametrize("name", ["math500", "aime24", "aime25", "amc23"])
def test_no_mutation_of_a_benchmark_gold_is_accepted(shared_data, name):
    assert_no_mutation_passes([str(row["answer"]) for row in read(shared_data / f"sets/{name}.jsonl")])
