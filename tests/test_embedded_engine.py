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
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.kernels.shared_attention import plan_reads
from pppo_megatron.rollout.embedded import graphs
from pppo_megatron.rollout.embedded.draw import draw
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.engine import STOCK, Decoding, Request, Sampling
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.world import World, local_device

PAGE_GIB = 3 * 2 * 2 * 16 * 16 * 4 / 2**30  # of the tiny model, at a context of 64


class TritonEngine(EmbeddedEngine):
    """The GPU's path, which on a CPU runs in Triton's interpreter."""

    uses_triton = True


def make_engine(model, end_ids=(END,), triton=False, context=64, decoding=STOCK, **changes):
    kind = TritonEngine if triton else EmbeddedEngine
    world = World(local_device())
    engine = kind(EmbeddedSettings(**changes), model.config, torch.float32, end_ids, context, world, decoding)
    load(engine, model)
    return engine


def load(engine, model):
    engine.sleep()
    engine.load_weights(saved_names(model.named_parameters()).items(), 0)
    engine.wake()
    engine.pool.kv.view(torch.uint8).fill_(255)  # NaN in every type, as fresh memory may be


def run(engine, request):
    engine.submit(request)
    samples = []
    while len(samples) < request.n:
        samples += engine.poll()
    return sorted(samples, key=lambda sample: sample.index)


def run_tree(engine, prompts, n=3, sampling=Sampling(0.7), cap=40):  # noqa: B008
    """Outputs, and children from a prefix of each, sent the moment it ends."""
    for seed, prompt in enumerate(prompts):
        engine.submit(Request(prompt, n, cap, seed, sampling, log_probs=True, keep=True))
    samples = {}
    while len(samples) < len(prompts) * n * (1 + n):
        for sample in engine.poll():
            request = sample.request
            samples[request.seed, sample.index] = sample
            if request.keep:
                seed = 1000 + request.seed * n + sample.index
                prefix = sample.tokens[: random.Random(seed).randrange(len(sample.tokens))]
                engine.submit(
                    Request(request.ids + prefix, n, cap - len(prefix), seed, sampling, True, parent=sample)
                )
                engine.release(sample)
    return samples


def tokens_of(samples):
    return {key: sample.tokens for key, sample in samples.items()}


def repetitive_model(kind="qwen3", **changes):
    """With six tokens, drafts are often right and often wrong."""
    return tiny_model(kind, vocab_size=6, **changes)


def prompts_of(lengths, vocabulary=VOCAB):
    return [random.Random(length).choices(range(vocabulary), k=length) for length in lengths]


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


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 24), min_size=1, max_size=3),
    pages=st.integers(7, 30),
    max_rows=st.integers(2, 12),
    drafts=st.sampled_from([0, 1, 3, 15]),
)
def test_any_budget_and_any_drafts_give_the_same_samples(lengths, pages, max_rows, drafts):
    model = repetitive_model(num_hidden_layers=2)
    prompts = prompts_of(lengths, 6)
    kv_gib = pages * PAGE_GIB * 2 / 3
    tight = make_engine(model, (), decoding=Decoding(drafts), kv_gib=kv_gib, max_rows=max_rows)
    got = run_tree(tight, prompts, n=2)
    assert tokens_of(got) == tokens_of(run_tree(make_engine(model, ()), prompts, n=2))
    assert_log_probs_match(model, got.values())
    assert tight.pool.kv.nbytes <= kv_gib * 2**30
    assert tight.pool.free == tight.pool.size


def test_each_prompt_is_prefilled_once_while_there_is_room():
    engine = make_engine(tiny_model())
    run_tree(engine, prompts_of([5, 24]))
    metrics = engine.take_metrics()
    assert metrics["prefilled_tokens"] == 5 + 24
    assert metrics["tokens_per_pass"] == 1


