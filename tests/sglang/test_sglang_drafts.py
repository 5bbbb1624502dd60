"""One real server with drafts. Its model repeats itself, so that many are accepted at temperature 1."""

import json
import random
import time

import pytest
import torch
from fleets import (
    CONTEXT,
    NEEDS_SERVERS,
    PROMPT,
    attached,
    call,
    drain,
    gap,
    running_requests,
    sample,
    saved,
    slowed,
    started,
    sync,
    wait_until,
)
from scipy.stats import kstest
from tiny import END, log_probs, tiny_model

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.engine import Decoding, Request, Sampling
from pppo_megatron.rollout.sglang import checksums, routes
from pppo_megatron.rollout.sglang.generate import Generator
from pppo_megatron.rollout.sglang.levers import Levers

pytestmark = NEEDS_SERVERS


def predictable_model(seed=0):
    """Weak layers, so that the next token depends mostly on the last, and sharp logits."""
    model = tiny_model(tied=False, seed=seed, num_hidden_layers=2).requires_grad_(False)
    model.model.embed_tokens.weight *= 20
    model.lm_head.weight *= 6
    model.lm_head.weight[END] *= 0.7
    return model


MODEL = predictable_model()


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return saved(MODEL, tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with started(MODEL, tmp_path_factory.mktemp("drafts"), Decoding(drafts=3)) as engine:
        yield engine


@pytest.fixture
def engine(server, weights):
    sync(server, weights)
    assert server.levers == ["drafts"]
    server.take_metrics()
    return server


def fit_to_the_model(responses):
    """The p-value of a test that all tokens after the first follow the model at temperature 1.

    Each gives the mass of the tokens likelier than itself, plus a random share of its own. That is uniform if,
    and only if, tokens of each rank come as often as they should.
    """
    rng, quantiles = random.Random(0), []
    for tokens in responses:
        chances = MODEL(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) : -1].double().softmax(-1)
        for row, token in zip(chances, tokens[1:], strict=True):
            quantiles.append(float(row[row > row[token]].sum() + rng.random() * row[token]))
    assert len(quantiles) > 1000
    return kstest(quantiles, "uniform").pvalue


def test_samples_follow_the_model_and_greedy_verification_would_not(engine):
    samples = sample(engine, Request(PROMPT, 96, 40, seed=1))
    assert 1.3 < engine.take_metrics()["tokens_per_pass"] < 4
    assert fit_to_the_model([s.tokens for s in samples]) > 0.01

    # Greedy verification samples the first token, in the prefill, and then takes the likeliest each time.
    greedy = [Request(PROMPT + s.tokens[:1], 1, 39, 0, Sampling(top_k=1)) for s in samples[:64]]
    responses = [s.request.ids[-1:] + s.tokens for s in sample(engine, *greedy)]
    assert fit_to_the_model(responses) < 1e-9


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.4, 0.9, 5), Sampling(1.2, 0.8)], ids=str)
def test_a_seed_gives_the_tokens_that_sglangs_own_sampler_draws(engine, sampling):
    """A request for one token is answered by the prefill, in which there are no drafts."""
    whole = sample(engine, *(Request(PROMPT, 1, 30, seed, sampling) for seed in range(4)))
    assert engine.take_metrics()["tokens_per_pass"] > 1.1
    for one in whole:
        steps = [
            Request(PROMPT + one.tokens[:n], 1, 1, one.request.seed, sampling) for n in range(len(one.tokens))
        ]
        assert [step.tokens[0] for step in sample(engine, *steps)] == one.tokens
    assert engine.take_metrics()["tokens_per_pass"] == 1


def test_log_probs_are_right_before_and_after_a_sync(engine, tmp_path):
    assert gap(engine, MODEL) < 1e-4 and gap(engine, MODEL, Sampling(0.6, 0.8, 5)) < 1e-4
    model = predictable_model(seed=1)
    sync(engine, saved(model, tmp_path), 1)
    assert gap(engine, model) < 1e-4 and gap(engine, MODEL) > 0.1


def test_continuations_find_their_prefix_cached_and_no_rejected_draft_in_it(engine):
    parents = sample(engine, Request(PROMPT, 4, 30, 1, keep=True))
    requests = [
        Request(PROMPT + parent.tokens[:-1], 2, 9, seed, log_probs=True, parent=parent)
        for seed, parent in enumerate(parents)
    ]
    for child in sample(engine, *requests):
        wanted = log_probs(MODEL, child.request.ids, child.tokens)
        assert child.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)
    assert engine.take_metrics()["radix_hit_rate"] == 1


def test_accepted_drafts_pass_neither_the_end_token_nor_the_cap_nor_the_context(engine):
    prompt = (PROMPT * CONTEXT)[: CONTEXT - 30]
    requests = [Request(PROMPT, 8, cap, cap, log_probs=True) for cap in range(20, 28)]
    samples = sample(engine, *requests, Request(prompt, 8, 30, 0, log_probs=True))
    assert {s.truncated for s in samples} == {False, True}
    for s in samples:
        assert END not in s.tokens[:-1] and s.truncated == (s.tokens[-1] != END)
        assert len(s.log_probs) == len(s.tokens) <= s.request.max_tokens


