"""What a run logs of its samples, and `pppo show`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import graded
from test_train import lines

from pppo_megatron.cli import main
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.methods.lock_in import best_split, lock_in
from pppo_megatron.rewards.verdict import EXHAUSTED
from pppo_megatron.training.metrics import cut_off_metrics
from pppo_megatron.training.monitor import terminal_line
from pppo_megatron.training.rollouts import write_rollouts
from pppo_megatron.types import Group, Output


def test_lock_in_is_the_intraclass_correlation_and_is_not_clipped():
    # Mean squares: 1.5 between prefixes and 1/6 within, for the first question alone.
    first = np.array([[1, 1, 1], [0, 0, 0], [1, 0, 0]], float)
    between, within = 3 * np.var(first.mean(1), ddof=1), np.var(first, axis=1, ddof=1).mean()
    assert lock_in([first]) == pytest.approx((between - within) / (between + 2 * within))
    assert lock_in([first, np.ones((3, 3)), np.zeros((3, 1))]) == pytest.approx(lock_in([first]))
    assert lock_in([np.array([[1, 0], [0, 1]], float)]) == -1
    assert lock_in([np.array([[1, 1], [0, 0]], float)]) == 1
    assert lock_in([np.full((4, 4), 0.1)]) is None and lock_in([]) is None


@pytest.mark.parametrize("rho", [0, 0.1, 0.6])
def test_lock_in_finds_a_planted_share_whatever_the_questions_difficulty_and_counts(rho):
    rng, scores = np.random.default_rng(0), []
    for _ in range(2000):
        noise = rng.normal(size=(8, rng.integers(2, 9))) * (1 - rho) ** 0.5
        scores.append(5 * rng.normal() + rng.normal(size=(8, 1)) * rho**0.5 + noise)
    assert lock_in(scores) == pytest.approx(rho, abs=0.015)


@given(st.floats(0.001, 1), st.floats(0.5, 0.95))
def test_the_suggested_split_costs_the_same_and_is_no_noisier_than_the_papers(rho, rest):
    def noise(continuations):
        return (rho + (1 - rho) / (continuations + 1)) * (1 + continuations * rest)

    budget = 8 * (1 + 8 * rest)
    outputs, continuations = best_split(rho, 1, rest, budget)
    assert abs(outputs - budget / (1 + continuations * rest)) <= 0.5
    assert continuations >= 1 and noise(continuations) <= noise(8) + 1e-12


def test_cut_offs_are_told_from_other_failures():
    kinds = [(1, False), (0, False), (0, True), (0, True), (0, True)]
    outputs = [Output([1], 1, verdict=graded(score), truncated=cut) for score, cut in kinds]
    assert cut_off_metrics(outputs) == {"cut_off_share_of_failures": 0.75, "accuracy_when_finished": 0.5}


def test_the_terminal_line_has_the_steps_total_and_the_time_left():
    figures = {"step": 3, "reward": 1, "exhausted_answers": 0, "step_seconds": 12, "sample_seconds": 11}
    assert (
        terminal_line(figures, 3700)
        == "step 3 | reward 1.00 | 12.0s (sample 11.0, train 0.0, sync 0.0) | 1:01:40 left"
    )
    assert "timed out 2" in terminal_line(figures | {"exhausted_answers": 2}, None)


@given(st.integers(0, 700))
def test_every_output_has_a_line_and_the_tokens_kept_are_bounded(tmp_path_factory, limit):
    path = tmp_path_factory.getbasetemp() / "bounded.jsonl"
    outputs = [Output([7] * 48, 9, verdict=graded(0)) for _ in range(3)]
    groups = [Group(Prompt(Problem(name, "?", "1"), [5, 6]), outputs[:], 99) for name in "abc"]
    groups[2].outputs.append(Output([7] * 48, 9, verdict=EXHAUSTED))
    write_rollouts(path, groups, limit)
    kept = [record["output_ids"] is not None for record in lines(path)]
    assert sum(kept) == min(limit // 50, 10) and len(kept) == 10 and kept[-1] == (limit >= 50)


def show(capsys, *words):
    capsys.readouterr()
    assert main(["show", *map(str, words)]) == 0
    printed = capsys.readouterr().out
    return [json.loads(line) for line in printed.splitlines()] if "--json" in words else printed


@pytest.mark.megatron
@pytest.mark.slow
def test_show_gives_what_the_model_wrote_and_the_dashboards_get_some(
    small_run, tmp_path, capsys, monkeypatch
):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run, logging = tmp_path / "run", ["logging.tensorboard=true", "logging.wandb_project=test"]
    assert main(["train", *small_run, "steps=2", "rollout.temperature=2", *logging]) == 0
    for name in ("hf", "hf-best", "checkpoints"):  # as early in a run
        shutil.rmtree(run / name)

    outputs, stored = show(capsys, run, "--step", 1, "--json"), lines(run / "rollouts/step-000001.jsonl")
    assert [output["advantage"] for output in outputs] == [record["advantage"] for record in stored]
    for output in outputs:
        digits = [int(word) for word in output["question"].split() if word.isdigit()]
        assert output["gold"] == str((max(digits[:3]) + sum(digits[3:])) % 10)
        assert len((output["prefix"] + output["text"]).split()) == output["length"]
        assert len(output["prefix"].split()) == output["prefix_length"]
        for response in (output, output["continuations"][0]):
            assert response["text"] and (response["answer"] != output["gold"] or response["correct"])
    assert any(output["answer"] == output["gold"] for output in outputs)
    wrong = [o for o in outputs if not o["correct"] and not o["truncated"]]
    assert wrong and show(capsys, run, "--step", 1, "--json", "--wrong") == wrong
    assert show(capsys, run, "--step", 1, "--json", "--cut-off") == [o for o in outputs if o["truncated"]]
    assert show(capsys, run, "--step", 1, "--json", "--right") == [o for o in outputs if o["correct"]]
    assert len(show(capsys, run, "--validation", "--json")) == 8 * 4
    assert main(["show", str(run), "--step", "7"]) == 2 and "steps 1, 2, and not" in capsys.readouterr().err

    tokenizer = run / "rollouts/tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"+"', '"\\u001b[2J"'))
    text = show(capsys, run)
    assert "\x1b" not in text and r"\x1b[2J" in text and text.count("⟦end of prefix⟧") == 3 * 8

    scores = np.array([[c["score"] for c in record["continuations"]] for record in stored]).reshape(4, 8, 8)
    assert lines(run / "metrics.jsonl")[1]["lock_in"] == pytest.approx(lock_in(list(scores)))
    question = outputs[0]["question"].encode()
    assert question in next(run.glob("tensorboard/*")).read_bytes()
    assert any(question in path.read_bytes() for path in run.glob("wandb/offline-*/**/*.table.json"))


def test_show_reads_a_run_of_format_1_with_or_without_its_data(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data/format-1", tmp_path / "old"))
    outputs = show(capsys, "run", "--json")
    assert [output["index"] for output in outputs] == [0, 1, 2, 3] * 3
    assert all(
        o["correct"] == (not o["truncated"] and o["gold"] in (o["prefix"] + o["text"]).split())
        for o in outputs
        if "</think>" not in o["prefix"] + o["text"]
    )
    assert "Step 2: 3 of 3 questions" in show(capsys, "run")
    assert "matches in 1 of 3 questions" in show(capsys, "run", "--question", outputs[0]["question_id"])
    Path("problems.jsonl").unlink()
    assert "max" in show(capsys, "run") and "Gold" not in show(capsys, "run")
