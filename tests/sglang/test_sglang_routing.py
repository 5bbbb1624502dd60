"""An MoE model's routes from a real server, whose router is slightly off the trainer's."""

from dataclasses import replace

import pytest
from fleets import NEEDS_SERVERS, PROMPT, attached, sample, saved, started, sync
from routed import mean_gap, near_ties, rows_of, worst_gap
from test_trainer import TEMPERATURE, make_trainer, on_ranks

from pppo_megatron.errors import InputError
from pppo_megatron.rollout.engine import Decoding, Request, Sampling
from pppo_megatron.rollout.handover import sample_family

pytestmark = NEEDS_SERVERS
SAMPLING = Sampling(TEMPERATURE)
# With few tokens, drafts are often right and often wrong.
SHAPE = {"vocab_size": 12, "moe_intermediate_size": 64}
# Ties are wider than float32's rounding, so the server itself routes the same tokens alike in every batch.
SHAPE |= {"spread": 1e-3}
IDS = [token % 12 for token in PROMPT]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = near_ties(1, **SHAPE)
    with started(model, tmp_path_factory.mktemp("routes"), Decoding(drafts=3, routes=True)) as engine:
        sync(engine, saved(model, tmp_path_factory.mktemp("weights")))
        yield engine


def check_trainer(world, layout, rows):
    """What replay leaves of the gap is the perturbation of the experts' weights in the sum."""
    passes = make_trainer(world, near_ties(2, **SHAPE), layout).passes
    assert mean_gap(passes, rows) < 2e-3
    assert mean_gap(passes, [replace(row, routes=None) for row in rows]) > 0.02


def test_replay_closes_the_gap_with_drafts_and_cached_prefixes(engine):
    family = sample_family(engine, IDS, 40, SAMPLING, width=4)
    metrics = engine.take_metrics()
    assert metrics["radix_hit_rate"] > 0.9 and metrics["tokens_per_pass"] > 1
    assert worst_gap(near_ties(1, **SHAPE), family) < 1e-4
    on_ranks({}, check_trainer, rows_of(family))


def test_a_sample_without_log_probs_has_no_routes(engine):
    assert sample(engine, Request(IDS, 1, 4, 0))[0].routes is None


def test_a_server_that_returns_no_routes_is_refused(engine):
    info = {"version": "1.0.0", "dtype": "auto", "tp_size": 1, "max_req_input_len": 999}
    with pytest.raises(InputError, match="start it with --enable-return-routed-experts"):
        engine.fleet.check(engine.fleet.servers[0], info | {"enable_return_routed_experts": False})


def test_routes_join_up_over_the_pieces_that_stop_strings_need(engine, tmp_path):
    model = near_ties(1, **SHAPE)
    decoding = Decoding(stop=("cd", "ef"), decode=lambda ids: "".join(chr(97 + i) for i in ids), routes=True)
    with attached(engine, model, tmp_path, decoding=decoding) as other:
        sync(other, saved(model, tmp_path / "weights"))
        samples = sample(other, Request(IDS, 32, 70, 0, SAMPLING, log_probs=True))
    assert any(len(each.tokens) > 32 for each in samples)
    assert any(decoding.ends_with_stop(each.tokens) for each in samples)
    assert worst_gap(model, samples) < 1e-4
