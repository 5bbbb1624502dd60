import itertools
import random
from collections import Counter

import pytest
import torch
from host_waits import HostWaits
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import saved_names
from scipy.stats import chisquare
from tiny import END, VOCAB, log_probs, tiny_model
from transformers import TopKLogitsWarper, TopPLogitsWarper

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.kernels.shared_attention import plan_reads
from pppo_megatron.rollout.embedded import graphs
from pppo_megatron.rollout.embedded.draw import draw
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.engine import Request, Sampling
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.world import World, local_device

PAGE_GIB = 3 * 2 * 2 * 16 * 16 * 4 / 2**30  # of the tiny model, at a context of 64


def make_engine(model, end_ids=(END,), triton=False, context=64, **changes):
    engine = EmbeddedEngine(
        EmbeddedSettings(**changes),
        model.config,
        torch.float32,
        list(end_ids),
        context,
        World(local_device()),
    )
    engine.uses_triton |= triton
    load(engine, model)
    return engine


def load(engine, model):
    engine.sleep()
    engine.load_weights(saved_names(model.named_parameters()).items(), 0)
    engine.wake()
    engine.pool.kv.fill_(torch.nan)  # as fresh memory may be


def run(engine, request):
    engine.submit(request)
    samples = []
    while len(samples) < request.n:
        samples += engine.poll()
    return sorted(samples, key=lambda sample: sample.index)


def run_tree(engine, prompts, n=3, sampling=Sampling(0.7)):  # noqa: B008
    """Outputs, and children from a prefix of each, sent the moment it ends."""
    for seed, prompt in enumerate(prompts):
        engine.submit(Request(prompt, n, 40, seed, sampling, log_probs=True, keep=True))
    samples = {}
    while len(samples) < len(prompts) * n * (1 + n):
        for sample in engine.poll():
            request = sample.request
            samples[request.seed, sample.index] = sample
            if request.keep:
                seed = 1000 + request.seed * n + sample.index
                prefix = sample.tokens[: random.Random(seed).randrange(len(sample.tokens))]
                engine.submit(
                    Request(request.ids + prefix, n, 40 - len(prefix), seed, sampling, True, parent=sample)
                )
                engine.release(sample)
    return samples


def prompts_of(lengths):
    return [random.Random(length).choices(range(VOCAB), k=length) for length in lengths]


@torch.no_grad()
def assert_log_probs_match(model, samples, temperature=0.7):
    for sample in samples:
        want = log_probs(model, sample.request.ids, sample.tokens, temperature)
        assert sample.log_probs == pytest.approx(want.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "tied"), [("qwen3", True), ("qwen3", False), ("llama", True), ("qwen3_moe", False)]
)
def test_log_probs_match_transformers_before_and_after_new_weights(kind, tied):
    engine = make_engine(tiny_model(kind, tied))
    for model in (tiny_model(kind, tied), tiny_model(kind, tied, seed=1)):
        load(engine, model)
        samples = run_tree(engine, prompts_of([1, 17, 24])).values()
        assert_log_probs_match(model, samples)
        assert all(END not in s.tokens[:-1] and s.truncated == (s.tokens[-1] != END) for s in samples)
        assert all(len(s.tokens) == s.request.max_tokens for s in samples if s.truncated)
        assert {s.truncated for s in samples} == {True, False}


@settings(max_examples=8)
@given(st.lists(st.integers(1, 24), min_size=1, max_size=3), st.integers(9, 30), st.integers(2, 12))
def test_any_budget_gives_the_same_samples_and_prefills_each_prompt_once(lengths, pages, max_rows):
    model, prompts = tiny_model(), prompts_of(lengths)
    tight = make_engine(model, range(1, 6), kv_gib=pages * PAGE_GIB, max_rows=max_rows)
    got, want = run_tree(tight, prompts), run_tree(make_engine(model, range(1, 6)), prompts)
    assert {key: s.tokens for key, s in got.items()} == {key: s.tokens for key, s in want.items()}
    assert tight.pool.kv.nbytes <= pages * PAGE_GIB * 2**30
    assert tight.pool.free == tight.pool.size
    assert tight.take_metrics()["prefilled_tokens"] == sum(lengths)


