import csv
import datetime
import json
import logging
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pppo_megatron.cli.data import show
from pppo_megatron.data import sources
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.errors import InputError

CLEAN = [("Add 20, 5.", "025"), ("Two\nlines; é?", "1/2"), ('A "code"?', "NA")]
CSV = 'question,answer\n"Add 20, 5.",025\n"Two\nlines; é?",1/2\n"A ""code""?",NA\n'
OBJECTS = [{"question": question, "answer": answer} for question, answer in CLEAN]
GPQA = ["Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def pairs(problems):
    return [(problem.question, problem.answer) for problem in problems]


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level(logging.INFO)

    def read(name, content, **settings):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(DataSettings(train=str(tmp_path / name), **settings))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "\n,\n" + CSV.replace("question,answer", " Question , ANSWER") + "\n,\n"),
        ("a.csv", CSV + "\ufeff" + CSV),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", 'question;answer\nAdd 20, 5.;025\n"Two\nlines; é?";1/2\nA "code"?;NA'),
        ("a.tsv", 'question\tanswer\nAdd 20, 5.\t025\n"Two\nlines; é?"\t1/2\nA "code"?\tNA'),
        ("a.jsonl", "\ufeff" + jsonl(OBJECTS).replace("\n", "\r\n\r\n")),
        ("a.jsonl", jsonl([{"question": "No answer key?"}, *OBJECTS])),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.json", jsonl(OBJECTS)),
        ("a[1].parquet", {"Problem": [q for q, _ in CLEAN], "Answer": [a for _, a in CLEAN]}),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert pairs(read(name, content)) == CLEAN


def test_json_answers_stay_as_written(read):
    written = ['"025"', "27.0", "0.10", "7", "1" + "0" * 29 + "1", '"2024-01-02"', '"NA"', "0", "false"]
    text = "".join(f'{{"question": "Q{i}", "answer": {answer}}}\n' for i, answer in enumerate(written))
    assert [problem.answer for problem in read("a.jsonl", text)] == [answer.strip('"') for answer in written]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([2**62 + 1, None, 0], [str(2**62 + 1), "0"]),
        ([27.0, float("nan"), 1e-7], ["27.0", "0.0000001"]),
        (pa.array([0.1, None, 27], pa.float32()), ["0.1", "27.0"]),
        ([datetime.date(2024, 1, 2), None, None], ["2024-01-02"]),
        ([["025"], [], None], ["025"]),
    ],
)
def test_parquet_answers_keep_their_value(read, column, expected):
    assert [p.answer for p in read("a.parquet", {"question": list("abc"), "answer": column})] == expected


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r#"), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv_file(tmp_path_factory, rows, delimiter):
    rows = [(f"{i}: {question}".strip(), answer.strip()) for i, (question, answer) in enumerate(rows)]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert pairs(read_problems(DataSettings(train=str(path)))) == rows


def test_every_row_is_accounted_for(read, caplog):
    text = "question,answer\n1 + 1?,2\n1+1?,2\n1+1?,2\nWhich?,3\nWhich ?,4\n,5\nNone?,\nLast?,x #### 6\n"
    assert pairs(read("a.csv", text)) == [("1 + 1?", "2"), ("Last?", "6")]
    for notice in (
        "read 8 rows",
        "dropped 2 rows with an empty question or answer (such as row 7, 8)",
        "dropped 2 rows that give one question conflicting answers (such as row 5, 6)",
        "merged 2 duplicate rows, kept 2 problems",
    ):
        assert notice in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "number"),
    [
        ("a.csv", 'question,answer\n"Two\nlines",1\nNone?,\n', 3),
        ("a.csv", ",\nquestion,answer\nQ,1\nNone?,\n", 4),
        ("a.csv", "sep=;\nquestion;answer\nQ;1\nNone?;\n", 3),
        ("a.jsonl", jsonl([{"question": "Q", "answer": 1}, {"question": "None?"}]), 2),
    ],
)
def test_a_dropped_row_has_the_number_that_its_editor_shows(read, caplog, name, text, number):
    read(name, text)
    assert f"(such as row {number})" in caplog.text
    assert "merged" not in caplog.text


def test_named_columns(read):
    text = jsonl([{"question": "no", "task": "Which?", "meta": {"gold": "B"}}])
    [problem] = read("a.jsonl", text, question_column="task", answer_column="meta.gold", answer_type="choice")
    assert (problem.question, problem.answer, problem.answer_type) == ("Which?", "B", "choice")


def test_a_question_has_one_id_whatever_surrounds_it(read):
    wrapped = 'Café: 1+1?\n\nRemember to put your answer on its own line after "Answer:".'
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": wrapped}]
    text = jsonl([{"prompt": chat, "reward_model": {"ground_truth": "2"}}])
    [plain] = read("a.csv", "question,answer\nCafe\u0301: 1 + 1?,2\n")
    [stripped], [kept] = read("a.jsonl", text), read("a.jsonl", text, instruction="")
    assert plain.id == stripped.id == kept.id
    assert (stripped.question, kept.question) == ("Café: 1+1?", wrapped)


