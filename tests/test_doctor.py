import re

import pytest
import torch

from pppo_megatron import cli
from pppo_megatron.cluster.doctor.checks import NotRun, SelfTests
from pppo_megatron.config import load_config
from pppo_megatron.kernels import fused_head
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine

pytestmark = pytest.mark.megatron


def verdicts(capsys):
    return dict(re.findall(r"^(\w+) .*?  (pass|fail|not run here, because)", capsys.readouterr().out, re.M))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the verdicts are those of a CPU")
@pytest.mark.parametrize(
    "arguments", [[], ["qwen3-30b-a3b", "rollout.engine=embedded", "parallel.tensor=1", "parallel.data=1"]]
)
def test_a_sound_machine_passes(arguments, capsys):
    assert cli.main(["doctor", *arguments]) == 0
    not_run = dict.fromkeys(["Transformer", "shared", "memory"], "not run here, because")
    assert verdicts(capsys) == dict.fromkeys(["trainer", "parallel", "embedded"], "pass") | not_run


def test_a_wrong_gradient_stale_weights_and_a_crash_each_fail(monkeypatch, capsys):
    accumulate, load = fused_head.accumulate, EmbeddedEngine.load_weights
    monkeypatch.setattr(
        fused_head, "accumulate", lambda total, left, right: accumulate(total, left, 1.1 * right)
    )
    monkeypatch.setattr(
        EmbeddedEngine, "load_weights", lambda self, tensors, version: version or load(self, tensors, 0)
    )
    monkeypatch.setattr(SelfTests, "parallel", lambda self: 1 / 0)
    assert cli.main(["doctor", "model.dtype=float32"]) == 1
    assert dict.fromkeys(["trainer", "parallel", "embedded"], "fail").items() <= verdicts(capsys).items()


@pytest.mark.parametrize(("engine", "trainer", "passes"), [(90, 10, True), (5, 10, False), (90, 9, False)])
def test_memory_that_is_kept_fails(monkeypatch, tmp_path, engine, trainer, passes):
    tests = SelfTests(load_config("qwen3-4b"), tmp_path)
    tests._engine = {"memory": {"engine": (engine, 100), "trainer": (trainer, 10)}}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert tests.memory()[0] == passes
    tests.config = load_config("qwen3-4b", ["rollout.sglang.placement=disaggregated"])
    with pytest.raises(NotRun):
        tests.memory()


def test_fp8_without_transformer_engine_is_refused(capsys):
    assert cli.main(["doctor", "model.fp8=true", "model.transformer_engine=false"]) == 2
    assert "model.fp8 needs Transformer Engine" in capsys.readouterr().err