def test_a_stop_string_ends_a_sample_with_the_token_that_completes_it(engine, weights, tmp_path):
    def decode(ids):
        return "".join(f"<{token}>" for token in ids)

    request = Request(PROMPT, 12, 100, 5, Sampling(1.5), log_probs=True, keep=True)
    free = sample(engine, request)
    longest = max(free, key=lambda s: len(s.tokens))
    # One that spans the first two pieces of a sample, and one that ends in the middle of a token.
    stops = decode(longest.tokens[29:34]), decode(free[0].tokens[3:5])[:-1]
    with attached(engine, MODEL, tmp_path, decoding=Decoding(stop=stops, decode=decode)) as other:
        sync(other, weights)
        assert other.levers == ["drafts"]
        stopped = sample(other, request)
        cut = Request(PROMPT + longest.tokens[:33], 12, 1, 5, Sampling(1.5), parent=stopped[longest.index])
        continuations = sample(other, cut)

    for whole, part in zip(free, stopped, strict=True):
        ends = [n for n in range(1, 101) if any(stop in decode(whole.tokens[:n]) for stop in stops)]
        length = min([*ends, len(whole.tokens)])
        assert part.tokens == whole.tokens[:length] and part.truncated == (whole.truncated and not ends)
        assert part.log_probs == pytest.approx(whole.log_probs[:length], abs=1e-4)
    assert len(stopped[longest.index].tokens) == 34 and max(len(s.tokens) for s in stopped) > 64
    repeat = continuations[
        longest.index
    ]  # it has the same seed, and its prefix holds the start of the string
    assert repeat.tokens == longest.tokens[33:34] and not repeat.truncated


def test_a_run_cannot_attach_to_servers_that_decode_otherwise_than_it_says(engine, weights, tmp_path):
    for decoding, cause in (Decoding(drafts=5), "started with 3"), (Decoding(kv_dtype="fp8"), "without FP8"):
        with (
            attached(engine, MODEL, tmp_path, decoding=decoding) as other,
            pytest.raises(InputError, match=cause),
        ):
            sync(other, weights)
    server = engine.fleet.servers[0]
    info = json.loads(call(server, "server_info", key=server.user_key)[1])
    with pytest.raises(InputError, match="NGRAM"):
        Levers.of_server(info | {"speculative_algorithm": "NGRAM"})


def test_later_syncs_check_a_rotating_part_and_still_catch_a_withheld_tensor(
    engine, weights, tmp_path, monkeypatch
):
    monkeypatch.setattr(checksums, "PART_BYTES", 1)
    monkeypatch.setattr(checksums, "MOST_PARTS", 4)
    withheld = "model.layers.1.self_attn.v_proj.weight"
    send = routes.Disk.send

    def forgetful_send(route, bucket):
        send(route, {name: tensor for name, tensor in bucket.items() if name != withheld})

    with attached(engine, MODEL, tmp_path, sync="disk") as other:
        sync(other, weights)
        with pytest.raises(RunError, match=r"other tensors.*1 parameter.*layers\.1\.self_attn\.qkv_proj"):
            sync(other, {name: tensor for name, tensor in weights.items() if name != withheld})

        monkeypatch.setattr(routes.Disk, "send", forgetful_send)
        newer = saved(predictable_model(seed=2), tmp_path / "newer")
        caught = []
        for _ in range(4):
            try:
                sync(other, newer)
            except RunError as error:
                caught.append(str(error))
        assert len(caught) == 1 and caught[0].endswith("trainer's: model.layers.1.self_attn.qkv_proj.weight")

        other.fleet.servers[0].starts += 1  # as after a restart, when everything is checked again
        for _ in range(2):
            with pytest.raises(RunError, match="qkv_proj"):
                sync(other, newer)


def test_rows_whose_kv_is_taken_away_go_on_with_the_same_tokens(engine):
    request, server = Request(PROMPT, 8, 60, 3), engine.fleet.servers[0]
    undisturbed = [s.tokens for s in sample(engine, request)]
    with slowed(server, 0.2):
        engine.submit(request)
        wait_until(lambda: running_requests(server))
        assert call(server, "pause_generation", {"mode": "retract"})[0] == 200
    call(server, "continue_generation", {})
    assert [s.tokens for s in sorted(drain(engine), key=lambda s: s.index)] == undisturbed
    assert engine.take_metrics()["retried_requests"] == 0


def test_a_server_that_crashes_while_drafting_ends_the_sampling_at_once(engine, monkeypatch):
    """This comes last, as it ends the server."""
    body = Generator._body

    def body_that_breaks_the_drafter(*arguments):
        result = body(*arguments)
        result["sampling_params"]["custom_params"]["question"] = "not a number"
        return result

    monkeypatch.setattr(Generator, "_body", body_that_breaks_the_drafter)
    start = time.monotonic()
    with pytest.raises(RunError, match=r"no SGLang server is left.*server-0\.log"):
        sample(engine, Request(PROMPT, 4, 20, 0))
    assert time.monotonic() - start < engine.settings.hang_seconds / 4  # before anyone asks for signs of life
