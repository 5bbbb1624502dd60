"""What a resume refuses, what it lets through, and what a run never deletes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import assert_close
from safetensors.torch import load_file, save_file
from test_train import lines, results

from pppo_megatron.cli import main
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.training.trainer import Trainer

pytestmark = [pytest.mark.megatron, pytest.mark.slow]

GRPO = ["algorithm.name=grpo", "algorithm.outputs=4"]
VERIFIER = "def check(question, response, gold):\n    return response.split()[-1:] == [gold]\n"


@pytest.fixture
def train(small_run, capsys):
    """Runs `pppo train`, checks its exit status, and returns what it wrote to the terminal."""

    def run(*changes, status=0):
        got = main(["train", *small_run, *changes])
        errors = capsys.readouterr().err
        assert got == status, errors
        return errors

    return run


@pytest.fixture
def model(toy_task, tmp_path):
    return shutil.copytree(toy_task / "model", tmp_path / "model")


def steps_saved(run):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(run / "checkpoints"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_edited_verifier_is_refused_until_it_is_accepted_and_a_moved_one_is_the_same(train, tmp_path):
    (tmp_path / "a.py").write_text(VERIFIER)
    train(f"grading.verifier={tmp_path}/a.py:check", "steps=1")
    moved = (tmp_path / "a.py").rename(tmp_path / "b.py")
    train(f"grading.verifier={moved}:check", "steps=2")
    moved.write_text(VERIFIER.replace("==", "!="))
    assert "was trained with grading.verifier" in train(f"grading.verifier={moved}:check", status=2)
    train(f"grading.verifier={moved}:check", "accept_changed_code=true", "steps=3")
    assert list(lines(tmp_path / "run/metrics.jsonl")[-1]["changed_settings"]) == ["grading.verifier"]
    assert "accept_changed_code: " not in (tmp_path / "run/config.yaml").read_text()


def test_an_edited_method_is_refused(train, tmp_path):
    file = shutil.copy(Path(__file__).parents[1] / "examples/rloo.py", tmp_path / "mine.py")
    train(f"algorithm.name={file}:RLOO", "steps=1")
    file.write_text(file.read_text().replace("rewards - mean", "rewards + mean"))
    assert "was trained with algorithm.name" in train(f"algorithm.name={file}:RLOO", status=2)
    assert "was trained with algorithm.name" in train(status=2)


def test_other_weights_cannot_become_the_reference(train, model):
    train(*GRPO, f"model.path={model}", "steps=1")
    weights = load_file(model / "model.safetensors")
    save_file({name: tensor * 1.01 for name, tensor in weights.items()}, model / "model.safetensors")
    assert "does not hold the weights" in train(*GRPO, f"model.path={model}", status=2)


def test_a_resume_takes_the_models_description_from_its_checkpoint(train, model, tmp_path):
    train(f"model.path={model}", f"output_dir={tmp_path / 'unbroken'}")
    train(f"model.path={model}", "steps=2")
    edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    assert "model.path now has other rope_theta" in train(f"model.path={model}")
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")
    shutil.rmtree(model)
    train(f"model.path={model}", "steps=5")


def test_editing_the_stored_settings_does_not_change_what_the_run_is(train, tmp_path):
    train("steps=1")
    stored = tmp_path / "run/config.yaml"
    stored.write_text(stored.read_text().replace("seed: 0", "seed: 1"))
    assert "seed was 0 and is now 1" in train("seed=1", status=2)
    assert main(["train", str(stored), "steps=2"]) == 2


def test_the_manuals_remedies_are_let_through_and_recorded(train, toy_task, tmp_path):
    train("steps=2")
    before = load_file(tmp_path / "run/hf/model.safetensors")
    remedies = {
        "optimizer.lr": 0,
        "rollout.max_response_tokens": 30,
        "algorithm.updates": 2,
        "algorithm.prefix.patience": 1,
        "algorithm.suffix_weight": 0.1,
        "algorithm.importance_cap": 2,
        "grading.time_limit_seconds": 9,
    }
    given = [f"{key}={value}" for key, value in remedies.items()]
    respelt = [f"model.path={toy_task}/../{toy_task.name}/model/", f"data.train={toy_task}/./problems.jsonl"]
    assert "from step 3 on, optimizer.lr is 0.0" in train(*given, *respelt)
    assert [line.get("changed_settings") for line in lines(tmp_path / "run/metrics.jsonl")[2:]] == [
        None,
        remedies,
        None,
    ]
    assert_close(load_file(tmp_path / "run/hf/model.safetensors"), before, 0)
    assert "was given optimizer.lr=0.0" in train(*given[1:], "steps=5", status=2)  # forgotten, not chosen


def test_a_branch_draws_new_questions_and_outlives_its_parents_checkpoint(train, tmp_path):
    def questions(run):
        return [line["question_id"] for path in sorted(run.glob("rollouts/step-*")) for line in lines(path)]

    train(*GRPO, "checkpoint.keep_every=2")
    branch = [*GRPO, f"model.path={tmp_path}/run/checkpoints/step-000002"]
    train(*branch, f"output_dir={tmp_path / 'unbroken'}", "steps=2")
    train(*branch, f"output_dir={tmp_path / 'branch'}", "steps=1")
    shutil.rmtree(tmp_path / "run/checkpoints")
    train(*branch, f"output_dir={tmp_path / 'branch'}", "steps=2")
    assert questions(tmp_path / "branch") == questions(tmp_path / "run")[32:]
    assert (
        lines(tmp_path / "branch/metrics.jsonl")[-1]["kl"]
        == lines(tmp_path / "unbroken/metrics.jsonl")[-1]["kl"]
    )


def test_nothing_of_the_users_is_deleted(train, tmp_path):
    run, no_best = tmp_path / "run", ["validation.size=0", "checkpoint.every=1", "checkpoint.keep=1"]
    train(*no_best, "steps=1")
    theirs = [
        run / name for name in ("hf/README.md", "hf/q4.gguf", "hf/.git/HEAD", "checkpoints/step-000001/notes")
    ]
    for path in [*theirs, run / "hf/config.json"]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    first = (run / "hf/model.safetensors").read_bytes()
    train(*no_best, "steps=1")
    train(*no_best, "steps=2")
    (run / "checkpoints/step-000002").rename(tmp_path / "elsewhere")
    (run / "checkpoints/step-000002").symlink_to(tmp_path / "elsewhere")
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b"\0" * 99 + b"\n")
    train(*no_best, "steps=6", "checkpoint.keep_every=4")
    assert [path.read_text() for path in [*theirs, run / "hf/config.json"]] == ["mine"] * 5
    assert (run / "hf/model.safetensors").read_bytes() != first
    assert steps_saved(run) == [1, 2, 4, 6] and (tmp_path / "elsewhere/pppo.json").exists()
    assert [line["step"] for line in lines(run / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]


def test_the_best_model_is_a_trained_one_names_its_step_and_is_never_replaced_by_a_new_start(train, tmp_path):
    run = tmp_path / "run"
    train("optimizer.lr=0", "validation.top_k=1")  # every validation ties with the untrained model's
    assert json.loads((run / "hf-best/pppo-run.json").read_text())["step"] == 2
    for name in ("checkpoints", "hf", "rollouts"):
        shutil.rmtree(run / name)
    (run / "metrics.jsonl").unlink()
    for changes in ([], [f"model.path={run / 'hf-best'}"]):
        assert "lost its checkpoints" in train(*changes, status=2)


def test_steps_without_a_finite_gradient_stop_the_run_and_spare_the_last_good_checkpoint(
    train, tmp_path, monkeypatch
):
    keep_one = ["validation.size=0", "checkpoint.every=1", "checkpoint.keep=1"]
    train(*keep_one, "steps=1")
    shutil.rmtree(tmp_path / "run/hf")
    real = Trainer.update

    def poisoned(self, rows, objective, *rest):
        return real(
            self, rows, lambda *a: {k: v * torch.nan if k == "loss" else v for k, v in objective(*a).items()}
        )

    monkeypatch.setattr(Trainer, "update", poisoned)
    assert "not finite in 3 steps" in train(*keep_one, "steps=12", status=1)
    assert 1 in steps_saved(tmp_path / "run") and not (tmp_path / "run/hf").exists()


def test_steps_without_signal_stop_the_run(train, tmp_path):
    errors = train(
        "rollout.max_response_tokens=2", "validation.size=0", "steps=30", "checkpoint.every=99", status=1
    )
    assert "20 steps in a row had no signal" in errors and not (tmp_path / "run/hf").exists()


@pytest.mark.parametrize(
    ("number", "during"),
    [(signal.SIGINT, "sampling"), (signal.SIGTERM, "validation"), (signal.SIGTERM, "update")],
)
def test_a_signal_saves_the_last_finished_step_and_the_resume_is_exact(
    train, tmp_path, monkeypatch, number, during
):
    rarely = ["checkpoint.every=99", "algorithm.prefix.patience=1"]
    train(*rarely, f"output_dir={tmp_path / 'unbroken'}")
    updates, real_update, real_poll = [], Trainer.update, EmbeddedEngine.poll

    def update(*arguments):
        updates.append(1)
        if during == "update" and len(updates) == 3:
            signal.raise_signal(number)
        return real_update(*arguments)

    def poll(engine):
        if (during, len(updates)) in (("sampling", 3), ("validation", 2)):
            signal.raise_signal(number)
        return real_poll(engine)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", update)
        patch.setattr(EmbeddedEngine, "poll", poll)
        train(*rarely, status=128 + number)
    signal.signal(signal.SIGINT, handler)
    assert (
        steps_saved(tmp_path / "run")[-1] == lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == len(updates)
    )
    train(*rarely)
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")


def test_sigterm_to_every_process_saves_with_two_ranks(small_run, tmp_path):
    settings = ["steps=9999", "parallel.data=2", "checkpoint.every=9999", "validation.size=0"]
    command = [sys.executable, "-m", "pppo_megatron", "train", *small_run, *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as run:
        try:
            assert any(line.startswith(b"step 2 ") for line in run.stdout)
            os.killpg(run.pid, signal.SIGTERM)
            assert run.wait(120) == 143
        finally:
            run.kill()
    assert steps_saved(tmp_path / "run") == [lines(tmp_path / "run/metrics.jsonl")[-1]["step"]]


def test_a_run_folder_of_format_1_resumes_converts_and_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data/format-1", tmp_path / "old"))
    assert main(["report", "run", "--output", "report"]) == 0
    assert "33.3" in Path("report/report.md").read_text()
    assert main(["convert", "run/checkpoints/step-000002", "converted"]) == 0
    assert_close(load_file("converted/model.safetensors"), load_file("run/hf/model.safetensors"), 0)
    assert main(["train", "recipe.yaml", "seed=1"]) == 2
    assert main(["train", "run/config.yaml"]) == 0
    assert main(["train", "recipe.yaml", "steps=3", "validation.every=2"]) == 0
    assert main(["train", "recipe.yaml", "steps=4"]) == 0
    got, want = lines(Path("run/metrics.jsonl")), lines(Path("unbroken-metrics.jsonl"))
    for ours, theirs in zip(got[1:], want[1:], strict=True):
        for key in ("reward", "decoded_tokens", "trained_tokens", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)
    assert_close(load_file("run/hf/model.safetensors"), load_file("unbroken.safetensors"), 1e-4)
    assert main(["report", "run", "--output", "report"]) == 0
