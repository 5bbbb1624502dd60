"""Sets in the layouts that people have: each is read rightly, or refused by the name of the column in doubt."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pppo_megatron.cli.data import show
from pppo_megatron.data.choices import INSTRUCTION
from pppo_megatron.data.problem import Message
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings, as_in_format_1
from pppo_megatron.data.template import parse_template
from pppo_megatron.errors import InputError

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "schemas/expected.json").read_text())
LISTING = f"Which?\n\n(A) x\n(B) y\n(C) z\n\n{INSTRUCTION}"


def say(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def read(tmp_path):
    """Takes a list of rows, or a file's text."""

    def read(rows, name="a.jsonl", needs=None, **settings):
        text = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_problems(DataSettings(train=str(tmp_path / name), **settings), **needs or {})

    return read


def answers(problems):
    return [problem.answer for problem in problems]


@pytest.mark.parametrize("name", EXPECTED)
def test_layouts_of_well_known_sets(name):
    problems = read_problems(DataSettings(train=str(DATA / "schemas" / name)))
    questions = [problem.question.removesuffix(INSTRUCTION).split() for problem in problems]
    assert questions == [row["question"].split() for row in EXPECTED[name]["expected"]]
    assert answers(problems) == [row["answer"] for row in EXPECTED[name]["expected"]]
    assert problems[-1].other_answers == (("0.375",) if name.startswith("several") else ())
    assert problems[0].answer_type == ("choice" if name.startswith("options") else "math")


def test_svamp_is_read_with_its_bodies(shared_data):
    problems = read_problems(DataSettings(train=str(shared_data / "sets/svamp.json")))
    rows = json.loads((shared_data / "sets/svamp.json").read_text())
    whole = {f"{row['Body'].strip()}\n{row['Question'].strip()}" for row in rows}
    assert {problem.question for problem in problems} == whole


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        ({"passage": "P.", "question": "Q?", "answer": "9 (apples)"}, "P.\nQ?", "9"),
        ({"context": ["P.", "R."], "question": "Q?", "final_answer": ["1"]}, "P.\nR.\nQ?", "1"),
        ({"context": "#.#", "question": "Q?", "answer": 1}, "#.#\nQ?", "1"),
        ({"context": None, "body": "P.", "question": "P. Q?", "answer": 1}, "P. Q?", "1"),
        ({"question": "Which?", "choices": ["x", "y", "z"], "answer": 0}, LISTING, "A"),
        ({"question": "Which?", "choices": ["x", "y", "z"], "answer": 3}, LISTING, "C"),
        ({"question": "Which?", "choices": "['x' 'y' 'z']", "answer": "y"}, LISTING, "B"),
        ({"question": "Which?", "options": ["A)x", "B)y", "C)z"], "correct": "b"}, LISTING, "B"),
        (
            {"question": "Which?", "options": {"B": "y", "A": "x", "C": "z"}, "answer": None, "label": "C"},
            LISTING,
            "C",
        ),
        (
            {"question": "Which?", "choices": {"text": [*"xyz"], "label": [*"123"]}, "answerKey": "2"},
            LISTING,
            "B",
        ),
        ({"question": "Which?", "A": "x", "B": "y", "C": "z", "answer": "(B) y"}, LISTING, "B"),
        (
            {"question": "Which?", "option_1": "x", "option_2": "y", "option_3": "z", "answer": "z"},
            LISTING,
            "C",
        ),
        ({"question": "Which? A) x B) y", "options": ["x", "y"], "answer": "B"}, "Which? A) x B) y", "B"),
        ({"question": "Larger, 3 or 5?", "a": 3, "b": 5, "answer": 5}, "Larger, 3 or 5?", "5"),
        (
            {"question": "Q?", "options": [], "images": [], "context_id": "c", "n_options": 4, "answer": 1},
            "Q?",
            "1",
        ),
        ({"Problem": 1, "Question": "Q?", "Answer": 2}, "Q?", "2"),
        ({"problem": "2024-II-7", "question": "Q?", "answer": 2}, "Q?", "2"),
        (
            {"problem": "Q?", "prompt": [say("user", r"Q? Put the result in \boxed{}.")], "answer": 2},
            "Q?",
            "2",
        ),
        (
            {"problem": "Q?", "solution": r"Not \boxed{1} but $\boxed{\{\frac{1}{2}\}}$."},
            "Q?",
            r"\{\frac{1}{2}\}",
        ),
        ({"problem": "Q?", "solution": "We add them up. The answer is: 12"}, "Q?", "12"),
        ({"prompt": "Q?", "solution": "34"}, "Q?", "34"),
        ({"problem": "Q?", "answer": "We add up the two and are then done", "final_answer": "3"}, "Q?", "3"),
        ({"messages": [say("user", "Q?"), say("assistant", r"It is \boxed{4}.")]}, "Q?", "4"),
        ({"prompt": [say("user", [{"type": "text", "text": "Q?"}])], "target": 4}, "Q?", "4"),
        ({"problem": "Q?", "answer": r"['\frac{1}{2}', '\alpha']"}, "Q?", r"\frac{1}{2}"),
        ({"problem": "Q?", "answer": "[1, 2]"}, "Q?", "[1, 2]"),
    ],
)
def test_other_layouts(read, row, question, answer):
    [problem] = read([row])
    assert (problem.question, problem.answer) == (question, answer)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"problem": "Mia has 9 shells."}, "problem"),
        ({"prompt": "Mia has 9 shells. How many?"}, "prompt"),
        (
            {"prompt": [say("user", "Mia has 9."), say("assistant", "Yes."), say("user", "How many?")]},
            "prompt",
        ),
        ({"input": "9 shells"}, "input"),
        ({"table": "Mia | 9"}, "table"),
        ({"questionContext": "Mia has 9 shells."}, "questionContext"),
        ({"extra_info": {"options": ["eight", "nine"]}}, "extra_info.options"),
        ({"images": [{"path": "shells.png"}]}, "images"),
        ({"context": {"shells": 9}}, "context"),
        ({"options": {"tolerance": 0.1}}, "options"),
        ({"choices": ["x", "y", "z"]}, "choices"),  # is 1 the first or the second?
    ],
)
def test_a_doubt_stops_and_a_template_settles_it(read, more, named):
    rows = [{"question": "How many?", "answer": 1, **more}]
    with pytest.raises(InputError, match=f"(?s)'{named}'.*data.template"):
        read(rows)
    assert [problem.question for problem in read(rows, template="{question}")] == ["How many?"]


