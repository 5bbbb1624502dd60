"""Two colocated servers of a tied Qwen3. The tests that end a server come last."""

import json
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from unittest.mock import patch

import psutil
import pytest
import torch
from fleets import (
    CONTEXT,
    CPU,
    NEEDS_SERVERS,
    PROMPT,
    attached,
    call,
    drain,
    gap,
    is_alive,
    processes,
    running_requests,
    sample,
    saved,
    slowed,
    started,
    sync,
    text_of,
    wait_until,
)
from scipy.stats import chisquare
from tiny import END, VOCAB, tiny_model

from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rewards.verdict import Verdict
from pppo_megatron.rollout.engine import Request, Sampling
from pppo_megatron.rollout.sampler import Plan, Sampler
from pppo_megatron.rollout.sglang.server import Server

pytestmark = NEEDS_SERVERS
MODEL = tiny_model()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return saved(MODEL, tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def pair(folder):
    # Sampling must ignore all of this, and the end token that the config names.
    (folder / "model").mkdir()
    (folder / "model/generation_config.json").write_text('{"top_k": 1, "do_sample": true, "eos_token_id": 9}')
    flags = ["--max-running-requests=32"]
    with started(tiny_model(eos_token_id=8), folder, servers=2, hang_seconds=40, flags=flags) as engine:
        yield engine
        everything = [process for server in engine.fleet.up for process in processes(server)]
    wait_until(lambda: not any(map(is_alive, everything)), 30)


@pytest.fixture
def engine(pair, weights):
    sync(pair, weights)
    assert len(pair.fleet.up) == 2
    pair.take_metrics()
    return pair


@pytest.fixture
def traffic(monkeypatch):
    """The server and body of every sampling request that was sent."""
    sent, real = [], Server.call

    def record(server, session, path, body, seconds):
        if path == "generate":
            sent.append((server.index, body))
        return real(server, session, path, body, seconds)

    monkeypatch.setattr(Server, "call", record)
    return sent


class EvenIsRight:
    needs_gold = True
    reads_unfinished = False

    def submit(self, problem, text, truncated):
        future = Future()
        right = not truncated and len(text) % 2 == 0
        future.set_result(Verdict(float(right), right))
        return future


def step(engine, questions=3):
    prompts = [Prompt(Problem(str(n), "", "0"), [*PROMPT, 10 + n]) for n in range(questions)]
    sampler = Sampler(engine, EvenIsRight(), lambda ids: "x" * sum(ids), CPU)
    groups = sampler.sample(prompts, Plan(8, 16, Sampling(), 8, lambda ids, _: len(ids) // 3), seed=1)
    return [group.outputs for group in groups]


def test_log_probs_are_after_temperature_and_before_top_p_and_top_k(engine):
    assert gap(engine, MODEL) < 1e-4
    assert gap(engine, MODEL, Sampling(0.6, 0.8, 5)) < 1e-4


def test_samples_follow_the_model_and_only_our_end_token_ends_them(engine):
    samples = sample(engine, Request(PROMPT, 640, 1, seed=3, sampling=Sampling(1.5)))
    wanted = (MODEL(torch.tensor([PROMPT])).logits[0, -1].double() / 1.5).softmax(-1).detach() * 640
    counts = Counter(s.tokens[0] for s in samples)
    assert chisquare([counts[token] for token in range(VOCAB)], wanted).pvalue > 1e-3
    assert counts[END] and counts[8] and counts[9]
    assert all(s.truncated == (s.tokens != [END]) for s in samples)


def test_top_k_limits_the_choice(engine):
    samples = sample(engine, Request(PROMPT, 48, 1, seed=3, sampling=Sampling(top_k=2)))
    assert {s.tokens[0] for s in samples} == set(
        MODEL(torch.tensor([PROMPT])).logits[0, -1].topk(2)[1].tolist()
    )


def test_outputs_spread_and_continuations_hit_the_cache_where_their_parent_ran(engine, traffic):
    parents = sample(engine, Request(PROMPT, 8, 24, 1, log_probs=True, keep=True))
    assert Counter(index for index, _ in traffic) == {0: 4, 1: 4}
    homes = [index for index, _ in traffic]
    for seed, parent in enumerate(parents, 2):
        traffic.clear()
        cut = len(parent.tokens) // 2
        request = Request(PROMPT + parent.tokens[:cut], 8, 12, seed, log_probs=True, parent=parent)
        children = sample(engine, request)
        engine.release(parent)
        assert {index for index, _ in traffic} == {homes[parent.index]}
        openings = [tuple(tokens[:6]) for tokens in [parent.tokens[cut:], *(c.tokens for c in children)]]
        assert max(Counter(opening for opening in openings if len(opening) == 6).values()) == 1
    assert engine.take_metrics()["radix_hit_rate"] == 1
    assert not engine.homes


def test_the_hit_rate_falls_when_a_prefix_is_lost(engine):
    (parent,) = sample(engine, Request(PROMPT, 1, 4, 1, keep=True))
    for server in engine.fleet.servers:
        call(server, "flush_cache?timeout=60", {})
    sample(engine, Request(PROMPT, 1, 4, 2, parent=parent))
    engine.release(parent)
    metrics = engine.take_metrics()
    assert metrics["radix_hit_rate"] == 0
    assert metrics["server_0_idle_seconds"] == 0 < metrics["server_1_idle_seconds"]


def test_a_shared_seed_would_repeat_the_parent(engine):
    """The reason that every sample has a seed of its own."""
    (parent,) = sample(engine, Request(PROMPT, 1, 12, seed=4))
    (copy,) = sample(engine, Request(PROMPT + parent.tokens[:3], 1, 9, seed=4))
    assert len(parent.tokens) > 6 and copy.tokens == parent.tokens[3:]


def test_waiting_work_goes_longest_continuation_first_then_outputs(engine, weights, tmp_path, traffic):
    with attached(engine, MODEL, tmp_path, count=1, requests_per_server=1) as narrow:
        sync(narrow, weights)
        (parent,) = sample(narrow, Request(PROMPT, 1, 12, seed=4, keep=True))
        traffic.clear()
        short, long = (Request(PROMPT + parent.tokens[:cut], 1, 2, cut, parent=parent) for cut in (5, 2))
        with slowed(engine.fleet.servers[0], 0.5):
            sample(narrow, Request([2], 1, 2, 1), Request([3], 1, 2, 1), short, long)
    assert [body["input_ids"] for _, body in traffic] == [[2], long.ids, short.ids, [3]]


def test_a_continuation_overtakes_the_outputs_queued_inside_a_server(engine):
    (parent,) = sample(engine, Request(PROMPT, 1, 4, seed=4, keep=True))
    child = Request(PROMPT, 1, 1, 9, parent=parent)
    with slowed(engine.homes[parent], 0.2):
        engine.submit(Request([2, 3], 2 * 128, 8, 1))
        engine.submit(child)
        engine.release(parent)
        early = []
        while not any(s.request is child for s in early):
            early += engine.poll()
    assert len(drain(engine)) >= 32


def test_a_request_may_fill_the_context_and_bad_ones_never_reach_a_server(engine):
    (last,) = sample(engine, Request([5] * (CONTEXT - 1), 1, 1, 1))
    assert len(last.tokens) == 1
    for ids, cause in ([5, VOCAB], "outside"), ([-1], "outside"), ([], "empty"), ([5] * CONTEXT, "context"):
        with pytest.raises(RunError, match=cause):
            engine.submit(Request(ids, 1, 1, 1))
    assert engine.poll() == []


def test_an_aborted_request_is_sampled_again_in_full(engine):
    request, server = Request(PROMPT, 8, 30, 1), engine.fleet.servers[0]
    whole = [s.tokens for s in sample(engine, request)]
    with slowed(server, 0.3):
        engine.submit(request)
        wait_until(lambda: running_requests(server))
        call(server, "abort_request", {"abort_all": True})
    assert [s.tokens for s in sorted(drain(engine), key=lambda s: s.index)] == whole
    assert engine.take_metrics()["retried_requests"] > 0


@pytest.mark.parametrize("route", ["shared", "broadcast", "disk"])
def test_each_route_replaces_the_weights_and_the_cache(engine, route, tmp_path):
    with attached(engine, MODEL, tmp_path, sync=route.replace("shared", "auto")) as other:
        sender = engine if route == "shared" else other
        for seed in (1, 2):  # the second finds the prompt cached under the first one's weights
            model = tiny_model(seed=seed)
            sync(sender, saved(model, tmp_path / "new"), seed)
            assert gap(sender, model) < 1e-4 and gap(sender, MODEL) > 0.1
    assert not (tmp_path / "sglang/weights").exists()


def test_a_tensor_that_the_server_ignores_or_never_gets_stops_the_run(engine, weights):
    with pytest.raises(RunError, match=r"1 parameter.*model\.nonsense\.weight"):
        sync(engine, weights | {"model.nonsense.weight": torch.zeros(2)})
    with pytest.raises(RunError, match=r"1 parameter.*layers\.1\.self_attn\.qkv_proj"):
        sync(engine, {name: t for name, t in weights.items() if "layers.1.self_attn.v_proj" not in name})


def test_nothing_is_sampled_from_released_weights(engine, weights, tmp_path):
    with attached(engine, MODEL, tmp_path) as other:
        sync(other, weights)
        other.sleep()
        other.wake()
        with pytest.raises(RunError, match="no SGLang server is left with the current weights"):
            sample(other, Request(PROMPT, 1, 1, 1))


def test_the_cache_comes_back_only_after_the_weights(engine, weights):
    with patch.object(Server, "call", autospec=True, side_effect=Server.call) as spy:
        sync(engine, weights)
    calls = [(c.args[2], c.args[3].get("tags")) for c in spy.call_args_list if c.args[0].index == 0]
    assert [entry for entry in calls if "memory" in entry[0] or "checker" in entry[0]] == [
        ("release_memory_occupation", None),
        ("resume_memory_occupation", ["weights"]),
        ("weights_checker", None),
        ("resume_memory_occupation", None),
    ]


def test_sleep_waits_for_a_stray_request_that_would_block_the_flush(engine, weights):
    server = engine.fleet.servers[0]
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 10, "ignore_eos": True}}
    with ThreadPoolExecutor() as pool, slowed(server, 0.3):
        stray = pool.submit(call, server, "generate", body, server.user_key)
        wait_until(lambda: running_requests(server) or stray.done())
        sync(engine, weights)
    assert len(json.loads(stray.result()[1])["output_ids"]) == 10
    assert len(engine.fleet.up) == 2


def test_a_reply_from_other_weights_is_discarded(engine, weights, tmp_path):
    with attached(engine, MODEL, tmp_path) as other:
        sync(other, weights, 7)
        call(engine.fleet.servers[0], "update_weight_version", {"new_version": "6"})
        assert len(sample(other, Request(PROMPT, 8, 4, 1))) == 8
        assert other.take_metrics()["retried_requests"] == 4
        assert "sampled from weights '6', not '7'" in other.fleet.last_fault
        sync(other, weights, 8)
        assert [server.version for server in other.fleet.servers] == ["8", "8"]


def test_attaching_checks_the_server_and_closes_an_abandoned_update(engine, weights, tmp_path):
    with (
        attached(engine, MODEL, tmp_path, tensor_parallel=2) as other,
        pytest.raises(InputError, match="tp_size"),
    ):
        sync(other, weights)
    server = engine.fleet.servers[0]
    info = json.loads(call(server, "server_info", key=server.user_key)[1])
    with pytest.raises(InputError, match=r"version = 0\.5\.23, but this run needs 1\.0\.x"):
        engine.fleet.check(server, info | {"version": "0.5.23"})
    call(server, "begin_weight_update", {})
    with attached(engine, MODEL, tmp_path) as other:
        sync(other, weights)


def test_servers_are_private(engine, weights, folder, tmp_path):
    server = engine.fleet.servers[0]
    generate = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}}
    assert call(server, "generate", generate, "wrong")[0] == 401
    assert call(server, "begin_weight_update", {}, server.user_key)[0] == 401
    with attached(engine, MODEL, tmp_path) as other:
        sync(other, weights)  # a broadcast opens more sockets
        everyone = [psutil.Process(), *processes(server)]
        listening = {c.laddr.ip for p in everyone for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    listing = " ".join(word for process in everyone for word in process.cmdline())
    visible = listing + text_of(folder) + call(server, "server_info", key=server.user_key)[1] + repr(server)
    assert "server_args" in visible and server.user_key not in visible and server.admin_key not in visible


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_step_is_the_same_when_a_server_dies_or_hangs_in_it(engine, fault, tmp_path):
    undisturbed = step(engine)
    victims, poll = processes(engine.fleet.servers[1]), engine.poll
    polls = iter(range(10**6))

    def faulty_poll():
        if next(polls) == 3:
            for process in victims[:1] if fault == "kill" else victims[1:]:  # hung, it still answers HTTP
                getattr(process, fault)()
        return poll()

    with patch.object(engine, "poll", faulty_poll):
        disturbed = step(engine)
    assert disturbed == undisturbed
    assert [[len(output.continuations) for output in group] for group in disturbed] == [[8] * 8] * 3
    assert engine.take_metrics()["retried_requests"] > 0

    model = tiny_model(seed=3)
    sync(engine, saved(model, tmp_path), 1)
    assert not any(map(is_alive, victims))
    assert gap(engine, model) < 1e-4
    assert [server.version for server in engine.fleet.servers] == ["1", "1"]