def test_more_rows_run_than_fit_at_their_worst_and_preemption_changes_no_token():
    model = tiny_model()
    request = Request([3, 4], 8, 60, seed=0, log_probs=True)
    tight = make_engine(model, (), kv_gib=10.5 * PAGE_GIB)  # the prompt, and two rows at their cap
    tight.submit(request)
    tight.scheduler.admit()
    assert len(tight.scheduler.running) == 8
    samples = []
    while len(samples) < 8:
        samples += tight.poll()
    assert tight.take_metrics()["prefilled_tokens"] > 2
    assert_log_probs_match(model, samples, temperature=1)
    roomy = run(make_engine(model, ()), request)
    assert {s.index: s.tokens for s in samples} == {s.index: s.tokens for s in roomy}


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("sampling", [Sampling(0.3), Sampling(0.6, 0.8, 3)])
def test_drafts_save_passes_and_change_no_token(kind, sampling):
    model = tiny_model(kind, vocab_size=12)
    prompts = prompts_of([1, 20], 12)
    drafting = make_engine(model, decoding=Decoding(drafts=4))
    got = run_tree(drafting, prompts, sampling=sampling)
    assert tokens_of(got) == tokens_of(run_tree(make_engine(model), prompts, sampling=sampling))
    assert_log_probs_match(model, got.values(), sampling.temperature)
    assert drafting.take_metrics()["tokens_per_pass"] > 1.2
    assert drafting.levers[-1] == "drafts"


def test_earlier_requests_change_neither_drafts_nor_batches():
    """Otherwise a resumed run would round differently."""

    def outcome(engine):
        samples = run_tree(engine, prompts_of([9, 20], 6))
        return [(key, sample.log_probs) for key, sample in samples.items()], engine.take_metrics()

    model = repetitive_model()
    fresh, used = (make_engine(model, decoding=Decoding(3), kv_gib=12 * PAGE_GIB) for _ in range(2))
    run_tree(used, prompts_of([9, 3], 6), n=2)
    used.take_metrics()
    assert outcome(used) == outcome(fresh)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this is about CPUs")
def test_a_cpu_makes_no_drafts_unless_told():
    engine = make_engine(repetitive_model(), (), decoding=Decoding(drafts=None))
    run(engine, Request([3, 4], 2, 30, 0, Sampling(0.1)))
    assert engine.levers == []
    assert engine.take_metrics()["tokens_per_pass"] == 1