def test_numbers_are_no_questions(read):
    assert answers(read("Problem,Question,Answer\n1,Q?,2\n2,R?,3\n", "a.csv")) == ["2", "3"]
    with pytest.raises(InputError, match="'Problem' holds only numbers"):
        read("Problem,Wording,Answer\n1,Q?,2\n", "a.csv")


def test_a_column_that_only_a_late_row_has_is_read(read):
    rows = [{"question": "Q?", "answer": 1}] * 5000 + [{"body": "P.", "question": "Q?", "answer": 2}]
    assert [problem.question for problem in read(rows)] == ["Q?", "P.\nQ?"]


def test_all_rows_decide_where_places_count_from(read):
    rows = [{"question": f"Q{gold}?", "choices": [*"xyz"], "answer": gold} for gold in (1, 2, 0)]
    assert answers(read(rows)) == ["B", "C", "A"]


def test_latex_typed_into_json_with_one_backslash(read):
    typed = [
        r"\frac12",
        r"2\times3",
        r"\beta",
        r"\theta",
        r"\text{no}",
        r"x\neq 1",
        r"\tan x",
        r"\nu",
        r"\rho",
    ]
    text = "".join(f'{{"question": "Is ${tex}$ it?", "answer": "{tex}"}}\n' for tex in typed)
    assert [(p.question, p.answer) for p in read(text)] == [(f"Is ${tex}$ it?", tex) for tex in typed]
    meant = "It costs $5.\ne) none\n\tan apple\nu is a vector"
    assert read([{"question": meant, "answer": "1\n"}])[0].question == meant
    with pytest.raises(InputError, match="backslashes twice"):
        read(r'{"question": "Q?", "answer": "\sqrt2"}')


def test_placeholders_are_no_golds(read, caplog):
    golds = [
        "#N/A",
        "#DIV/0!",
        "#VALUE!",
        "#NAME?",
        "Err:502",
        "Proof",
        "nan",
        "2-Jan",
        "NA",
        "#FF0000",
        "None",
    ]
    text = "question,answer\n" + "".join(f"Is it {i}?,{gold}\n" for i, gold in enumerate(golds))
    assert answers(read(text, "a.csv")) == golds[-3:]
    assert "dropped 8 rows whose gold is a placeholder" in caplog.text


def test_decimal_commas(read):
    def golds(*cells, **settings):
        text = "question;answer\n" + "".join(f"Is it {i}?;{cell}\n" for i, cell in enumerate(cells))
        return answers(read(text, "a.csv", **settings))

    assert golds("1,5", "-1.234,5", "1,500", "(1,5)") == ["1.5", "-1234.5", "1.500", "(1,5)"]
    for unclear in (["1,500"], ["1,5", "0.5"], ["1,5", "1,2,3"]):
        with pytest.raises(InputError, match=r"data\.decimal_comma"):
            golds(*unclear)
        assert golds(*unclear, decimal_comma=False) == unclear
    assert golds("1,500", "1.500", "1\xa0500", decimal_comma=True) == ["1.500", "1500", "1500"]
    assert answers(read('question,answer\nRoots?,"1,5"\n', "a.csv")) == ["1,5"]


