"""`pppo grade`."""

import json

import pytest

from pppo_megatron.cli.grade import grade_file
from pppo_megatron.errors import InputError
from pppo_megatron.rewards.settings import GradingSettings

VERIFIER = """
def check(question, response, gold, *, numbers, bonus=0):
    right = response == str(sum(numbers)) and gold in (None, "0.10", [1, {"a": 2.5}])
    return {"score": bonus + (1 if right else -1), "naïve\\x1b": len(response)}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(VERIFIER, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def grade(folder, capsys):
    def run(lines, **settings):
        (folder / "in.jsonl").write_text("\n".join(lines))
        grade_file("in.jsonl", GradingSettings(**settings))
        printed = capsys.readouterr().out
        assert "\x1b" not in printed
        return [json.loads(line) for line in printed.splitlines()]

    return run


def test_a_verifier_gets_the_lines_columns_and_its_scores_are_printed(grade):
    lines = [
        '{"response": "3", "numbers": [1, 2]}',
        '{"response": "4", "numbers": [1, 2]}',
        '{"response": "3", "numbers": [1, 2], "truncated": true}',
        '{"response": "3", "numbers": [3], "gold": 0.10, "bonus": 0.5}',
        '{"response": "3", "numbers": [3], "gold": [1, {"a": 2.5}]}',
    ]
    printed = grade(lines, verifier="mine.py:check")
    assert [line["score"] for line in printed] == [1, -1, -1, 1.5, 1]
    assert printed[0] == {"correct": True, "score": 1, "figures": {"naïve\x1b": 1}}


def test_a_missing_column_is_named(grade):
    with pytest.raises(InputError, match="line 1: there is no `numbers`"):
        grade(['{"response": "3"}'], verifier="mine.py:check")


def test_latex_typed_with_one_backslash_and_lists_of_golds(grade):
    lines = [
        r'{"gold": "\frac12", "response": "\\boxed{\\frac{1}{2}}"}',
        r'{"gold": "7", "response": "So \boxed{7}, from 3 and 4."}',
        r'{"gold": ["7", "9"], "response": "Answer: 9"}',
        r'{"gold": ["7", "9"], "response": "Answer: 8"}',
    ]
    assert [line["correct"] for line in grade(lines)] == [True, True, True, False]


def test_the_command_reads_files_as_saved_and_keeps_numbers_as_typed(folder, capsys):
    lines = [
        '{"gold": 12345678901234567890.5, "response": "Answer: 12345678901234567890.5"}',
        "",
        '{"gold": 1e-7, "response": "Answer: 0.0000001", "truncated": null}',
        '{"gold": 7, "response": "Answer: 7", "truncated": true}',
        '{"gold": "B", "response": "So\u2028the answer is B.", "answer_type": "choice", "id": 4}',
    ]
    (folder / "in.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    grade_file("in.jsonl", GradingSettings())
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert printed == [{"correct": correct, "score": float(correct)} for correct in (True, True, False, True)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'\n{"gold": "1"}', "line 2: `response`"),
        (b'{"gold": null, "response": "1"}', "`gold`"),
        (b'{"gold": " ", "response": "1"}', "`gold`"),
        (b'{"gold": "12", "response": "1", "answer_type": "choice"}', "letter"),
        (b'{"gold": "1", "response": "1", "answer_type": "code"}', "`answer_type`"),
        (b'{"gold": [1, 2], "response": "1"}', "list of numbers"),
        (b'{"gold": {"a": 1}, "response": "1"}', "`gold`"),
        (b'{"gold": "\\sqrt2", "response": "1"}', "backslashes doubled"),
        (b"\n", "empty"),
        (b"[1]", "not an object"),
        (b"gold,response", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        ("{}".encode("utf-16"), "UTF-8"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_command_names_what_is_wrong_with_a_file(folder, capsys, content, cause):
    if content:
        (folder / "in.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        grade_file("in.jsonl", GradingSettings())
    assert capsys.readouterr().out == ""
