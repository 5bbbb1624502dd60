"""Whole runs through SGLang, and what is left when one ends badly."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from fleets import NEEDS_SERVERS, is_alive, started, sync, wait_until
from tiny import tiny_model

from pppo_megatron.errors import RunError

pytestmark = NEEDS_SERVERS


def train(small_run, *changes):
    command = [sys.executable, "-m", "pppo_megatron", "train", *small_run, "rollout.engine=sglang", *changes]

    def hear_ctrl_c():  # a background shell ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    return psutil.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0, preexec_fn=hear_ctrl_c)


def servers_of(run):
    """The processes that are outside the run's own process group, and so hear no Ctrl-C."""
    found = []
    for child in run.children(recursive=True):
        with suppress(ProcessLookupError):
            found += [child] * (os.getpgid(child.pid) != run.pid)
    return found


@pytest.mark.megatron
def test_two_trainer_ranks_train_through_a_server_until_ctrl_c(small_run, tmp_path):
    run = train(small_run, "parallel.tensor=2", "steps=1000", "optimizer.lr=1e-3")
    wait_until(lambda: (tmp_path / "run/rollouts/step-000004.jsonl").exists() or run.poll() is not None, 900)
    assert run.poll() is None, run.stderr.read()
    everything = run.children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)
    assert "Traceback" not in run.communicate(timeout=120)[1]
    assert run.returncode == 130
    wait_until(lambda: not any(map(is_alive, everything)), 30)

    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()[1:4]]
    assert [step["step"] for step in steps] == [1, 2, 3]
    for step in steps:
        assert step["grad_norm"] > 0 and step["log_prob_gap"] < 1e-4 and step["radix_hit_rate"] >= 0.95


def test_a_trainer_that_is_killed_while_its_server_starts_leaves_nothing(small_run):
    run = train(small_run)
    wait_until(lambda: len(servers_of(run)) >= 3 or run.poll() is not None)  # with workers still importing
    servers = servers_of(run)
    run.kill()
    run.communicate(timeout=120)
    assert len(servers) >= 3
    wait_until(lambda: not any(map(is_alive, servers)), 30)


def test_a_server_that_cannot_start_gives_its_reason(tmp_path):
    with (
        started(tiny_model(), tmp_path, flags=["--no-such-flag"]) as engine,
        pytest.raises(RunError, match=r"(?s)did not start.*server-0\.log.*--no-such-flag"),
    ):
        sync(engine, {})
