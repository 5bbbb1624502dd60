"""A result belongs to its weights, prompts and grader, however the model was named and wherever it came from."""

import json
import os
import shutil
from pathlib import Path

import pytest
from test_train import lines

import pppo_megatron
from pppo_megatron import InputError
from pppo_megatron.cli import main
from pppo_megatron.config import EvalConfig
from pppo_megatron.evaluation.configuration import load_eval_config
from pppo_megatron.evaluation.evaluation import evaluate_model
from pppo_megatron.evaluation.origin import find_origin
from pppo_megatron.evaluation.results import OTHERS, Evaluation
from pppo_megatron.model import source
from pppo_megatron.ranks import run_ranks
from pppo_megatron.rollout.sampler import Sampler
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.provenance import Provenance

VERIFIER = """
def check(question, response, gold, *, bonus):
    right = response.split()[-1] == gold
    return {"score": 1.0 if right else float(bonus), "acc": right}
"""
QUICK = ["evaluation.samples=4", "evaluation.max_response_tokens=28"]


def write_in_two_columns(path, rows):
    """With columns that only the run's `data.template` and `data.answer_column` make sense of."""
    with path.open("w") as file:
        for row in rows:
            left, right = row["question"].split(" + ")
            print(json.dumps({"left": left, "right": right, "sum": row["answer"], "bonus": 0.25}), file=file)


