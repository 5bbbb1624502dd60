"""`pppo eval` and `pppo probe`, their statistics, and keeping benchmarks out of training."""

import json
import random
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from test_train import lines, results
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import pppo_megatron
from pppo_megatron.cli import main
from pppo_megatron.config import load_config
from pppo_megatron.data.overlap import loose_key
from pppo_megatron.data.problem import Prompt
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.evaluation.benchmarks import BENCHMARKS
from pppo_megatron.evaluation.conditions import prompts_digest
from pppo_megatron.evaluation.contamination import count_trained_questions
from pppo_megatron.evaluation.probes import translate
from pppo_megatron.evaluation.results import OTHERS, Evaluation, LockIn, Transfer
from pppo_megatron.evaluation.sets import read_benchmarks, without_benchmarks
from pppo_megatron.evaluation.settings import EvaluationSettings
from pppo_megatron.evaluation.statistics import Estimate, accuracy, difference, pass_at, suggested_range
from pppo_megatron.model.source import ModelSource
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.verdict import UNFINISHED
from pppo_megatron.rollout.sampler import Sampler
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.rollouts import write_rollouts
from pppo_megatron.types import Group, Output


@pytest.fixture
def toy(toy_task, tmp_path):
    """The arguments of `pppo eval` and `pppo probe`."""
    rows = (toy_task / "problems.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "sums.jsonl").write_text("".join(rows[:24]))
    settings = [
        "data.instruction=",
        "model.dtype=float32",
        "evaluation.samples=8",
        "evaluation.max_response_tokens=28",
    ]
    return [
        str(toy_task / "model"),
        str(tmp_path / "sums.jsonl"),
        *settings,
        f"output_dir={tmp_path / 'out'}",
    ]


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_mean_over_subsets(grades, data):
    k = data.draw(st.integers(1, len(grades)))
    assert pass_at(k, [grades]) == pytest.approx(fmean(map(any, combinations(grades, k))))


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.2, 2), (5, 5)])
def test_the_interval_covers_the_true_accuracy(a, b):
    rng, covered = random.Random(0), []
    for _ in range(300):
        chances = [rng.betavariate(a, b) for _ in range(30)]
        found = accuracy([[rng.random() < chance for _ in range(32)] for chance in chances])
        covered.append(found.low <= a / (a + b) <= found.high)
    assert 0.91 < fmean(covered) < 0.99


@pytest.mark.parametrize("right", [0, 30])
def test_questions_that_do_not_differ_still_leave_doubt(right):
    want = stats.binomtest(right, 30).proportion_ci(method="wilson")
    assert accuracy([[bool(right)] * 32] * 30) == pytest.approx((right / 30, *want))


@pytest.mark.parametrize("questions", [3, 4, 12])
def test_a_difference_has_students_interval(questions):
    rng = random.Random(0)
    first, second = ([[rng.random() < p for _ in range(64)] for _ in range(questions)] for p in (0.6, 0.4))
    want = stats.ttest_rel(list(map(fmean, first)), list(map(fmean, second))).confidence_interval()
    assert difference(first, second)[1:] == pytest.approx(want)


def test_the_suggested_range_runs_from_the_rise_to_the_plateau():
    gaps = {0.05: 0.02, 0.1: 0.1, 0.15: 0.26, 0.25: 0.36, 0.35: 0.46, 0.5: 0.48}
    assert suggested_range({eta: Estimate(g, g - 0.05, g + 0.05) for eta, g in gaps.items()}) == (0.15, 0.35)
    assert suggested_range({eta: Estimate(g, g - 0.5, g + 0.5) for eta, g in gaps.items()}) is None