@pytest.mark.parametrize(
    ("template", "question"),
    [
        ("{Body} {question}", r"\frac{1}{question} {a} Q?"),
        (
            r"{question} Use \boxed{} or \boxed{answer} or \boxed{{}}.",
            r"Q? Use \boxed{} or \boxed{answer} or \boxed{}.",
        ),
        (r"\frac{a}{b} + \frac{{a}}{x^{n}} + {a}{b}", r"\frac{3}{0.50} + \frac{3}{x^{n}} + 30.50"),
        (r"{question} \{1, 2\} {1, 2} {{x}} \sqrt[3]{x}", r"Q? \{1, 2\} {1, 2} {x} \sqrt[3]{x}"),
        (r"{question}\n{nums} \neq {meta.unit}", "Q?\n[1, 2] \\neq cm"),
        ("{question}\n{options}", 'Q?\n["6", "7"]'),
    ],
)
def test_templates(read, template, question):
    row = r'"Body": "\\frac{1}{question} {a}", "question": "Q?", "a": 3, "b": 0.50, "nums": [1, 2]'
    row += ', "meta": {"unit": "cm"}, "options": ["6", "7"], "answer": 7'
    [problem] = read(f"{{{row}}}", template=template)
    assert (problem.question, problem.answer) == (question, "7")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{Bdy} {question}", "names {Bdy}"),
        ("{{question}}", "names no column"),
        ("{question} {answer}", "the gold"),
    ],
)
def test_bad_templates(read, template, cause):
    with pytest.raises(InputError, match=cause):
        read([{"question": "Q?", "answer": 1}], template=template)


@given(st.text(), st.text())
def test_no_cell_is_read_as_a_template(first, second):
    template = parse_template("<{a}|{b}>", {"a": "a", "b": "b"}.get, None)
    assert template.fill({"a": first, "b": second}) == f"<{first}|{second}>"


def test_system_messages_and_chats(read):
    chat = [say("system", "S."), say("user", "1+1?"), say("assistant", "2"), say("user", "Twice that?")]
    rows = [{"prompt": chat, "answer": 4}, {"prompt": [say("user", "Twice that?")], "answer": 6}]
    first, second = read(rows)
    assert (first.earlier, first.question) == (tuple(Message(**m) for m in chat[:-1]), "Twice that?")
    assert first.id != second.id and not second.earlier
    assert [p.earlier[0] for p in read(rows, system="T.")] == [("system", "T.")] * 2
    assert read(rows, system="")[0].earlier == first.earlier[1:]
    assert read(rows, system_role=False)[0].earlier == (("user", "S.\n\n1+1?"), ("assistant", "2"))
    assert read(rows, template="{prompt} Now.")[0].earlier == first.earlier
    for row in ({"system": "S."}, {"prompt": [say("system", "S."), say("user", "Q?")]}):
        assert read([{"question": "Q?", "answer": 1, **row}])[0].earlier == (("system", "S."),)


def test_a_verifier_gets_the_untouched_gold(read):
    golds = [" a #### 5", 0.5, [1, 2.5, "x"], {"tests": [{"in": 1}]}, "proof", True, None]
    rows = [{"question": f"Is it {i}?", "answer": gold} for i, gold in enumerate(golds)]
    problems = read(rows, needs={"for_verifier": True})
    assert repr([problem.gold for problem in problems]) == repr([golds[0], "0.5", *golds[2:]])
    assert read(rows[:1], needs={"for_verifier": True}, gold="answer")[0].gold == "5"
    assert read([{"question": "Q?"}], needs={"for_verifier": True})[0].gold is None


def test_a_verifier_gets_its_columns(read):
    rows = [{"question": "Q?", "nums": [1, n], "meta": {"k": 0.5}, "input": "hidden"} for n in (2, 3, 2)]
    needs = {"for_verifier": True, "columns": ["nums", "input"], "optional_columns": ["meta", "absent"]}
    first, second = read(rows, needs=needs)
    assert repr(first.columns) == repr({"nums": [1, 2], "input": "hidden", "meta": {"k": 0.5}})
    assert second.columns["nums"] == [1, 3]
    assert first.id != second.id and first.question_id == second.question_id
    with pytest.raises(InputError, match="the column 'target'"):
        read(rows, needs={"for_verifier": True, "columns": ["target"]})


def test_the_command_spells_out_terminal_escapes(tmp_path, capsys):
    row = {"question": "Red\x1b[31m\x9b\r\nand \u202e", "answer": "\x1b]0;title\x07"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    show(DataSettings(train=str(tmp_path / "a.jsonl")), as_json=False)
    shown = capsys.readouterr().out
    assert r"Red\x1b[31m\x9b\r" in shown and all(line.isprintable() for line in shown.split("\n"))


@pytest.mark.parametrize(
    "case", json.loads((DATA / "format_1_readings.json").read_text()), ids=lambda c: c["name"]
)
def test_an_old_run_reads_its_set_as_it_did(tmp_path, case):
    """`problems` is what version 0.1.0, which wrote format 1, read from each text."""
    (tmp_path / case["name"]).write_text(case["text"], encoding="utf-8")
    settings = as_in_format_1(DataSettings(train=str(tmp_path / case["name"]), **case["settings"]))
    for for_verifier in (False, True):
        problems = read_problems(settings, 3, case["need_golds"], for_verifier=for_verifier)
        assert [[p.id, p.question, p.answer, p.answer_type] for p in problems] == case["problems"]
        assert all(not p.earlier and (p.gold or "") == p.answer for p in problems)