@pytest.fixture(scope="module")
def trained(toy_task, tmp_path_factory):
    """A project with relative paths. Its run finished at step 2, and was stopped at step 3 of an extension."""
    project, rows = tmp_path_factory.mktemp("project"), lines(toy_task / "problems.jsonl")
    write_in_two_columns(project / "train.jsonl", rows[:40])
    write_in_two_columns(project / "test.jsonl", rows[40:52])
    (project / "verifier.py").write_text(VERIFIER)
    arguments = [
        *("train", "quickstart", "toy_task=null", f"model.path={toy_task / 'model'}", "output_dir=runs/mine"),
        *("data.train=train.jsonl", "data.template={left} + {right}", "data.answer_column=sum"),
        *("data.stop=[never]", "grading.verifier=verifier.py:check", "grading.time_limit_seconds=77"),
        *("rollout.questions_per_step=4", "validation.every=1", "optimizer.lr=1e-3", "checkpoint.keep=9"),
        *("evaluation.benchmarks=[test.jsonl]", "evaluation.every=1", *QUICK, "logging.tensorboard=false"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        assert main([*arguments, "steps=2"]) == 0
        assert main([*arguments, "steps=40", "deadline=1"]) == 0
    return project


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """A copy of it, seen from another working directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "project")


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(Path(__file__).parent / "data/format-1", tmp_path / "old")


def evaluated(model, benchmark, *words):
    assert main(["eval", str(model), str(benchmark), *QUICK, "output_dir=out", *words]) == 0
    (result,) = Evaluation.all_in(Path("out"))
    return result


def settings(model, **values):
    return load_eval_config(EvalConfig, str(model), values)


@pytest.mark.slow
@pytest.mark.megatron
def test_every_name_of_the_same_weights_gives_the_runs_own_result(project):
    run = project / "runs/mine"
    assert main(["convert", str(run / "checkpoints/step-000002"), "converted"]) == 0
    best = Provenance.read(run / "hf-best").step
    steps = {run: 3, run / "hf": 2, run / "hf-best": best, run / "checkpoints/step-000002": 2}
    steps |= {"converted": 2, shutil.copytree(run / "hf", "copied"): 2}
    weights = {}
    for model, step in steps.items():
        result = evaluated(model, project / "test.jsonl")
        (in_training,) = Evaluation.all_in(run / f"evaluations/step-{step:06}")
        for field in ("step", "weights", "basis", "accuracy", "score"):
            assert getattr(result, field) == getattr(in_training, field)
        assert result.step == step and result.trained_questions == 0
        assert 0 < result.accuracy.mean < 1
        finished = 1 - result.truncation_rate
        assert result.score == pytest.approx(result.accuracy.mean + 0.25 * (finished - result.accuracy.mean))
        weights[step] = result.weights
    assert weights[2] != weights[3]

    config = settings("copied")
    assert (config.data.stop, config.data.instruction, config.grading.time_limit_seconds) == (
        ("never",),
        "",
        77,
    )
    assert settings(run, **{"data.instruction": "Go."}).data.instruction == "Go."
    assert settings(run).output_dir == str(run / "eval")


@pytest.mark.slow
@pytest.mark.megatron
def test_a_cap_other_than_the_runs_is_pointed_out_unless_it_was_asked_for(project, capsys):
    run = project / "runs/mine"
    trained_cap = RunFolder(run).read_settings().rollout.max_response_tokens
    advice = f"give evaluation.max_response_tokens={trained_cap}"
    arguments = ["eval", str(run), str(project / "test.jsonl"), "evaluation.samples=1"]
    assert main(arguments) == 0
    assert advice in capsys.readouterr().err
    assert Evaluation.all_in(run / "eval")[0].cap > trained_cap
    for setting in (f"max_response_tokens={trained_cap + 1}", f"short_cap={trained_cap}"):
        assert main([*arguments, f"evaluation.{setting}"]) == 0
        assert advice not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.megatron
def test_the_validations_line_agrees_with_its_stored_samples(trained):
    line = lines(trained / "runs/mine/metrics.jsonl")[2]
    stored = lines(RunFolder(trained / "runs/mine").validation_of(2))
    assert line["validation_score"] == pytest.approx(sum(r["score"] for r in stored) / len(stored))
    assert line["validation_accuracy"] == pytest.approx(sum(r["correct"] for r in stored) / len(stored))
    assert line["validation_accuracy_low"] < line["validation_accuracy"] < line["validation_accuracy_high"]
    assert line["validation_kv_dtype"] == "auto" and line["evaluation_score/test"] > line["evaluation/test"]


@pytest.mark.slow
@pytest.mark.megatron
def test_samples_are_kept_and_graded_afresh(project, monkeypatch, capsys):
    model, benchmark = project / "runs/mine/hf", project / "test.jsonl"
    before = evaluated(model, benchmark)
    assert "Mean score" in capsys.readouterr().out
    monkeypatch.setattr(Sampler, "sample", lambda *_: pytest.fail("sampled again"))
    assert evaluated(model, benchmark) == before and not Path("out", OTHERS).exists()

    (project / "verifier.py").write_text(VERIFIER.replace("==", "!="))
    after = evaluated(model, benchmark)
    assert after.accuracy.mean == pytest.approx(1 - before.truncation_rate - before.accuracy.mean)
    assert after.sample_files == before.sample_files and after.basis != before.basis
    assert "the model was trained with" in capsys.readouterr().err
    assert {line.grader for line in after.read_samples(Path("out"))} == {after.conditions.grader}
    assert Evaluation.all_in(Path("out", OTHERS)) == [before]


@pytest.mark.slow
def test_a_raised_limit_changes_the_grades(old):
    (old / "verifier.py").write_text(
        "import time\ndef check(question, response, gold):\n    time.sleep(1)\n    return True\n"
    )
    words = ["evaluation.questions=1", "evaluation.samples=2", "grading.timeout_is_wrong=true"]
    hurried = evaluated(old / "run/hf", old / "benchmark.jsonl", *words, "grading.time_limit_seconds=0.2")
    patient = evaluated(old / "run/hf", old / "benchmark.jsonl", *words, "grading.time_limit_seconds=60")
    assert (hurried.accuracy.mean, hurried.exhausted, patient.accuracy.mean, patient.exhausted) == (
        0,
        2,
        1,
        0,
    )
    assert hurried.sample_files == patient.sample_files and hurried.basis != patient.basis


@pytest.mark.slow
@pytest.mark.megatron
def test_the_questions_that_the_run_trained_on_are_counted(project, toy_task, capsys):
    run = project / "runs/mine"
    drawn = [
        {r["question_id"] for r in lines(run / f"rollouts/step-00000{step}.jsonl")} for step in (1, 2, 3)
    ]
    # Spelt another way, and in the usual columns, to which the run's template does not apply.
    with open("usual.jsonl", "w") as file:
        for row in lines(toy_task / "problems.jsonl")[:52]:
            print(json.dumps(row | {"question": f"$ {row['question']} $", "bonus": 0}), file=file)
    assert evaluated(run / "hf", "usual.jsonl", "evaluation.samples=1").trained_questions == len(
        drawn[0] | drawn[1]
    )
    assert "the run trained on 8 of the 52 questions" in capsys.readouterr().err
    assert evaluated(run, "usual.jsonl", "evaluation.samples=1").trained_questions == len(set().union(*drawn))
    (run / "rollouts/step-000001.jsonl").unlink()
    assert evaluated(run, "usual.jsonl", "evaluation.samples=1").trained_questions is None

    assert main(["eval", str(run), str(toy_task / "problems.jsonl"), "output_dir=unwritten"]) == 2
    assert "'bonus'" in capsys.readouterr().err and not Path("unwritten").exists()


@pytest.mark.slow
@pytest.mark.megatron
def test_format_1_models_keep_their_runs_settings(old):
    run, cap = old / "run", "evaluation.max_response_tokens=24"
    (then,) = Evaluation.all_in(run / "eval")
    assert main(["convert", str(run / "checkpoints/step-000002"), "converted"]) == 0
    for model in (run, run / "hf", run / "hf-best", run / "checkpoints/step-000002", "converted"):
        result = evaluated(model, old / "benchmark.jsonl", cap)
        assert (result.step, result.accuracy) == (2, pytest.approx(then.accuracy))
    assert settings(run).grading.time_limit_seconds is None

    shutil.rmtree("out")
    respelt = (old / "problems.jsonl").read_text().replace(" ?", " ? ?")
    Path("respelt.jsonl").write_text(respelt)
    assert evaluated(run / "hf", "respelt.jsonl", "evaluation.samples=1").trained_questions == 6


@pytest.mark.slow
def test_two_ranks_sample_and_grade_again_as_one_does(old):
    overrides = {"evaluation.benchmarks": [old / "benchmark.jsonl"], "evaluation.samples": 4}
    config = settings(old / "run/hf-best", **overrides, **{"evaluation.max_response_tokens": 24})
    (then,) = Evaluation.all_in(old / "run/eval")
    for _ in range(2):
        (result,) = run_ranks(lambda: 2, evaluate_model, config)
        assert (result.step, result.accuracy) == (2, pytest.approx(then.accuracy))


def test_format_1_results_still_load_and_a_quick_one_leaves_them(old):
    (then,) = Evaluation.all_in(old / "run/eval")
    assert (then.step, then.weights, then.conditions) == (None, None, None)
    assert [line.gold for line in then.read_samples(old / "run/eval")][:2] == ["2", "4"]
    assert Evaluation.all_in(old / "run/evaluations/step-000002")[0].step == 2
    then.model_copy(update={"questions": 1, "partial": True, "weights": "new"}).save(old / "run/eval")
    assert Evaluation.all_in(old / "run/eval") == [then]


def test_the_untrained_best_of_format_1_is_named_step_0(old):
    metrics = old / "run/metrics.jsonl"
    metrics.write_text(
        metrics.read_text().replace('"validation_accuracy": 0.25', '"validation_accuracy": 0.1')
    )
    assert find_origin(old / "run/hf-best").find_step() == 0


def test_a_verifier_is_found_from_anywhere_and_as_a_module(old):
    wanted = f"{old / 'verifier.py'}:check"
    Path("verifier.py").write_text("a namesake in the working directory")
    Path("link").symlink_to(old / "run/hf")
    assert settings("old/run").grading.verifier == settings("link").grading.verifier == wanted
    name_the_verifier(old / "run", "verifier:check")
    assert settings("old/run/hf").grading.verifier == wanted


def name_the_verifier(run, reference):
    text = (Path(__file__).parent / "data/format-1/run/config.yaml").read_text()
    (run / "config.yaml").write_text(text.replace("verifier.py:check", reference))


def leave_a_mark(path):
    """A verifier that shows whether it has been imported."""
    path.write_text(f"open({str(Path('imported').absolute())!r}, 'w')\ndef check(q, r, gold): return 1\n")


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("run/hf/theirs.py:check", "inside a model's or a run's folder"),
        ("run.hf.theirs:check", "inside a model's or a run's folder"),
        ("model/theirs.py:check", "inside a model's or a run's folder"),
        ("timeit:timeit", "installed library"),
        ("builtins:print", "cannot be found"),
        ("gone.py:check", "cannot be found"),
    ],
)
def test_a_run_cannot_name_code_that_came_with_a_model_or_a_library(old, monkeypatch, reference, reason):
    monkeypatch.chdir(old)
    for path in ("run/__init__.py", "run/hf/theirs.py", "model/theirs.py"):
        leave_a_mark(Path(path))
    name_the_verifier(old / "run", reference)
    with pytest.raises(InputError, match=f"{reason}.*grading.verifier="):
        settings("run/hf")
    assert not Path("imported").exists()
    assert settings("run/hf", **{"grading.verifier": None}).grading.verifier is None


def test_a_run_that_was_downloaded_or_is_someone_elses_is_not_followed(old, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: old.stat().st_uid + 1)
        with pytest.raises(InputError, match="not your own"):
            settings(old / "run")
    (old / ".cache/huggingface/download").mkdir(parents=True)
    with pytest.raises(InputError, match="not your own"):
        settings(old / "run")


@pytest.mark.parametrize("from_the_hub", [False, True])
def test_a_strangers_model_keeps_its_wording_and_runs_no_code(old, monkeypatch, capsys, from_the_hub):
    """It names a verifier that it holds, and holds a run folder that would vouch for it."""
    theirs = shutil.copytree(old / "run/hf", Path("theirs").absolute())
    shutil.copytree(old / "run", theirs / "run")
    shutil.copy(old / "run/config.yaml", theirs)
    leave_a_mark(theirs / "verifier.py")
    recorded = find_origin(old / "run").settings.model_dump(mode="json")
    sources = dict.fromkeys(["weights", "verifier", "method", "columns"], "")
    Provenance(step=2, position=6, settings=recorded, sources=sources, working_directory=str(theirs)).write(
        theirs
    )
    monkeypatch.setattr(source, "snapshot_download", lambda *_, **__: theirs)

    model = "someone/model" if from_the_hub else theirs
    assert main(["eval", str(model), "old/benchmark.jsonl", "output_dir=out"]) == 2
    assert "grading.verifier=" in capsys.readouterr().err and not Path("out").exists()
    words = ["grading.verifier=old/verifier.py:check", "evaluation.max_response_tokens=24"]
    result = evaluated(model, "old/benchmark.jsonl", *words)
    assert (result.step, result.accuracy.mean) == (2, pytest.approx(1 / 3)) and not Path("imported").exists()


@pytest.mark.slow
def test_evaluate_from_python(old):
    overrides = {"evaluation.benchmarks": [old / "benchmark.jsonl"], "evaluation": {"samples": 4}}
    result = pppo_megatron.evaluate(old / "run/hf", overrides | {"evaluation.max_response_tokens": 24})
    (metrics,) = json.loads(json.dumps(result.metrics))
    assert (metrics["benchmark"], metrics["step"], metrics["accuracy"]) == (
        "benchmark",
        2,
        pytest.approx(1 / 3),
    )
    assert metrics["accuracy_low"] < 1 / 3 < metrics["accuracy_high"] and metrics["grader"].startswith(
        "check"
    )
    assert len(lines(result.output_dir / metrics["sample_files"][0])) == 3
    with pytest.raises(InputError, match="samples=0"):
        pppo_megatron.evaluate(old / "run", {"evaluation.samples": 0})