@pytest.mark.slow
def test_smollm2_gives_the_same_tokens_with_drafts():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    question = [{"role": "user", "content": "Tom has 3 boxes of 12 apples. How many apples does he have?"}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(question, add_generation_prompt=True)
    engines = [make_engine(model, [2], context=128, decoding=Decoding(n), kv_gib=0.05) for n in (0, 3)]
    plain, drafted = (run_tree(e, [prompt["input_ids"]], n=2, sampling=Sampling(), cap=32) for e in engines)
    assert tokens_of(drafted) == tokens_of(plain)
    assert engines[1].take_metrics()["tokens_per_pass"] > 1.05


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_sample_ends_with_the_token_that_completes_a_stop_string(drafts):
    def decode(ids):
        return "".join(["a", "b", "ab", "c", "bc", "ca"][token] for token in ids)

    model = repetitive_model()
    prompt = [2, 3, 0, 1]  # holds the stop string, and ends with its beginning
    decoding = Decoding(drafts, stop=("abc", "cccc"), decode=decode)
    engine = make_engine(model, (), decoding=decoding)
    unstopped = make_engine(model, ())
    samples = run_tree(engine, [prompt], n=4, sampling=Sampling(2), cap=12).values()
    for sample in samples:
        request = sample.request
        alone = Request(request.ids, request.n, request.max_tokens, request.seed, request.sampling)
        whole = run(unstopped, alone)[sample.index].tokens
        texts = [decode(request.ids[4:] + whole[:length]) for length in range(len(whole) + 1)]
        length = next((n for n, text in enumerate(texts) if "abc" in text or "cccc" in text), None)
        assert sample.tokens == whole[:length]
        assert sample.truncated == (length is None)
    assert {sample.truncated for sample in samples} == {True, False}


@pytest.mark.parametrize(("kind", "triton"), [("qwen3", False), ("llama", False), ("qwen3", True)])
def test_fp8_kv_is_close_and_its_scales_follow_the_weights(kind, triton):
    """The second weights compute the same function with keys and values far beyond FP8's 448."""
    model = tiny_model(kind, num_hidden_layers=1)
    engine = make_engine(model, (), triton, decoding=Decoding(2, "fp8"))
    assert "FP8 KV" in engine.levers
    request = Request(prompts_of([20])[0], 2, 6, 0, log_probs=True)
    first = run(engine, request)
    gaps = [torch.tensor(s.log_probs) - log_probs(model, request.ids, s.tokens) for s in first]
    assert 1e-4 < torch.cat(gaps).abs().mean() < 0.05

    attention = model.model.layers[0].self_attn
    key, query = (
        (attention.k_norm, attention.q_norm) if kind == "qwen3" else (attention.k_proj, attention.q_proj)
    )
    for larger, smaller in (key, query), (attention.v_proj, attention.o_proj):
        larger.weight.data *= 1024
        smaller.weight.data /= 1024
    load(engine, model)
    for before, after in zip(first, run(engine, request), strict=True):
        assert after.log_probs == pytest.approx(before.log_probs, abs=1e-4)


@settings(max_examples=8)
@given(st.integers(0, 2**31), st.integers(2, 5), st.integers(1, 19))
def test_a_sample_depends_on_neither_the_cap_nor_the_number_of_samples(seed, n, cap):
    engine, [prompt] = make_engine(tiny_model()), prompts_of([5])
    few, many = (run(engine, Request(prompt, *size, seed, Sampling())) for size in ((n, cap), (6, 20)))
    assert [sample.tokens for sample in few] == [sample.tokens[:cap] for sample in many[:n]]
    assert len({tuple(sample.tokens) for sample in many}) > 1


@pytest.mark.parametrize(("kind", "drafts"), [("qwen3", 0), ("qwen3", None), ("qwen2", 1), ("qwen3_moe", 2)])
def test_the_triton_passes_sample_from_the_model(kind, drafts):
    """Rows end and are pre-empted, and so pages move, while prefixes longer than a block are read."""
    model = tiny_model(kind, num_hidden_layers=1, vocab_size=8)
    prompts = prompts_of([70, 1], 8)
    engine = make_engine(
        model, triton=True, context=128, decoding=Decoding(drafts), kv_gib=8 * PAGE_GIB * 2 / 3
    )
    got = run_tree(engine, prompts, n=2, cap=8)
    assert tokens_of(got) == tokens_of(run_tree(make_engine(model, context=128), prompts, n=2, cap=8))
    assert_log_probs_match(model, got.values())
    metrics = engine.take_metrics()
    assert (metrics["tokens_per_pass"] > 1) == (drafts != 0)
    assert metrics["prefilled_tokens"] > 70 + 1
    assert engine.pool.free == engine.pool.size


@pytest.mark.parametrize(("shared", "prefix_reads"), [(True, 2), (False, 9)])
def test_a_prefix_is_read_once_for_eight_rows_unless_that_is_off(monkeypatch, shared, prefix_reads):
    counted = []

    def counting(*arguments):
        reads = plan_reads(*arguments)
        counted.append(int(reads.tokens()))
        return reads

    # Nothing is recorded: tensors made during a graph's capture may not be read.
    monkeypatch.setattr(graphs.GraphSteps, "_record", lambda _, work: work)
    monkeypatch.setattr(graphs, "plan_reads", counting)
    engine = make_engine(tiny_model(num_hidden_layers=1), (), triton=True, context=128, shared_reads=shared)
    run(engine, Request(prompts_of([65])[0], 9, 1, 0))
    assert counted == [64 * prefix_reads + 9 + 7]  # and each row's own token, and those of the padding
    assert engine.levers == (["shared reads"] if shared else [])


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.6, 0.95, 20)])
@pytest.mark.parametrize(("kind", "decoding"), [("qwen3", Decoding(3, "fp8")), ("llama", STOCK)])
def test_a_recorded_pass_needs_nothing_from_the_host(monkeypatch, kind, decoding, sampling):
    engine = make_engine(tiny_model(kind, num_hidden_layers=1), (), triton=True, decoding=decoding)
    waits = HostWaits()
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
    assert rows <= graphs.graph_size(rows) < max(rows + 8, 1.125 * rows)
    assert graphs.graph_size(graphs.graph_size(rows)) == graphs.graph_size(rows)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a replayed graph calls no Python")
def test_a_prefix_is_stored_once_and_finished_rows_are_replaced(monkeypatch):
    engine, batches = make_engine(tiny_model(), range(1, 9), max_rows=8), []
    logits = engine.decoder.logits

    def watched(tokens, positions, attend):
        shared = engine.pool.pages_in_use(shared=True)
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
        make_engine(tiny_model(), kv_gib=5 * PAGE_GIB)


def test_damaged_weights_stop_the_run():
    model = tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        run(make_engine(model), Request([3], 1, 5, seed=0))
