"""`pppo train` from end to end: what it writes, how it resumes, and how it fails."""

import errno
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from reference import assert_close, graded, paper_loss
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pppo_megatron.cli import main
from pppo_megatron.data.problem import Prompt
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.types import Continuation, Group, Output

pytestmark = [pytest.mark.megatron, pytest.mark.slow]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def results(folder):
    """Everything that a run computes, without its timings."""
    metrics = [
        {k: v for k, v in row.items() if not k.endswith("_seconds")}
        for row in lines(folder / "metrics.jsonl")
    ]
    files = [*(folder / "rollouts").glob("step-*"), *folder.glob("hf*/model.safetensors")]
    return metrics, {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_the_quickstart_learns(small_run, tmp_path):
    assert main(["train", *small_run[:5]]) == 0
    metrics = lines(tmp_path / "run/metrics.jsonl")
    assert metrics[-1]["validation_accuracy"] - metrics[0]["validation_accuracy"] >= 0.2
    assert any((tmp_path / "run/tensorboard").iterdir())


def test_the_logged_step_is_the_papers_on_the_saved_rollouts(small_run, toy_task, tmp_path, capsys):
    assert (
        main(["train", *small_run, "steps=1", "rollout.temperature=1.3", "algorithm.prefix.start=0.35"]) == 0
    )
    assert "step 1 | reward" in capsys.readouterr().out
    first, metrics = lines(tmp_path / "run/metrics.jsonl")
    records = lines(tmp_path / "run/rollouts/step-000001.jsonl")
    assert (first["step"], metrics["step"], len(records)) == (0, 1, 32)

    def output(record):
        continuations = [
            Continuation(c["length"], verdict=graded(c["correct"])) for c in record["continuations"]
        ]
        return Output(record["output_ids"], 0, verdict=graded(record["correct"]), continuations=continuations)

    groups = [
        Group(Prompt(None, records[i]["prompt_ids"]), list(map(output, records[i : i + 8])), 28)
        for i in range(0, 32, 8)
    ]
    model = AutoModelForCausalLM.from_pretrained(toy_task / "model", dtype=torch.float64)
    loss, _ = paper_loss(model, model, groups, 0.35, 1.3)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-7)
    assert metrics["grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4
    )
    assert metrics["trained_tokens"] == sum(r["prefix_length"] for r in records if r["advantage"])
    assert metrics["decoded_tokens"] == sum(
        len(r["output_ids"]) + sum(c["length"] for c in r["continuations"]) for r in records
    )
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    assert not torch.equal(trained.lm_head.weight, model.lm_head.weight.float())
    assert AutoTokenizer.from_pretrained(tmp_path / "run/hf")("max 3").input_ids == [12, 3]


def test_eta_rises_in_a_run_that_does_not_learn(small_run, tmp_path):
    greedy = ["optimizer.lr=0", "validation.top_k=1", "validation.every=1", "algorithm.prefix.patience=2"]
    assert main(["train", *small_run, *greedy, "steps=5"]) == 0
    assert [row["eta"] for row in lines(tmp_path / "run/metrics.jsonl")] == [0.15, 0.15, 0.15, 0.2, 0.2, 0.25]


KILLED_AT = """
import os, signal, sys
from pppo_megatron.cli import main
from pppo_megatron.training import checkpoints, exports
{owner}.{name} = lambda *a, real={owner}.{name}: os.kill(os.getpid(), signal.SIGKILL) if {when} else real(*a)
main(sys.argv[1:])
"""


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(small_run, tmp_path):
    arguments = ["train", *small_run, "steps=6", "algorithm.prefix.patience=1", "checkpoint.keep=1"]
    assert main([*arguments, f"output_dir={tmp_path / 'unbroken'}"]) == 0
    for owner, name, when in [
        ("checkpoints", "seal", "a[1].step == 2"),  # during the first save
        ("checkpoints", "seal", "a[1].step == 4"),  # during a later one, with steps logged past the last
        ("exports", "write_weights", "a[0].name == '.hf.draft'"),  # during the final export
    ]:
        script = KILLED_AT.format(owner=owner, name=name, when=when)
        assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -signal.SIGKILL
        with (tmp_path / "run/metrics.jsonl").open("a") as file:
            file.write('{"step": 9, "lo')
    assert main(arguments) == 0
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")
    best = max(
        (r for r in results(tmp_path / "run")[0][1:] if "validation_accuracy" in r),
        key=lambda r: r["validation_accuracy"],
    )
    assert set(os.listdir(tmp_path / "run/checkpoints")) == {f"step-{step:06}" for step in {6, best["step"]}}