def test_an_evaluation_reports_its_saved_samples_and_resumes(toy, tmp_path, monkeypatch, capsys):
    arguments = ["eval", *toy, "evaluation.batch_samples=64", "evaluation.short_cap=20"]
    assert main([*arguments, f"output_dir={tmp_path / 'unbroken'}"]) == 0
    assert "avg@k at 20" in capsys.readouterr().out
    real, calls = Sampler.sample, []

    def interrupted_once(*given):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*given)

    monkeypatch.setattr(Sampler, "sample", interrupted_once)
    assert (main(arguments), main(arguments), len(calls)) == (130, 0, 4)
    (result,) = Evaluation.all_in(tmp_path / "out")
    assert [result] == Evaluation.all_in(tmp_path / "unbroken")

    records = [record for name in result.sample_files for record in lines(tmp_path / "out" / name)]
    graded = [text.endswith(f"Answer: {r['gold']} <end>") for r in records for text in r["responses"]]
    assert len(graded) == 24 * 8 and 0.2 < result.accuracy.mean == pytest.approx(fmean(graded))
    assert result.pass_at[8] == fmean(any(record["correct"]) for record in records)
    assert result.mean_length == pytest.approx(21, abs=0.1) and result.short_accuracy.mean == 0

    assert main([*arguments, "evaluation.short_cap=21"]) == 0 and len(calls) == 4
    assert Evaluation.all_in(tmp_path / "out")[0].short_accuracy == result.accuracy
    assert main([*arguments, "evaluation.max_response_tokens=20"]) == 0 and len(calls) == 7
    assert 1 in [other.truncation_rate for other in Evaluation.all_in(tmp_path / "out" / OTHERS)]


def test_a_quick_evaluation_never_overwrites_a_full_one(toy, tmp_path):
    out = tmp_path / "out"
    assert main(["eval", *toy, "evaluation.questions=3"]) == 0
    assert main(["eval", *toy]) == 0
    (full,) = Evaluation.all_in(out)
    for quicker in ("evaluation.questions=2", "evaluation.samples=2", "evaluation.max_response_tokens=22"):
        assert main(["eval", *toy, quicker]) == 0
        assert Evaluation.all_in(out) == [full] and full.questions == 24
    assert len({result.basis for result in [full, *Evaluation.all_in(out / OTHERS)]}) == 5


def test_unlike_evaluations_have_another_basis_and_say_why(toy, tmp_path, capsys):
    def evaluated(*words):
        assert main(["eval", *toy, "evaluation.samples=2", *words]) == 0
        return Evaluation.all_in(tmp_path / "out")[0]

    plain, drafted = evaluated(), evaluated("rollout.drafts=2")
    assert plain.basis == drafted.basis == evaluated("seed=1").basis
    assert (plain.levers, drafted.levers, drafted.accuracy) == ([], ["drafts"], plain.accuracy)
    for word in ("evaluation.temperature=1", "data.instruction=+", "grading.verifier=choice"):
        assert evaluated(word).basis != plain.basis
    assert "FP8" not in capsys.readouterr().out
    rounded = evaluated("rollout.kv_dtype=fp8")
    assert rounded.conditions.kv_dtype == "fp8" and rounded.sample_files != plain.sample_files
    assert "FP8 KV" in capsys.readouterr().out

    benchmark = Path(toy[1])
    benchmark.write_text("".join(json.dumps(row | {"answer": "77"}) + "\n" for row in lines(benchmark)))
    mended = evaluated()
    assert (mended.accuracy.mean, mended.sample_files) == (0, plain.sample_files)
    assert mended.basis != plain.basis

    (tmp_path / "out" / plain.sample_files[0]).write_text("{}")
    assert main(["eval", *toy, "evaluation.samples=2"]) == 2 and "is damaged" in capsys.readouterr().err


def test_the_cap_is_as_high_as_the_model_allows(toy, tmp_path):
    assert main(["eval", *toy, "evaluation.max_response_tokens=32768", "evaluation.questions=2"]) == 0
    assert Evaluation.all_in(tmp_path / "out")[0].cap == 512 - 10