@settings(max_examples=8)
@given(st.integers(0, 2**31), st.integers(2, 5), st.integers(1, 19))
def test_a_sample_depends_on_neither_the_cap_nor_the_number_of_samples(seed, n, cap):
    engine, [prompt] = make_engine(tiny_model()), prompts_of([5])
    few, many = (run(engine, Request(prompt, *size, seed, Sampling())) for size in ((n, cap), (6, 20)))
    assert [sample.tokens for sample in few] == [sample.tokens[:cap] for sample in many[:n]]
    assert len({tuple(sample.tokens) for sample in many}) > 1


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_the_triton_steps_sample_from_the_model_and_share_their_reads(monkeypatch, kind):
    """Rows end, and so pages move, while prefixes longer than a block are read."""
    model, saved = tiny_model(kind, num_hidden_layers=1), []

    def watched(*arguments):
        saved.append(plan_reads(*arguments))
        return saved[-1]

    monkeypatch.setattr(graphs, "plan_reads", watched)
    engine = make_engine(model, range(1, 20), triton=True, context=128, max_rows=10)
    assert_log_probs_match(model, run_tree(engine, prompts_of([70, 1])).values())
    assert min(reads.tokens() / reads.lengths.sum() for reads in saved) < 0.6
    assert engine.pool.free == engine.pool.size


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.6, 0.95, 20)])
@pytest.mark.parametrize("kind", ["qwen3", "llama"])
def test_a_recorded_step_needs_nothing_from_the_host(monkeypatch, kind, sampling):
    engine, waits = make_engine(tiny_model(kind, num_hidden_layers=1), (), triton=True), HostWaits()
    monkeypatch.setattr(graphs.GraphSteps, "_record", lambda _, work: waits.around(work))
    run(engine, Request([3, 4, 5], 2, 2, 0, sampling))
    assert waits.operations > 50 and not waits.found


@pytest.mark.gpu
def test_sleep_frees_the_pool_and_its_graphs():
    engine = make_engine(tiny_model())
    run(engine, Request([3, 4, 5], 9, 8, 0))
    awake, pool = torch.cuda.memory_allocated(), engine.pool.kv.nbytes
    engine.sleep()
    assert awake - torch.cuda.memory_allocated() >= pool


@given(st.integers(1, 4096))
def test_graphs_are_few_and_little_padded(rows):
    assert rows <= graphs.graph_size(rows) < 1.25 * rows
    assert graphs.graph_size(graphs.graph_size(rows)) == graphs.graph_size(rows)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a replayed graph calls no Python")
def test_a_prefix_is_stored_once_and_finished_rows_are_replaced(monkeypatch):
    engine, batches = make_engine(tiny_model(), range(1, 9), max_rows=8), []
    logits = engine.decoder.logits

    def watched(tokens, positions, attend):
        shared = engine.pool.zone(shared=True)
        batches.append((len(tokens), shared.stop - shared.start))
        return logits(tokens, positions, attend)

    monkeypatch.setattr(engine.decoder, "logits", watched)
    samples = run(engine, Request(prompts_of([33])[0], 64, 30, seed=0))
    rows, shared_pages = zip(*batches, strict=True)
    assert set(shared_pages) == {2}
    assert sum(rows) == sum(len(sample.tokens) for sample in samples)
    assert list(rows) == sorted(rows, reverse=True) and rows.count(8) > len(rows) / 2


@torch.no_grad()
def test_continuations_follow_the_models_distribution():
    model, count = tiny_model(vocab_size=4, initializer_range=0.05), 6000
    engine = make_engine(model, end_ids=())
    (parent,) = run(engine, Request([0, 3, 2], 1, 30, seed=0, keep=True))
    ids = parent.request.ids + parent.tokens[:19]
    seen = Counter(
        tuple(s.tokens) for s in run(engine, Request(ids, count, 3, 1, Sampling(0.8), parent=parent))
    )
    endings = list(itertools.product(range(4), repeat=3))

    def fit(context, temperature):
        chances = torch.stack(
            [log_probs(model, context, list(e), temperature).sum() for e in endings]
        ).double()
        return chisquare([seen[ending] for ending in endings], count * chances.softmax(0)).pvalue

    assert fit(ids, 0.8) > 0.01
    assert fit(ids, 1.0) < 1e-4 and fit(ids[:-9], 0.8) < 1e-4  # the test can tell


@pytest.mark.parametrize(("top_p", "top_k"), [(1, None), (0.8, None), (1, 5), (0.95, 20), (0.5, 99)])
def test_top_p_and_top_k_are_those_of_transformers(top_p, top_k):
    logits, grid = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)), torch.arange(1, 501) / 500
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 40)(None, logits / 0.6))
    uniforms = torch.cartesian_prod(grid, grid)
    tokens, drawn = draw(logits.repeat(len(uniforms), 1), uniforms, Sampling(0.6, top_p, top_k))
    want = warped.softmax(-1)[0]
    assert want[tokens].min() > 0
    torch.testing.assert_close(tokens.bincount(minlength=40) / len(tokens), want, rtol=0, atol=1 / 500)
    torch.testing.assert_close(drawn, (logits[0] / 0.6).log_softmax(0)[tokens])


def test_a_budget_too_small_for_one_sequence_is_refused():
    with pytest.raises(InputError, match="kv_gib"):
        make_engine(tiny_model(), kv_gib=8 * PAGE_GIB)


def test_damaged_weights_stop_the_run():
    model = tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        run(make_engine(model), Request([3], 1, 5, seed=0))