def test_a_checkpoint_resumes_in_other_layouts_and_serves_as_a_model(small_run, toy_task, tmp_path):
    arguments = ["train", *small_run, "validation.size=0", "optimizer.eps=1e-4"]
    assert main([*arguments, f"output_dir={tmp_path / 'single'}"]) == 0
    for steps, layout in enumerate(
        ["parallel.tensor=2", "parallel.pipeline=2", "parallel.data=2", "parallel.data=1"], 1
    ):
        assert main([*arguments, f"steps={steps}", layout]) == 0
    start, got, want = (
        load_file(f / "model.safetensors")
        for f in (toy_task / "model", tmp_path / "run/hf", tmp_path / "single/hf")
    )
    assert_close({n: got[n] - start[n] for n in start}, {n: want[n] - start[n] for n in start}, 1e-3)

    source = f"model.path={tmp_path / 'run/checkpoints/step-000004'}"
    assert main([*arguments, source, f"output_dir={tmp_path / 'next'}", "steps=1", "optimizer.lr=0"]) == 0
    assert_close(load_file(tmp_path / "next/hf/model.safetensors"), got, 0)


def test_a_folder_is_resumed_only_by_the_same_run(small_run, toy_task, tmp_path, capsys):
    data = shutil.copy(toy_task / "problems.jsonl", tmp_path)
    arguments, folder = ["train", *small_run, f"data.train={data}", "steps=2"], tmp_path / "run"
    assert main(arguments) == 0
    before = results(folder)

    def refused(message, *changes):
        assert main([*arguments, *changes]) == 2
        assert message in capsys.readouterr().err
        assert results(folder) == before

    refused("seed was 0 and is now 1", "seed=1")
    refused("already done 2", "steps=1")
    with RunFolder(folder).locked():
        refused("another run is using")
    (tmp_path / "config.yaml").write_text("mine")
    refused("would be overwritten", f"output_dir={tmp_path}")

    shard = next((folder / "checkpoints/step-000002").glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:5000] + b"!" + shard.read_bytes()[5001:])
    refused(f"damaged: {shard.name}")
    with open(data, "a") as file:
        file.write('{"question": "max 0 ?", "answer": "0"}\n')
    refused("data.train no longer gives")
    manifest = shard.with_name("pppo.json")
    manifest.write_text('{"format": 3}')
    refused("checkpoint format 3")
    shutil.rmtree(folder / "checkpoints")
    refused("lost its checkpoints")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.path=/no/such/model", "is not a folder"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("rollout.max_response_tokens=600", "512 positions"),
        ("parallel.pipeline=3", "2 layers"),
        ("parallel.expert=2", "0 experts"),
    ],
)
def test_bad_inputs_are_refused_before_anything_is_written(small_run, tmp_path, capsys, override, message):
    assert main(["train", *small_run, override]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_engine_with_stale_weights_stops_the_run(small_run, monkeypatch, capsys):
    real, first = EmbeddedEngine.load_weights, []

    def load_the_first_weights(self, tensors, version):
        first.extend((name, tensor.clone()) for name, tensor in tensors if version == 0)
        real(self, first, version)

    monkeypatch.setattr(EmbeddedEngine, "load_weights", load_the_first_weights)
    assert main(["train", *small_run, "optimizer.lr=0.01"]) == 1
    assert "at step 2 the trainer's and the engine's log-probs differ" in capsys.readouterr().err


def test_a_full_disk_loses_no_checkpoint(small_run, tmp_path, monkeypatch, capsys):
    assert main(["train", *small_run, "steps=2"]) == 0

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("torch.distributed.checkpoint.filesystem._write_item", full)
        assert main(["train", *small_run]) == 1
    assert "No space left on device" in capsys.readouterr().err.splitlines()[-1]
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000002"]
    assert main(["train", *small_run]) == 0


@pytest.mark.parametrize("kib", [1, 200, 600])
def test_a_write_that_the_system_refuses_is_one_message_and_the_run_goes_on_later(small_run, capsys, kib):
    """These limits stop the settings, the exported weights and the checkpoint."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (kib * 1024, before[1]))
    try:
        assert main(["train", *small_run, "steps=1"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    errors = capsys.readouterr().err
    assert "Traceback" not in errors and re.search("File too large|is the disk full", errors.splitlines()[-1])
    assert main(["train", *small_run, "steps=1"]) == 0


def test_a_port_in_use_is_one_message(small_run, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for name, value in {
            "RANK": 0,
            "WORLD_SIZE": 2,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }.items():
            monkeypatch.setenv(name, str(value))
        assert main(["train", *small_run]) == 1
    assert re.search(f"cannot meet.*{port}.*in use", capsys.readouterr().err)


def test_a_model_folders_own_code_is_never_run(small_run, toy_task, tmp_path):
    model = shutil.copytree(toy_task / "model", tmp_path / "model")
    (model / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {
        "AutoConfig": "theirs.A",
        "AutoModelForCausalLM": "theirs.B",
        "AutoTokenizer": ["theirs.C"] * 2,
    }
    for path in (model / "config.json", model / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    assert main(["train", *small_run, f"model.path={model}", "steps=1"]) == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("victim", "status", "message"),
    [("rank", 1, "killed by SIGKILL"), ("ctrl-c", 130, "interrupted"), ("parent", -9, "")],
)
def test_no_process_outlives_a_stopped_run(small_run, tmp_path, victim, status, message):
    command = [sys.executable, "-m", "pppo_megatron", "train", *small_run, "steps=9999", "parallel.data=2"]
    with (tmp_path / "errors").open("w") as errors:
        run = psutil.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        assert any(line.startswith(b"step 1 ") for line in run.stdout)
        family = run.children(recursive=True)
        if victim == "ctrl-c":
            os.killpg(run.pid, signal.SIGINT)
        else:
            (
                run if victim == "parent" else next(r for child in run.children() for r in child.children())
            ).kill()
        assert run.wait(60) == status
    finally:
        run.poll() is None and run.kill()
    deadline = time.monotonic() + 30
    while any(alive(process) for process in family):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    errors = (tmp_path / "errors").read_text()
    assert message in errors and "Traceback" not in errors and "Apex" not in errors


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_past_its_deadline_saves_and_can_go_on(small_run, tmp_path, capsys):
    assert main(["train", *small_run, f"deadline={time.time()}"]) == 0
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000001"] and not (tmp_path / "run/hf").exists()
    assert "finished" not in capsys.readouterr().err
    assert main(["train", *small_run, f"deadline={time.time() + 3600}"]) == 0
    assert f"finished at step 4; the model is in {tmp_path / 'run/hf'}" in capsys.readouterr().err
    assert [row["step"] for row in lines(tmp_path / "run/metrics.jsonl")] == [0, 1, 2, 3, 4]


def test_answers_too_long_to_grade_are_dropped_aloud(small_run, tmp_path, capsys):
    rows = [{"question": "max 1 ?", "answer": "1" * 1001}, {"question": "max 2 ?", "answer": "2"}]
    data = tmp_path / "long.jsonl"
    for count, status, message in ((1, 2, "every answer is over 1000"), (2, 0, "dropped 1 problems")):
        data.write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))
        assert main(["train", *small_run, f"data.train={data}", "steps=1"]) == status
        assert message in capsys.readouterr().err
