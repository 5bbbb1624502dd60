"""An MoE model and a Qwen2 with YaRN on tensor-parallel servers, and a bf16 Llama on a node of its own."""

import os
import stat
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from fleets import (
    NEEDS_SERVERS,
    PROMPT,
    attached,
    drain,
    gap,
    is_alive,
    processes,
    sample,
    saved,
    started,
    sync,
    text_of,
    wait_until,
)
from tiny import YARN, log_probs, tiny_model

from pppo_megatron.errors import RunError
from pppo_megatron.rollout.engine import Request
from pppo_megatron.rollout.sglang.plan import plan_path

pytestmark = NEEDS_SERVERS


def experts(seed):
    """SGLang pads this vocabulary."""
    return tiny_model("qwen3_moe", tied=False, seed=seed, vocab_size=100, moe_intermediate_size=64)


def llama():
    return tiny_model("llama", tied=False, initializer_range=0.02)


class TestTensorParallelExperts:
    @pytest.fixture(scope="class")
    @staticmethod
    def wide(tmp_path_factory):
        with started(experts(0), tmp_path_factory.mktemp("wide"), tensor_parallel=2) as engine:
            sync(engine, saved(experts(0), tmp_path_factory.mktemp("weights")))
            yield engine

    @pytest.mark.parametrize(("seed", "route"), [(1, "shared"), (2, "broadcast"), (3, "disk")])
    def test_each_route(self, wide, seed, route, tmp_path):
        model = experts(seed)
        with attached(wide, model, tmp_path, sync=route.replace("shared", "auto")) as other:
            engine = wide if route == "shared" else other
            sync(engine, dict(reversed(saved(model, tmp_path / "new").items())), seed)
            assert gap(engine, model) < 1e-4

    def test_losing_the_only_server_stops_the_run_with_the_cause(self, wide, tmp_path):
        sync(wide, saved(experts(0), tmp_path))
        processes(wide.fleet.servers[0])[0].kill()
        with pytest.raises(RunError, match=r"no SGLang server is left.*server 0.*no answer to /generate"):
            sample(wide, Request(PROMPT, 1, 4, 1))


def test_qwen2_with_yarn_and_a_head_of_its_own(tmp_path):
    """All at once, as a server is slow to start. SGLang would misread both the flag and the attention factor."""
    rope = YARN | {"attention_factor": 1.3}
    widths = {"hidden_size": 64, "intermediate_size": 128}  # which a tensor-parallel CPU server does not pad
    model = tiny_model("qwen2", tied=False, rope_parameters=rope, max_position_embeddings=16, **widths)
    tensors = saved(model, tmp_path / "model")
    model.config.tie_word_embeddings = True
    with started(model, tmp_path, tensor_parallel=2) as engine:
        sync(engine, tensors)
        assert gap(engine, model) < 1e-4

        name = "model.layers.1.self_attn.k_proj.bias"
        send = engine.route.send
        with (
            patch.object(engine.route, "send", lambda b: send(b | {name: -b[name]} if name in b else b)),
            pytest.raises(RunError, match=r"1 parameter.*layers\.1\.self_attn\.qkv_proj\.bias"),
        ):
            sync(engine, tensors, 1)


class TestOnItsOwnNode:
    @pytest.fixture(scope="class")
    @staticmethod
    def remote(tmp_path_factory):
        folder = tmp_path_factory.mktemp("a b $c")
        settings = {"placement": "disaggregated", "nodes": 1, "sync": "disk"}
        with (
            patch.dict(os.environ, SGLANG_HOST_IP="127.0.0.1"),
            started(llama().bfloat16(), folder, **settings) as engine,
        ):
            wait_until(plan_path(folder).exists)
            assert stat.S_IMODE(plan_path(folder).stat().st_mode) == 0o600
            node = subprocess.Popen([sys.executable, "-m", "pppo_megatron.rollout.sglang.node", folder])
            sync(engine, llama().bfloat16().state_dict())
            assert engine.fleet.servers[0].admin_key not in text_of(folder)
            yield engine
            everything = processes(engine.fleet.servers[0])
        assert node.wait(60) == 0
        wait_until(lambda: not any(map(is_alive, everything)), 30)

    def test_one_withheld_tensor_is_caught_in_bf16_at_the_papers_rate(self, remote):
        model, name = llama(), "model.layers.1.mlp.up_proj.weight"
        old = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
        log_probs(model, PROMPT, [4, 5, 6]).sum().backward()
        torch.optim.AdamW(model.parameters(), lr=1e-6).step()
        new = model.bfloat16().state_dict()
        assert 0 < (new[name] != old[name]).float().mean() < 0.1

        send = remote.route.send
        with (
            patch.object(remote.route, "send", lambda b: send(b | {name: old[name]} if name in b else b)),
            pytest.raises(RunError, match=r"1 parameter.*layers\.1\.mlp\.gate_up_proj"),
        ):
            sync(remote, new, 1)
        sync(remote, new, 1)
        assert gap(remote, model.float()) < 0.05

    def test_with_disk_sync_even_the_only_server_comes_back_within_the_step(self, remote):
        sync(remote, llama().bfloat16().state_dict(), 2)
        request = Request(PROMPT, 1, 8, 1)
        (before,) = sample(remote, request)
        processes(remote.fleet.servers[0])[0].kill()
        remote.submit(request)
        assert [after.tokens for after in drain(remote)] == [before.tokens]
