"""What is decided before any server runs, above all for GPUs."""

import gc
import json
import os
import socket
import sys
from unittest.mock import patch

import pytest
import torch
from fleets import CPU, started, sync
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from tiny import tiny_model

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.engine import Decoding
from pppo_megatron.rollout.sglang.checksums import MOST_PARTS, PART_BYTES, Hasher, Rotation, shards
from pppo_megatron.rollout.sglang.engine import prepare_process
from pppo_megatron.rollout.sglang.levers import Levers
from pppo_megatron.rollout.sglang.node import ServerProcess
from pppo_megatron.rollout.sglang.plan import FleetSetup, assign_gpus, leader_host, plan_path
from pppo_megatron.rollout.sglang.routes import buckets, refuse_shared_gpus
from pppo_megatron.rollout.sglang.server import Server, parse_reply
from pppo_megatron.rollout.sglang.settings import SglangSettings

APART = {"placement": "disaggregated"}
WEIGHTS = list(tiny_model().state_dict().items())


@pytest.fixture(autouse=True)
def restored_environment():
    with patch.dict(os.environ, SGLANG_HOST_IP="127.0.0.1"):
        yield


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sync": "broadcast"}, "two ranks on one GPU"),
        (APART | {"sync": "shared"}, "needs colocated"),
        ({"nodes": 1}, "disaggregated"),
        (APART | {"urls": ["127.0.0.1:1"]}, "pattern"),
        (APART | {"urls": ["http://127.0.0.1:1"] * 2}, "twice"),
        ({"flags": ["--admin-api-key=x"]}, "take no key"),
        ({"flags": ["--speculative-algorithm", "NGRAM"]}, "rollout.drafts"),
        ({"flags": ["--speculative-accept-threshold-single=0.5"]}, "rollout.drafts"),
        ({"flags": ["--kv-cache-dtype=fp8_e4m3"]}, "rollout.kv_dtype"),
    ],
)
def test_impossible_settings_are_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        SglangSettings(**settings)


def test_nccl_to_a_server_on_a_trainers_gpu_is_refused():
    servers = [Server(0, "", "", "", None, gpus=["a", "b"])]
    refuse_shared_gpus(servers, ["c"])
    with pytest.raises(RunError, match="trainer's GPU b"):
        refuse_shared_gpus(servers, ["b", "c"])


def test_servers_get_the_trainers_gpus_or_the_rest():
    assert assign_gpus(SglangSettings(tensor_parallel=2), 8, 4) == [range(2), range(2, 4)]
    assert assign_gpus(SglangSettings(**APART), 8, 6) == [range(6, 7), range(7, 8)]
    assert assign_gpus(SglangSettings(**APART, tensor_parallel=4, servers=1), 8, 0) == [range(4)]
    for settings in SglangSettings(**APART), SglangSettings(servers=9):
        with pytest.raises(InputError, match="do not fit"):
            assign_gpus(settings, 8, 8)


