"""Each example, run from a folder outside the checkout; and what a user's own code is refused for."""

import ast
import json
import logging
import runpy
import shutil
import signal
import subprocess
import sys
from itertools import batched
from pathlib import Path

import pytest
import torch
from reference import assert_close, saved_names
from safetensors.torch import load_file
from test_train import lines
from tiny import log_probs
from transformers import AutoModelForCausalLM

import pppo_megatron
from pppo_megatron.cli import main
from pppo_megatron.config import load_config

EXAMPLES = Path(__file__).parents[1] / "examples"
# With so large an ε, Adam's first step is −1000 × the gradient.
REVEALING = [
    "optimizer.lr=1e13",
    "optimizer.eps=1e10",
    "optimizer.weight_decay=0",
    "optimizer.max_grad_norm=1e9",
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples"))


def test_examples_import_only_public_names():
    for path in EXAMPLES.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pppo_megatron"):
                public = {"pppo_megatron": pppo_megatron, "pppo_megatron.methods": pppo_megatron.methods}
                assert {name.name for name in node.names} <= set(public[node.module].__all__)


@pytest.mark.megatron
@pytest.mark.slow
def test_rloos_gradient_on_two_ranks_matches_a_float64_transcription(small_run, toy_task, tmp_path):
    settings = ["algorithm.name=rloo.py:RLOO", "parallel.data=2", "steps=1", "validation.size=0", *REVEALING]
    assert main(["train", *small_run, *settings]) == 0
    model = AutoModelForCausalLM.from_pretrained(toy_task / "model", dtype=torch.float64)
    groups = list(batched(lines(tmp_path / "run/rollouts/step-000001.jsonl"), 8))
    for group in groups:
        rewards = [r["correct"] + sum(c["correct"] for c in r["continuations"]) for r in group]
        tokens = sum(len(record["output_ids"]) for record in group)
        for i, record in enumerate(group):
            advantage = rewards[i] - sum(rewards[:i] + rewards[i + 1 :]) / 7
            assert record["advantage"] == pytest.approx(advantage)
            prefix = log_probs(model, record["prompt_ids"], record["output_ids"])[
                : len(record["output_ids"]) * 15 // 100
            ]
            (-advantage * prefix.sum() / tokens / len(groups)).backward()
    before, after = (load_file(f / "model.safetensors") for f in (toy_task / "model", tmp_path / "run/hf"))
    want = saved_names((name, parameter.grad) for name, parameter in model.named_parameters())
    assert_close({name: (before[name] - after[name]) / 1000 for name in want}, want)


@pytest.mark.megatron
@pytest.mark.slow
def test_the_entropy_cut_ends_each_prefix_at_its_least_likely_token(small_run, toy_task, tmp_path):
    assert (
        main(
            ["train", *small_run, "algorithm.name=entropy_cut.py:EntropyCut", "algorithm.window=1", "steps=1"]
        )
        == 0
    )
    model = AutoModelForCausalLM.from_pretrained(toy_task / "model")
    records = lines(tmp_path / "run/rollouts/step-000001.jsonl")
    for record in records:
        first_half = log_probs(model, record["prompt_ids"], record["output_ids"])[
            : len(record["output_ids"]) // 2
        ]
        assert record["prefix_length"] == first_half.argmin() + 1 and len(record["continuations"]) == 8
    assert len({record["prefix_length"] for record in records}) > 2
    Path("entropy_cut.py").unlink()  # reading a run never runs its code
    assert main(["report", str(tmp_path / "run"), "--output", "report"]) == 0
    assert "EntropyCut" in Path("report/report.md").read_text()


@pytest.mark.megatron
@pytest.mark.slow
def test_continuations_are_trained_where_their_scores_differ(small_run, tmp_path):
    assert (
        main(["train", *small_run, "algorithm.name=train_continuations.py:TrainContinuations", "steps=1"])
        == 0
    )
    prefixes = continuations = 0
    for record in lines(tmp_path / "run/rollouts/step-000001.jsonl"):
        prefixes += record["prefix_length"] if record["advantage"] else 0
        if len({c["score"] for c in record["continuations"]}) > 1:
            continuations += sum(c["length"] for c in record["continuations"])
    line = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (
        continuations and line["trained_tokens"] == prefixes + continuations and line["log_prob_gap"] < 1e-4
    )


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("Answer: (2 + 3) * 4", 1),
        ("Answer: 2+3+4", 0.5),
        ("Answer: 4*5", 0.1),
        ("Answer: 2**3", 0),
        ("Answer: 4/(2-2)", 0),
        ("", 0),
    ],
)
def test_countdown_gives_partial_credit(response, score):
    assert (
        runpy.run_path("countdown.py")["reward"]("", response, None, numbers=[2, 3, 4], target=20)["score"]
        == score
    )


