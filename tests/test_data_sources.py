"""Sets in several files, compressed or saved by `datasets`; and keeping one set's questions out of another."""

import gzip
import json
import runpy
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pppo_megatron.data.overlap import known_keys, question_key, without_problems
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings, as_in_format_1
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import OPEN_BENCHMARKS, benchmark_name
from pppo_megatron.evaluation.sets import SHIPPED_KEYS, without_benchmarks


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *questions):
    rows = [{"question": question, "answer": "025"} for question in questions]
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(train, **settings):
    return read_problems(DataSettings(train=train, **settings))


def questions(train, **settings):
    problems = read(train, **settings)
    assert {problem.answer for problem in problems} == {"025"}
    return [problem.question for problem in problems]


def test_lists_and_globs():
    write("a/1.jsonl", "P", "Q")
    write("a/2.parquet", "Q", "R")
    Path("a/README.md").write_text("Not a shard.")
    Path("b.csv").write_text("Problem;Final Answer\nS;025\n")
    assert questions("a/*") == questions("a") == ["P", "Q", "R"]
    assert questions(["b.csv", "**/*.parquet"]) == ["S", "Q", "R"]
    Path("a/3.jsonl").write_text("{")
    with pytest.raises(InputError, match=r"^a/3\.jsonl: line 1"):
        read("a")
    with pytest.raises(InputError, match=r"^c\*: no such file"):
        read(["b.csv", "c*"])


def test_a_folders_test_split_stays_out_of_training():
    write("set/data/train-00000-of-00002.parquet", "P")
    write("set/data/train-00001-of-00002.parquet", "Q")
    write("set/test/0.jsonl", "R")
    write("set/.cache/train.jsonl", "Hidden")
    assert questions("set") == ["P", "Q"]
    assert questions("set", split="test") == ["R"]
    write("set/more.jsonl", "S")
    with pytest.raises(InputError, match=r"more\.jsonl to none"):
        read("set")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl.gz", '{"question": "Q", "answer": "025"}'),
        ("a.json.bz2", '[{"question": "Q", "answer": "025"}]'),
        ("a.csv.zst", "\ufeffquestion;answer\r\nQ;025"),
    ],
)
def test_compressed_files(name, text):
    with pa.output_stream(name) as file:
        file.write(text.encode())
    assert questions(name) == ["Q"] and benchmark_name(name) == "a"


def test_broken_and_oversized_compressed_files():
    Path("cut.jsonl.gz").write_bytes(gzip.compress(b'{"question": "Q", "answer": 1}\n' * 1000)[:-20])
    with pytest.raises(InputError, match="cannot be read"):
        read("cut.jsonl.gz")
    Path("long.jsonl.gz").write_bytes(gzip.compress(b" " * 2**25))
    with pytest.raises(InputError, match="a line is over the limit"):
        read("long.jsonl.gz")


def test_arrow_files_and_save_to_disk():
    datasets = pytest.importorskip("datasets")
    train, test = (
        datasets.Dataset.from_dict({"question": [*qs], "answer": ["025"] * 2}) for qs in ("PQ", "RS")
    )
    train.save_to_disk("one", num_shards=2)
    datasets.DatasetDict(train=train, test=test).save_to_disk("two")
    with pa.ipc.new_file("feather.arrow", test.data.schema) as file:
        file.write(test.data.table)
    assert questions("one") == questions("one/*") == questions("two") == ["P", "Q"]
    assert questions("two", split="test") == questions("feather.arrow") == ["R", "S"]


def test_parquet_columns_for_a_verifier():
    row = {
        "prompt": "Q",
        "reward_model": {"ground_truth": {"numbers": [1, 2], "target": 3}},
        "info": {"k": 0.5},
    }
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    [problem] = read_problems(DataSettings(train="a.parquet"), columns=["info"], for_verifier=True)
    assert (problem.gold, problem.columns) == ({"numbers": [1, 2], "target": 3}, {"info": {"k": 0.5}})


def repeated(text, rows):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), [text])


@pytest.mark.parametrize(
    "column",
    [
        lambda: repeated("Q" * 900_000, 4096),
        lambda: pa.ListArray.from_arrays([0, 4096], repeated("Q" * 900_000, 4096)),
        lambda: pa.ListArray.from_arrays([0, 10**7], pa.repeat(True, 10**7)),
    ],
    ids=["one text in every row", "one text all through a list", "a long list"],
)
def test_a_tiny_parquet_file_that_stands_for_gigabytes(column):
    table = pa.table({"question": column()})
    table = table.append_column("answer", pa.repeat("1", len(table)))
    pq.write_table(table, "a.parquet", compression="zstd", store_schema=False, write_statistics=False)
    with pytest.raises(InputError, match="would expand to over"):
        read("a.parquet")