@pytest.mark.slow
@pytest.mark.megatron
def test_evaluation_in_training_and_of_what_training_saves(small_run, toy, tmp_path, capsys):
    folder, held = tmp_path / "run", [f"evaluation.benchmarks=[{toy[1]}]", "evaluation.samples=8"]
    arguments = ["train", *small_run, *held, "optimizer.lr=1e-3", "steps=3"]
    assert main([*arguments, "evaluation.every=2"]) == 0
    assert "dropped 24 training questions" in capsys.readouterr().err
    measured = {
        row["step"]: row["evaluation/sums"]
        for row in lines(folder / "metrics.jsonl")
        if "evaluation/sums" in row
    }
    assert list(measured) == [0, 2, 3] and measured[0] != measured[3]
    assert main([*arguments, f"output_dir={tmp_path / 'plain'}"]) == 0
    assert results(folder)[1] == results(tmp_path / "plain")[1]

    assert main(["eval", str(folder), toy[1], "evaluation.samples=8"]) == 0
    assert Evaluation.all_in(folder / "eval")[0].accuracy.mean == measured[3]
    for model, step in (
        (toy[0], 0),
        (folder / "checkpoints/step-000003", 3),
    ):  # into one folder: nothing is stale
        assert main(["eval", str(model), *toy[1:]]) == 0
        assert Evaluation.all_in(tmp_path / "out")[0].accuracy.mean == measured[step]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("aime2024", "aime24, aime25"),
        ("elsewhere/sums.csv", "filed as 'sums'"),
        ("rollout.temperature=1", "set evaluation.temperature"),
        ("evaluation.benchmarks=[]", "names nothing"),
        ("probe.sweep=[1.5]", "probe.sweep"),
        ("probe.eta=0.2", "cannot spell 'wait'"),
        ("probe.finisher=/no/such/model", "is not a folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(toy, tmp_path, capsys, word, message):
    assert main(["probe", *toy, word]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_gated_benchmark_says_what_to_do(toy, monkeypatch, capsys):
    def refuse(*_):
        raise datasets.exceptions.DatasetNotFoundError("is a gated dataset")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    assert main(["eval", *toy, "gpqa_diamond"]) == 2
    assert "accept its terms at https://huggingface.co/datasets/Idavidrein/gpqa" in capsys.readouterr().err


def test_gpqas_choices_are_shuffled_by_the_seed(monkeypatch):
    wrong = {f"Incorrect Answer {i}": f"no {i}" for i in (1, 2, 3)}
    rows = [{"Question": f"Which of {i}?", "Correct Answer": "yes"} | wrong for i in range(40)]
    hub = {("Idavidrein/gpqa", "gpqa_diamond"): {"train": datasets.Dataset.from_list(rows)}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    settings = EvaluationSettings(benchmarks=["gpqa_diamond"])
    first, again, other = (read_benchmarks(settings, FormatSettings(), s)["gpqa_diamond"] for s in (0, 0, 1))
    assert first == again != other and [p.id for p in first] == [p.id for p in other]
    assert {p.answer for p in other} == set("ABCD") and all(f"({p.answer}) yes" in p.question for p in other)
    digests = [
        prompts_digest([Prompt(p, []) for p in problems], FormatSettings(), GradingSettings())
        for problems in (first, other, other[1:])
    ]
    assert digests[0] == digests[1] != digests[2]  # so runs of several seeds can be pooled
    assert without_benchmarks(first, {"gpqa": other[1:]}) == first[:1]


def test_training_on_dapo_drops_the_papers_benchmarks_unless_told_otherwise():
    assert set(load_config("qwen3-0.6b").evaluation.benchmarks) == BENCHMARKS.keys() - {"gpqa_diamond"}
    assert load_config("qwen3-0.6b", ["evaluation.benchmarks=[]"]).evaluation.benchmarks == ()
    assert load_config("quickstart").evaluation.benchmarks == ()


def test_the_loose_key_ignores_spelling_and_keeps_operators():
    assert loose_key(r"Solve $z^5 = \dfrac{1}{2}$.") == loose_key(r"solve \(z^{5}=\frac12\)")
    different = ["x+1", "x-1", "x^1", "x/1", "x<1", "x>1", r"x\le 1", "x1", "x=1.5", "x=15", "求 x", "解 x"]
    assert len(set(map(loose_key, different))) == len(different)


def test_the_benchmarks_problems_are_found_in_dapo(shared_data):
    def read(name):
        return read_problems(DataSettings(train=str(shared_data / "sets" / name)))

    dapo = read("dapo_math_17k.parquet")
    keys = {loose_key(problem.question) for problem in dapo}
    held = {name: read(f"{name}.jsonl") for name in ("aime24", "aime25", "amc23", "math500")}
    found = [sum(loose_key(p.question) in keys for p in problems) for problems in held.values()]
    assert found == [0, 0, 8, 8]


@pytest.mark.slow
def test_a_run_on_all_of_dapo_has_trained_on_the_questions_that_would_be_dropped(shared_data, tmp_path):
    def prompts(name):
        return [Prompt(p, [1]) for p in read_problems(DataSettings(train=str(shared_data / "sets" / name)))]

    run, output = RunFolder(tmp_path), Output([1], 1, verdict=UNFINISHED)
    write_rollouts(run.rollouts_of(1), [Group(p, [output], 1) for p in prompts("dapo_math_17k.parquet")], 0)
    held = {name: prompts(f"{name}.jsonl") for name in ("aime24", "amc23", "math500")}
    counts = count_trained_questions(held | {"unnamed": held["amc23"]}, run, 1, str)
    assert counts == {"aime24": 0, "amc23": 25, "math500": 12, "unnamed": 8}


def test_the_probe_finds_the_planted_lock_in(toy, tmp_path, capsys):
    assert main(["probe", *toy, "probe.sweep=[0.01, 0.05, 0.5]", "probe.words=[+]"]) == 0
    (result,) = LockIn.all_in(tmp_path / "out")
    assert result.cuts[0.01].gap.low < 0 < result.cuts[0.01].gap.high  # the prefixes are empty
    opening = result.cuts[0.05]  # one token, which nothing later repairs
    assert opening.right.low > 0.75 > result.unprompted.mean > 0.1 > opening.wrong.high - 0.2
    assert "algorithm.prefix.start=0.05" in capsys.readouterr().out
    (file,) = (name for name in result.sample_files if "word" in name)
    assert all(r["opening"].split()[3:] == ["+"] for r in lines(tmp_path / "out" / file))


@pytest.mark.slow
def test_prefixes_transfer_to_a_model_with_other_ids(toy, toy_task, tmp_path):
    from safetensors.torch import load_file, save_file

    other = shutil.copytree(toy_task / "model", tmp_path / "other")
    tokenizer, tensors = (
        json.loads((other / "tokenizer.json").read_text()),
        load_file(other / "model.safetensors"),
    )
    tokenizer["model"]["vocab"] |= {str(digit): 9 - digit for digit in range(10)}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:10] = embedding[:10].flip(0)
    save_file(tensors, other / "model.safetensors")

    overrides = dict(word.split("=") for word in toy[2:]) | {"evaluation.benchmarks": [toy[1]]}
    probed = pppo_megatron.probe(toy[0], overrides | {"probe.finisher": other, "evaluation.top_k": 1})
    (result,) = Transfer.all_in(probed.output_dir)
    assert probed.metrics[0]["together"] == result.together.mean and result.weights != result.finisher_weights
    assert 0.1 < result.together.mean == result.opener_alone.mean == result.finisher_alone.mean
    written, _, opened = (lines(tmp_path / "out" / name) for name in result.sample_files)
    assert [r["opening"].split() for r in opened] == [t.split()[:3] for r in written for t in r["responses"]]


def test_a_transferred_prefix_opens_its_thinking_once_or_not_at_all():
    def model(*added):
        tokenizer = Tokenizer(
            models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
        )
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        tokenizer.add_tokens(list(added))
        config = SimpleNamespace(vocab_size=tokenizer.get_vocab_size())
        return ModelSource(None, config, PreTrainedTokenizerFast(tokenizer_object=tokenizer), None)

    thinker, plain, closed = model("<think>"), model(), Prompt(None, [])
    opened = replace(closed, opens_thinking=True)
    ids = thinker.tokenizer.encode("<think>\nSo π")[:-1]  # cut inside a character
    assert translate(ids, thinker, closed, thinker, closed) == ids
    assert plain.decode(translate(ids, thinker, closed, plain, closed)) == "So "
    assert thinker.decode(translate(ids, thinker, closed, thinker, opened)) == "So "
    assert thinker.decode(translate(ids[2:], thinker, opened, thinker, closed)) == "<think>\nSo "
