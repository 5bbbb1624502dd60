"""What a user's verifier is given and may return, the named rewards, and the loading of users' code."""

import pickle
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pppo_megatron.data.problem import Problem
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rewards.fingerprint import describe
from pppo_megatron.rewards.pool import Grader, extracted_answer
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.verdict import EXHAUSTED, UNFINISHED, Verdict, with_lowest_scores
from pppo_megatron.user_code import load_object, source_file

PATIENCE = 300
PROBLEM = Problem("7f3a", "What is 40 + 3?", "43")
VERIFIERS = """
import asyncio, math
import numpy

def evaluate(question, response):
    return eval(response)

def sees(question, response, gold, *, target, unit="none"):
    return repr((gold, target, unit)) == response

arrived = []

async def together(question, response, gold):
    arrived.append(response)
    while len(arrived) < 40:
        await asyncio.sleep(0.01)
    return int(response) / 2

async def blocks(question, response, gold):
    while response == "spin":
        pass
    await asyncio.sleep(0.1)
    return 1

def decorated(question, response, gold):
    return blocks(question, response, gold)

def needs_four(question, response, gold, target): ...
not_a_function = 3
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("verifiers") / "mine.py"
    path.write_text(VERIFIERS)
    return path


def grader_of(file, name, **settings):
    return Grader(GradingSettings(verifier=f"{file}:{name}", workers=1, **settings))


@pytest.fixture(scope="module")
def returning(file):
    with grader_of(file, "evaluate") as grader:
        yield lambda result: grader.submit(PROBLEM, result).result(PATIENCE)


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        ("0.5", Verdict(0.5, False)),
        ("-1", Verdict(-1, False)),
        ("2", Verdict(2, True)),
        ("True", Verdict(1, True)),
        ("numpy.True_", Verdict(1, True)),
        ("numpy.float32(0.25)", Verdict(0.25, False)),
        ("{'score': 0.9, 'acc': True, 'pred': '43'}", Verdict(0.9, True, figures={"acc": 1})),
        ("{'score': 3, 'correct': False, 'gap': math.nan}", Verdict(3, False, figures={"correct": 0})),
        ("{'score': 1, 'words': 12, 'steps': [1, 2]}", Verdict(1, True, figures={"words": 12})),
    ],
)
def test_what_a_verifier_may_return(returning, result, verdict):
    assert returning(result) == verdict


@pytest.mark.parametrize(
    "result", ["math.nan", "-math.inf", "None", "'1'", "[1]", "1j", "{'reward': 1}", "{'score': math.inf}"]
)
def test_any_other_result_stops_the_run_and_names_the_problem(returning, result):
    with pytest.raises(RunError, match=r"problem 7f3a \('What is 40 \+ 3\?'\).*finite number"):
        returning(result)


def test_a_verifier_gets_the_untouched_gold_and_its_columns(file):
    rows = [
        ({"gold": "a #### 4", "answer": "4", "columns": {"target": 5, "other": 0}}, ("a #### 4", 5, "none")),
        ({"gold": [], "answer": "[]", "columns": {"target": [1], "unit": "m"}}, ([], [1], "m")),
        ({"answer": "4", "columns": {"target": None}}, ("4", None, "none")),
        ({"answer": "", "columns": {"target": 5}}, (None, 5, "none")),
    ]
    with grader_of(file, "sees") as grader:
        assert (grader.columns, grader.optional_columns, grader.needs_gold) == (("target",), ("unit",), False)
        for fields, expected in rows:
            assert grader.submit(Problem("id", "q", **fields), repr(expected)).result(PATIENCE).correct


@pytest.mark.parametrize(("name", "cause"), [("needs_four", "keyword-only"), ("not_a_function", "function")])
def test_a_wrong_signature_is_bad_input(file, name, cause):
    with pytest.raises(InputError, match=f"grading.verifier.*{cause}"):
        grader_of(file, name)


def test_async_calls_wait_together(file):
    """None of the 40 returns before all have arrived in the one worker."""
    with grader_of(file, "together") as grader:
        futures = [grader.submit(PROBLEM, str(number)) for number in range(40)]
        assert [future.result(PATIENCE).score for future in futures] == [number / 2 for number in range(40)]


def test_an_async_call_that_blocks_the_others_is_the_only_one_blamed(file):
    with grader_of(file, "blocks", time_limit_seconds=0.6, timeout_is_wrong=True) as grader:
        futures = [grader.submit(PROBLEM, response) for response in ("a", "spin", "b")]
        assert [future.result(PATIENCE) for future in futures] == [
            Verdict(1, True),
            EXHAUSTED,
            Verdict(1, True),
        ]


def test_a_plain_function_may_return_a_coroutine(file):
    with grader_of(file, "decorated") as grader:
        assert grader.submit(PROBLEM, "a").result(PATIENCE).correct


def test_an_unfinished_response_reaches_a_verifier_only_on_request(file):
    with grader_of(file, "evaluate") as grader:
        assert grader.submit(PROBLEM, "0.5", truncated=True).result(PATIENCE) == UNFINISHED
        assert grader.submit(PROBLEM, "0.5 # <think>").result(PATIENCE) == UNFINISHED
    with grader_of(file, "evaluate", grade_unfinished=True) as grader:
        assert grader.submit(PROBLEM, "0.5 # <think>", truncated=True).result(PATIENCE).score == 0.5


@given(st.lists(st.floats(-10, 10)))
def test_running_into_the_cap_never_beats_finishing(scores):
    finished = [Verdict(score, score >= 1) for score in scores]
    unfinished, *same, exhausted = with_lowest_scores([UNFINISHED, *finished, EXHAUSTED])
    assert same == finished
    assert unfinished.score == exhausted.score == min([0, *scores])


def test_any_of_a_problems_golds_is_right():
    pytest.importorskip("math_verify")
    roots = Problem("id", "q", "7", other_answers=(r"\frac12",))
    letters = Problem("id", "q", "A", "choice", other_answers=("C",))
    with Grader(GradingSettings(workers=1)) as grader:
        asked = [(roots, "7"), (roots, "2/4"), (roots, "2"), (letters, "C"), (letters, "B")]
        verdicts = [grader.submit(problem, f"Answer: {text}").result(PATIENCE) for problem, text in asked]
    assert [verdict.score for verdict in verdicts] == [1, 1, 0, 1, 0]


def test_plain_math_verify_has_none_of_our_rules():
    pytest.importorskip("math_verify")
    responses = [r"$\boxed{86/2}$", r"$\boxed{44}$", r"$\boxed{x^2 + y^2 = 43}$"]
    with Grader(GradingSettings(verifier="math-verify", workers=1)) as grader:
        assert grader.needs_gold
        assert [grader.submit(PROBLEM, text).result(PATIENCE).score for text in responses] == [1, 0, 1]


def test_the_extracted_answer():
    assert extracted_answer(PROBLEM, r"\boxed{1}</think>So \boxed{\frac12}.") == r"\frac12"
    assert extracted_answer(PROBLEM, r"<think>\boxed{1}") is None
    assert extracted_answer(PROBLEM, "I give up.") is None
    assert extracted_answer(Problem("id", "q", "A", "choice"), "The answer is (C).") == "C"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory, after which nothing that was imported from it remains."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


def test_the_fingerprint_follows_the_content_and_not_the_path(workspace):
    (workspace / "paid.py").write_text("raise SystemExit('describing must not run me')")
    (workspace / "copy.py").write_text((workspace / "paid.py").read_text())
    spellings = ["paid:check", "paid.py:check", f"{workspace}/./paid.py:check", "copy.py:check"]
    (same,) = {describe(GradingSettings(verifier=name, workers=3)) for name in spellings}
    (workspace / "copy.py").write_text("edited = True")
    others = ["copy.py:check", "paid.py:other", "math-verify", "choice", None]
    assert len({same, *(describe(GradingSettings(verifier=name)) for name in others)}) == 6


@pytest.mark.parametrize("name", ["my_method.py", "json.py", "my-method.v2.py"])
def test_a_loaded_file_has_dataclasses_pickles_and_neighbours(workspace, name):
    (workspace / "code").mkdir()
    (workspace / "code/neighbour_of_mine.py").write_text("SIZE = 3")
    (workspace / "code" / name).write_text(
        "from __future__ import annotations\nimport dataclasses\nfrom neighbour_of_mine import SIZE\n"
        "@dataclasses.dataclass\nclass Thing:\n    size: int = SIZE\n"
    )
    thing = load_object(f"code/{name}:Thing")
    assert pickle.loads(pickle.dumps(thing())) == thing(3)
    assert load_object(f"{workspace}/code/{name}:Thing") is thing
    assert source_file(f"code/{name}:Thing") == workspace / "code" / name
    assert hasattr(sys.modules["json"], "loads")


def test_an_edited_file_is_loaded_afresh(workspace):
    for value in (1, 2):
        (workspace / "edited.py").write_text(f"value = {value}")
        assert load_object("edited.py:value") == value


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def (", "SyntaxError.*line 1"),
        ("\n1 / 0", r"ZeroDivisionError.*broken.py, line 2"),
        ("exit(1)", "SystemExit"),
    ],
)
def test_code_that_fails_to_load_is_bad_input(workspace, source, cause):
    (workspace / "broken.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        load_object("broken.py:name")


def test_a_file_loaded_by_path_does_not_hide_a_module_of_its_name(tmp_path, monkeypatch):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "namesake.py").write_text(f"WHERE = {folder!r}")
    assert load_object(f"{tmp_path}/first/namesake.py:WHERE") == "first"
    monkeypatch.chdir(tmp_path / "second")
    assert load_object("namesake:WHERE") == "second"