def test_a_tiny_parquet_file_of_shared_prefixes():
    table = pa.table({"question": pa.chunked_array([["Q" * 500_000]] * 300), "answer": ["1"] * 300})
    encoding = {"question": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, "a.parquet", use_dictionary=False, column_encoding=encoding, write_statistics=False)
    with pytest.raises(InputError, match="would expand to over"):
        read("a.parquet")


def test_a_validation_file_is_read_alike_and_left_out_of_training():
    write("train.jsonl", "Solve $z^{5}=1$.", "Solve x+1=0.", "Exit? #.#", "Exit? ..#")
    write("held.jsonl", "solve z^5 = 1", "Solve x-1=0.", "Exit? #.#", "Exit? ##.")
    settings = DataSettings(train="train.jsonl", system="Be brief.")
    held = read_problems(settings.for_sources("held.jsonl"))
    assert held[0].earlier == (("system", "Be brief."),)
    kept = without_problems(read_problems(settings), held)
    assert [problem.question for problem in kept] == ["Solve x+1=0.", "Exit? ..#"]


def test_the_shipped_keys_are_those_of_the_four_benchmarks(shared_data):
    key_lines = runpy.run_path(str(Path(__file__).parents[1] / "tools/benchmark_keys.py"))["key_lines"]
    lines = key_lines([str(shared_data / f"sets/{name}.jsonl") for name in OPEN_BENCHMARKS])
    assert len(lines) == 600
    assert [line for line in SHIPPED_KEYS.read_text().splitlines() if not line.startswith("#")] == lines


def test_a_local_copy_of_dapo_loses_its_benchmark_questions(shared_data):
    settings = DataSettings(train=str(shared_data / "sets/dapo_math_17k.parquet"))
    dapo = read_problems(settings)
    sets = {name: read(str(shared_data / f"sets/{name}.jsonl")) for name in OPEN_BENCHMARKS}
    kept = without_benchmarks(dapo, {"aime24": sets["aime24"]}, settings)

    def leaks(problems):
        keys = set(map(question_key, problems))
        return {name: sum(question_key(problem) in keys for problem in held) for name, held in sets.items()}

    assert leaks(dapo) == {"aime24": 0, "aime25": 0, "math500": 8, "amc23": 8}
    assert not any(leaks(kept).values()) and len(dapo) - len(kept) == 51
    assert without_benchmarks(dapo, {}, as_in_format_1(settings)) == dapo


def test_a_reworded_question_goes_and_a_similar_one_stays(shared_data):
    original = read(str(shared_data / "sets/amc23.jsonl"))[0]
    reworded = original.question[:150] + " Find the distance."
    rows = [
        (reworded, "27"),
        (f"{original.question} Give twice that.", "54"),
        (f"{reworded} Halve it.", "13.5"),
    ]
    Path("a.json").write_text(json.dumps([{"question": text, "answer": gold} for text, gold in rows]))
    assert [problem.answer for problem in without_benchmarks(read("a.json"), {})] == ["13.5"]


@pytest.mark.parametrize(
    ("wrapper", "settings"),
    [
        ("%s", {"template": "Task: {question}\nThink hard."}),
        ("%s", {"system": "Be brief.", "system_role": False}),
        ("%s\n\nPresent the answer in LaTex format: \\boxed{Your answer}", {}),
    ],
)
def test_a_benchmark_question_is_known_inside_other_words(shared_data, wrapper, settings):
    benchmark = read(str(shared_data / "sets/amc23.jsonl"))
    write("a.jsonl", wrapper % benchmark[0].question, "Ours?")
    settings = DataSettings(train="a.jsonl", **settings)
    problems = read_problems(settings)
    assert without_benchmarks(problems, {}, settings) == problems[1:]
    assert [question_key(problem) in known_keys(problems) for problem in benchmark[:2]] == [True, False]


def test_training_on_a_benchmark_takes_the_switch(shared_data):
    settings = DataSettings(train=str(shared_data / "sets/aime25.jsonl"))
    problems = read_problems(settings)
    with pytest.raises(InputError, match=r"AIME'25.*data\.drop_benchmarks=none"):
        without_benchmarks(problems, {}, settings)
    for which, kept in (("none", problems), ("evaluated", problems[5:])):
        changed = settings.model_copy(update={"drop_benchmarks": which})
        assert without_benchmarks(problems, {"mine": problems[:5]}, changed) == kept