@pytest.mark.megatron
@pytest.mark.slow
def test_countdown_trains_on_two_columns_and_no_gold(toy_task, tmp_path):
    toy = [f"model.path={toy_task / 'model'}", "model.dtype=float32", "rollout.max_response_tokens=40"]
    small = ["steps=1", "rollout.questions_per_step=2", "logging.tensorboard=false"]
    assert main(["train", "countdown.yaml", *toy, *small, "data.instruction=max 1 2 3 + 4 5 6 7 ?"]) == 0
    line = lines(Path("runs/countdown/metrics.jsonl"))[-1]
    assert 0 < line["score"] <= 0.1 and line["verifier/readable"] > 0 and line["validation_score"] >= 0


@pytest.mark.megatron
@pytest.mark.slow
def test_a_script_needs_no_main_guard(toy_task):
    shutil.copytree(toy_task, "runs/toy-task")
    printed = subprocess.check_output([sys.executable, "from_python.py", "1"], text=True)
    assert printed.count("pppo: from") == printed.count("grpo: from") == 1
    assert Path("runs/grpo/hf/model.safetensors").exists()


@pytest.mark.megatron
@pytest.mark.slow
def test_train_runs_two_ranks_leaves_its_caller_alone_and_raises(small_run, tmp_path):
    def state():
        ours = logging.getLogger("pppo_megatron")
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), ours.handlers[:], ours.level

    before = state()
    settings = dict(word.split("=") for word in small_run[2:]) | {
        "toy_task": None,
        "output_dir": tmp_path / "run",
    }
    result = pppo_megatron.train("quickstart", settings | {"steps": 1, "parallel": {"data": 2}})
    assert result.metrics == lines(tmp_path / "run/metrics.jsonl") and result.model_dir == tmp_path / "run/hf"
    with pytest.raises(pppo_megatron.InputError, match="seed was 0"):
        pppo_megatron.train("quickstart", settings | {"seed": 1})
    with pytest.raises(pppo_megatron.InputError, match="did you mean"):
        pppo_megatron.train("quickstart", {"optimiser.lr": 1})
    assert state() == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_module", "absent_module"),
        ("class Other: ...", "no function or class named Mine"),
        ("class Mine: ...", "not a subclass"),
        ("class Mine(PPPO):\n    def advantages(self): ...", "advantages(self, rewards)"),
        (
            "class Mine(PPPO):\n    def cut(self, ids, log_probs, eta, more): ...",
            "cut(self, ids, log_probs, eta)",
        ),
        ("class Mine(PPPO):\n    class Settings: ...", "subclass of PPPO.Settings"),
    ],
)
def test_a_method_that_cannot_work_is_refused_at_once(source, message, capsys):
    Path("mine.py").write_text(f"from pppo_megatron.methods import PPPO\n{source}\n")
    assert main(["train", "quickstart", "algorithm.name=mine.py:Mine"]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.megatron
def test_a_verifier_that_names_a_missing_column_is_refused(small_run, tmp_path, capsys):
    assert main(["train", *small_run, "grading.verifier=countdown.py:reward"]) == 2
    assert "numbers" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_recipe_extends_another_by_name_or_by_a_path_beside_it():
    Path("sub").mkdir()
    Path("sub/a.yaml").write_text(
        "extends: quickstart\nalgorithm: {name: pppo, outputs: 4}\noptimizer: {eps: 1}"
    )
    Path("sub/b.yaml").write_text("extends: a.yaml\noptimizer: {lr: 2}")
    config = load_config("sub/b.yaml", ["steps=3"])
    assert (config.optimizer.lr, config.optimizer.eps, config.steps, config.checkpoint.every) == (2, 1, 3, 20)
    assert load_config("sub/b.yaml", ["algorithm.name=rloo.py:RLOO"]).algorithm.outputs == 4
    assert load_config("sub/b.yaml", ["algorithm.name=grpo"]).algorithm.outputs == 64
    Path("sub/a.yaml").write_text(json.dumps({"extends": "b.yaml"}))
    with pytest.raises(pppo_megatron.InputError, match="extends itself"):
        load_config("sub/b.yaml")