def test_gpqa_becomes_lettered_choices(read):
    rows = [f"Question {i}?,right,one,two,three" for i in range(40)]
    problems = read("a.csv", "\n".join([",".join(GPQA), *rows]))
    for problem in problems:
        assert problem.answer_type == "choice"
        assert f"\n({problem.answer}) right\n" in problem.question
        assert all(f") {wrong}\n" in problem.question for wrong in ("one", "two", "three"))
    assert {problem.answer for problem in problems} == set("ABCD")
    assert read("b.csv", "\n".join([",".join(GPQA), *rows[::-1]])) == problems[::-1]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_an_edit_is_seen_even_with_the_same_size_and_time(read, tmp_path, name):
    for answer in "12":
        content = (
            f"question,answer\nQ,{answer}" if name == "a.csv" else {"question": ["Q"], "answer": [answer]}
        )
        read(name, content)
        os.utime(tmp_path / name, (0, 0))
        assert pairs(read_problems(DataSettings(train=str(tmp_path / name)))) == [("Q", answer)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "My problems\n" + CSV, "title above the header"),
        ("a.csv", "My problems,\n" + CSV, "title above a header"),
        ("a.csv", "question,answer\nAdd 1,000 and 1,1001\n", "line 2 has 3 cells"),
        ("a.csv", 'question,answer\nQ,1\n"Open,2\nR,3\n', "line 3 is not valid CSV"),
        ("a.csv", "question,answer,Answer\nQ,1,2\n", "could each hold the answer"),
        ("a.csv", "question,gold\nQ,1\n", "data.answer_column"),
        ("a.csv", "question,answer\nQ,\n", "none of its 1 rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", CSV.encode("cp1252"), 'not UTF-8.*"CSV UTF-8"'),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", jsonl(OBJECTS) + '{"question": \n', "line 4 is not valid JSON"),
        ("a.jsonl", '{"question": "Q", "answer": 1, "answer": 2}', "repeats a key"),
        ("a.jsonl", '{"question": "Q", "answer": [1, 2]}', "row 1: expected one text or number"),
        ("a.jsonl", '{"question": "Q\\ud83d", "answer": 1}', "row 1: .*surrogates"),
        (
            "a.jsonl",
            jsonl([{"prompt": [{"role": "assistant", "content": "Q"}], "answer": 1}]),
            "end with a user",
        ),
        ("a.jsonl", jsonl([{"question": "Q" * 1_000_001, "answer": 1}]), "limit of 1,000,000"),
        ("a.jsonl", '{"a":' * 33 + "1" + "}" * 33, "nested more than 32"),
        ("a.json", "[" * 200_000, "nested more than 32"),
        ("a.json", '["Q"]', "must be a JSON object"),
        ("a.parquet", "question,answer", "cannot be read"),
        ("a.xlsx", "", 'ends in .parquet.*"CSV UTF-8"'),
        ("a.csv", "Country,Capital,,\nPeru,Lima,,\n", r"among \['Country', 'Capital'\]"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_files_get_a_message_that_names_the_cause(read, name, content, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "size", "cause"), [("a.json", 2**28 + 1, "256 MiB"), ("a.jsonl", 2**30, "a line is over")]
)
def test_huge_files_are_refused(tmp_path, name, size, cause):
    with (tmp_path / name).open("wb") as file:
        file.truncate(size)
    with pytest.raises(InputError, match=cause):
        read_problems(DataSettings(train=str(tmp_path / name)))


@pytest.mark.parametrize("name", ["sets/train.jsonl", "sets/train.xlsx", "train", "here/train", "./a/b"])
def test_a_missing_file_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="no such file"):
        read_problems(DataSettings(train=name))


@pytest.fixture
def offline_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_an_unreachable_hub_set(offline_datasets):
    with pytest.raises(InputError, match=r"(?s)owner/set-v1\.5: could not be loaded from the .*HF_TOKEN"):
        read_problems(DataSettings(train="owner/set-v1.5"))


def test_splits_of_a_set_laid_out_as_on_the_hub(offline_datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "is_hub_id", lambda name: True)
    for folder, splits in {"one": ["test"], "two": ["test", "train"]}.items():
        (tmp_path / folder).mkdir()
        for split in splits:
            row = {"prompt": [{"role": "user", "content": split}], "reward_model": {"ground_truth": "025"}}
            pq.write_table(pa.Table.from_pylist([row]), tmp_path / folder / f"{split}.parquet")

    def read(folder, **settings):
        return pairs(read_problems(DataSettings(train=str(tmp_path / folder), **settings)))

    assert read("one") == read("two", split="test") == [("test", "025")]
    assert read("two") == [("train", "025")]
    with pytest.raises(InputError, match=r"data\.split to one of: train, test"):
        read("two", split="dev")


@pytest.mark.parametrize(
    ("name", "count", "first_answer"),
    [
        ("aime24.jsonl", 30, "204"),
        ("aime25.jsonl", 30, "70"),
        ("amc23.jsonl", 40, "27.0"),
        ("math500.jsonl", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("gsm8k_test.jsonl", 1319, "18"),
        ("dapo_math_17k.parquet", 16921 - 15, "34"),
    ],
)
def test_real_sets_need_no_settings(shared_data, name, count, first_answer):
    problems = read_problems(DataSettings(train=str(shared_data / "sets" / name)))
    assert (len({problem.id for problem in problems}), problems[0].answer) == (count, first_answer)
    assert not any("Answer:" in problem.question for problem in problems)


def test_the_command_shows_problems(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(CSV + "More?,4\n", encoding="utf-8")
    show(DataSettings(train=str(tmp_path / "a.csv")), as_json=False)
    shown = capsys.readouterr().out
    assert shown.startswith("4 problems") and "Gold (math): 025" in shown and "1 more" in shown


def test_the_command_prints_only_json_and_imports_no_torch(tmp_path):
    pq.write_table(pa.Table.from_pylist(OBJECTS * 2), tmp_path / "a.parquet")
    script = (
        "import sys; from pppo_megatron.cli.data import DataSettings, show as run; "
        "run(DataSettings(train=sys.argv[1]), True); assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.parquet"], text=True)
    assert printed == jsonl(OBJECTS)
