import re
from dataclasses import replace

import pytest
import torch

from pppo_megatron import cli
from pppo_megatron.cluster.doctor.checks import NotRun, SelfTests
from pppo_megatron.cluster.doctor.levers import LEVERS, Timing
from pppo_megatron.cluster.doctor.trials import Turns
from pppo_megatron.config import load_config
from pppo_megatron.kernels import fused_head
from pppo_megatron.model import te_guard
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine

pytestmark = pytest.mark.megatron
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the verdicts are those of a CPU")


def verdicts(capsys):
    return dict(re.findall(r"^(?:\+ )?(\w+) .*?  (pass|fail|not run here)", capsys.readouterr().out, re.M))


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as exit:
        cli.main([command, "--help"])
    assert exit.value.code == 0 and capsys.readouterr().out.startswith(f"usage: pppo {command}")


@pytest.mark.slow
@on_a_cpu
@pytest.mark.parametrize(
    "arguments", [[], ["qwen3-30b-a3b", "rollout.engine=embedded", "parallel.tensor=1", "parallel.data=1"]]
)
def test_a_sound_machine_passes(arguments, capsys):
    assert cli.main(["doctor", *arguments]) == 0
    passed = dict.fromkeys(["libraries", "trainer", "parallel", "embedded", "stock", "drafts", "FP8"], "pass")
    assert verdicts(capsys) == passed | dict.fromkeys(["Transformer", "shared", "memory"], "not run here")


@on_a_cpu
def test_each_kind_of_fault_fails(monkeypatch, capsys):
    """A library that cannot load, a wrong gradient, a crash, stale weights, and a lever that decodes wrongly."""
    accumulate, load = fused_head.accumulate, EmbeddedEngine.load_weights

    def load_badly(engine, tensors, version):
        scale = 1.01 if engine.decoding.drafts else 1
        weights = [(name, tensor * scale) for name, tensor in tensors]
        load(engine, vars(engine).setdefault("first_weights", weights), version)

    monkeypatch.setattr(te_guard, "load_error", lambda: "OSError: undefined symbol")
    monkeypatch.setattr(
        fused_head, "accumulate", lambda total, left, right: accumulate(total, left, 1.1 * right)
    )
    monkeypatch.setattr(SelfTests, "parallel", lambda self: 1 / 0)
    monkeypatch.setattr(EmbeddedEngine, "load_weights", load_badly)
    assert cli.main(["doctor", "model.dtype=float32"]) == 1
    failed = dict.fromkeys(["libraries", "trainer", "parallel", "embedded", "drafts"], "fail")
    assert (failed | {"stock": "pass"}).items() <= verdicts(capsys).items()


@pytest.mark.parametrize(
    ("changes", "passes"), [({}, True), ({"engine_freed": 5}, False), ({"trainer_freed": 9}, False)]
)
def test_memory_that_is_kept_fails(tmp_path, changes, passes):
    tests = SelfTests(load_config("qwen3-4b"), tmp_path)
    tests.gpus = 1
    tests._turns = replace(Turns([], 100, 90, optimizer_state=10, trainer_freed=10), **changes)
    assert tests.memory().passed == passes
    tests.config = load_config("qwen3-4b", ["rollout.sglang.placement=disaggregated"])
    with pytest.raises(NotRun):
        tests.memory()


@pytest.mark.parametrize(
    ("settings", "gpus", "tried"),
    [
        ([], 8, ("shared", 2, 2, 1)),
        (["tensor_parallel=4"], 8, ("shared", 2, 1, 2)),
        (["tensor_parallel=4", "sync=disk"], 1, ("disk", 1, 1, 1)),
        (["tensor_parallel=4", "placement=disaggregated", "nodes=2"], 8, ("broadcast", 1, 1, 2)),
        (["tensor_parallel=4", "placement=disaggregated"], 2, ("broadcast", 1, 1, 1)),
    ],
)
def test_the_fleet_is_cut_down_and_keeps_its_route(tmp_path, settings, gpus, tried):
    tests = SelfTests(
        load_config("qwen3-4b", [f"rollout.sglang.{setting}" for setting in settings]), tmp_path
    )
    tests.gpus = gpus
    rollout, ranks = tests.small_fleet()
    assert (rollout.sglang.route, ranks, rollout.sglang.servers, rollout.sglang.tensor_parallel) == tried


@pytest.mark.slow
@pytest.mark.sglang
@on_a_cpu
def test_a_sync_from_two_ranks_to_a_server_of_two(tmp_path):
    config = load_config("qwen3-4b", ["rollout.sglang.tensor_parallel=2", "model.dtype=float32"])
    passed, detail = SelfTests(config, tmp_path).engine()
    assert passed and "`shared` sync from 2 rank(s) to 1 server(s) of 2 rank(s)" in detail


def test_each_lever_is_timed_against_those_before_it(tmp_path):
    tests = SelfTests(load_config("qwen3-4b"), tmp_path)
    tests.gpus = 1
    for count, seconds in enumerate([0.012, 0.008, 0.010, 0.005]):
        tests._timings[LEVERS[:count]] = Timing(list(LEVERS[:count]), seconds, 0.01)
    assert [tests.lever(name).detail.partition("; ")[2] for name in LEVERS] == [
        "8.0 ms a pass, 1.50× as fast",
        "10.0 ms a pass, so they pay above 1.25 tokens a pass",
        "5.0 ms a pass, 2.00× as fast",
    ]


def test_fp8_without_transformer_engine_is_refused(capsys):
    assert cli.main(["doctor", "model.fp8=true", "model.transformer_engine=false"]) == 2
    assert "model.fp8 needs Transformer Engine" in capsys.readouterr().err