def test_a_gpu_server_sees_its_own_gpus_and_none_of_torchruns_variables(tmp_path):
    inherited = {"RANK": "3", "TORCHELASTIC_USE_AGENT_STORE": "True", "PYTORCH_CUDA_ALLOC_CONF": "x"}
    inherited["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"
    os.environ.update(inherited, CUDA_VISIBLE_DEVICES="4,5,6,7")
    setup = FleetSetup(settings=SglangSettings(), python=sys.executable, cuda=True, leader=("", 0))
    server = ServerProcess(setup, "127.0.0.1", range(2, 4))
    with server.reservation:
        environment = server.environment(tmp_path, [])
    assert environment["CUDA_VISIBLE_DEVICES"] == "6,7" and not inherited.keys() & environment.keys()


def test_cuda_ipc_with_expandable_segments_is_refused():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    prepare_process(SglangSettings(sync="disk"), "127.0.0.1", cuda=True)
    with pytest.raises(InputError, match="expandable"):
        prepare_process(SglangSettings(), "127.0.0.1", cuda=True)


def test_one_machine_keeps_to_loopback_and_two_leave_it():
    os.environ.update(SGLANG_HOST_IP="192.0.2.1", NCCL_SOCKET_IFNAME="lo")
    assert leader_host(SglangSettings(**APART), CPU) == "127.0.0.1"
    assert leader_host(SglangSettings(**APART, nodes=1), CPU) == "192.0.2.1"
    prepare_process(SglangSettings(**APART, nodes=1), "192.0.2.1", cuda=False)
    assert "NCCL_SOCKET_IFNAME" not in os.environ


def test_a_missing_python_or_key_is_named(tmp_path):
    with (
        pytest.raises(InputError, match="no Python with SGLang"),
        started(tiny_model(), tmp_path, python="/x"),
    ):
        pass
    os.environ.pop("SGLANG_ADMIN_API_KEY", None)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        urls = [f"http://127.0.0.1:{unused.getsockname()[1]}"]
        with (
            pytest.raises(InputError, match="SGLANG_ADMIN_API_KEY"),
            started(tiny_model(), tmp_path, **APART, urls=urls) as engine,
        ):
            sync(engine, {})


def test_a_node_that_never_calls_in_stops_the_run(tmp_path):
    settings = APART | {"nodes": 2, "start_seconds": 0.5, "python": sys.executable}
    with started(tiny_model(), tmp_path, **settings) as engine, pytest.raises(RunError, match="only 0 of"):
        sync(engine, {})
    assert not plan_path(tmp_path).exists()


def test_gpu_ranks_that_outnumber_the_kv_heads_share_them_in_runs():
    """On a CPU, SGLang pads the heads instead, so no real server can show this here."""
    heads = torch.tensor([[0], [0], [1], [1]])
    parts = shards("model.layers.0.self_attn.k_proj.weight", heads, ranks=4, kv_heads=2)
    assert [part.flatten().tolist() for part in parts] == [[0, 0], [0, 0], [1, 1], [1, 1]]


@given(st.permutations(range(len(WEIGHTS))), st.integers(1, 4), st.integers(1, 10**5))
def test_checksums_depend_on_neither_order_nor_buckets_nor_trainer_ranks(order, ranks, limit):
    whole, shares = Hasher(2, 2, 0, 1), [Hasher(2, 2, rank, ranks) for rank in range(ranks)]
    for name, tensor in WEIGHTS:
        whole.add(name, tensor)
    for bucket in buckets((WEIGHTS[i] for i in order), torch.float32, limit):
        assert sum(tensor.nbytes for tensor in list(bucket.values())[:-1]) < limit
        for name, tensor in bucket.items():
            for share in shares:
                share.add(name, tensor)
    assert {name: sums for share in shares for name, sums in share.result().items()} == whole.result()


@given(st.lists(st.integers(1, 3 * PART_BYTES), min_size=1, max_size=200), st.integers(1, 8))
def test_a_rotation_checks_every_parameter_in_time_and_spreads_the_bytes(sizes, server_ranks):
    named = {f"weight {number}": size for number, size in enumerate(sizes)}
    rotation = Rotation(named, server_ranks)
    parts = [rotation.next_part() or set(named) for _ in range(MOST_PARTS)]
    assert set().union(*parts) == set(named)
    fair_share = max(PART_BYTES * server_ranks, sum(sizes) / MOST_PARTS)
    assert max(sum(map(named.get, part)) for part in parts) <= fair_share + max(sizes)


def test_the_exact_levers_are_on_for_gpus_and_off_for_cpus_unless_set():
    automatic = SglangSettings(), Decoding(drafts=None)
    assert Levers.choose(*automatic, cuda=True).names == ["shared reads", "drafts"]
    assert Levers.choose(*automatic, cuda=False).flags == []
    assert Levers.choose(SglangSettings(shared_reads=False), Decoding(drafts=0), cuda=True).flags == []
    assert Levers.choose(SglangSettings(shared_reads=True), Decoding(drafts=2), cuda=False) == Levers(True, 2)


def test_log_probs_are_parsed_without_a_garbage_collection():
    entries = [[-token / 2, token, None] for token in range(10_000)]
    content = json.dumps({"meta_info": {"output_token_logprobs": entries}}).encode()
    gc.collect()
    before = gc.get_stats()
    reply = parse_reply(content)
    assert gc.get_stats() == before and gc.isenabled()
    assert reply["meta_info"]["output_token_logprobs"] == [entry[0] for entry in entries]
