"""The Triton kernels against plain torch: on a GPU where there is one, and otherwise in the interpreter."""

import json
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from host_waits import HostWaits
from hypothesis import given
from hypothesis import strategies as st
from reference import saved_names
from tiny import VOCAB, YARN, tiny_model

from pppo_megatron.kernels import fused_head
from pppo_megatron.kernels.fp8_kv import FP8, kv_scales, to_fp8
from pppo_megatron.kernels.logit_rows import log_sum_exp
from pppo_megatron.kernels.reads import BLOCK, MOST_VECTORS, READERS, plan_reads
from pppo_megatron.kernels.shared_attention import shared_attention
from pppo_megatron.model.layers import each_sequence, whole_pack
from pppo_megatron.model.packing import pack
from pppo_megatron.rollout.embedded.decoder import Decoder
from pppo_megatron.types import Row
from pppo_megatron.world import local_device

DEVICE = local_device()


def radix_table(rng, families, width):
    """Each family is (shared tokens, each row's own tokens), and may branch off the one before it."""
    free, rows = iter(rng.sample(range(1, 20_000), 19_999)), []
    for shared, owns in families:
        prefix = rng.choice(rows)[: rng.randrange(shared + 1)][:70] if rows else []
        prefix += [next(free) for _ in range(shared - len(prefix))]
        rows += [prefix + [next(free) for _ in range(own)] for own in owns]
    rng.shuffle(rows)
    table = torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int32)
    return table.to(DEVICE), torch.tensor([len(row) for row in rows], device=DEVICE)


def plain_attention(query, keys, values, table, lengths):
    """Each of a row's newest tokens by itself, in float64."""
    queries, results = len(query) // len(table), []
    for index, vectors in enumerate(query.double()):
        row, token = divmod(index, queries)
        slots = table[row, : lengths[row] - queries + 1 + token]
        stored = (part[slots].double().transpose(0, 1) for part in (keys, values))
        results.append(F.scaled_dot_product_attention(vectors[:, None], *stored, scale=0.2, enable_gqa=True))
    return torch.stack(results)[:, :, 0]


def random_pool(table, heads, kv_heads, size, dtype, queries=1):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 20_000, kv_heads, size, device=DEVICE).to(dtype)
    keys[0] = values[0] = torch.nan  # where the table points after a row's end
    return torch.randn(len(table) * queries, heads, size, device=DEVICE).to(dtype), keys, values


# With drafts, the row of 513 has queries that see nothing of its last span, and the twins share their drafts.
FAMILIES = [(600, [1, 5, 64, 600]), (128, [0, 0]), (70, [2] * 11), (0, [4, 513]), (90, [7])]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype", "share", "queries"),
    [
        (4, 2, 16, torch.float32, True, 1),
        (4, 2, 16, torch.float32, True, 4),
        (5, 1, 24, torch.float32, True, 3),
        (16, 1, 16, torch.float32, True, 4),
        (1, 1, 16, torch.float32, False, 2),
        (4, 1, 128, torch.bfloat16, True, 4),
    ],
    ids=str,
)
def test_shared_attention_is_plain_attention(heads, kv_heads, size, dtype, share, queries):
    table, lengths = radix_table(random.Random(heads), FAMILIES, 1200)
    tensors = random_pool(table, heads, kv_heads, size, dtype, queries)
    reads = plan_reads(table, lengths, share, queries, heads // kv_heads)
    assert (reads.tokens() < lengths.sum()) == share
    got = shared_attention(*tensors, 0.2, reads)
    limit = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(got.double(), plain_attention(*tensors, table, lengths), rtol=0, atol=limit)


def test_a_prefix_longer_than_its_shortest_spans_is_read_whole():
    table, lengths = radix_table(random.Random(0), [(2200, [3, 4])], 2300)
    tensors = random_pool(table, 2, 1, 16, torch.float32, 2)
    got = shared_attention(*tensors, 0.2, plan_reads(table, lengths, queries=2))
    torch.testing.assert_close(got.double(), plain_attention(*tensors, table, lengths), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=str)
def test_attention_over_fp8_is_plain_attention_over_the_rounded_numbers(dtype, limit):
    table, lengths = radix_table(random.Random(0), [(200, [4, 70]), (0, [9])], 300)
    query, keys, values = random_pool(table, 4, 2, 16, dtype, 4)
    scales = torch.tensor([8.0, 1 / 64], device=DEVICE)
    query = query / 256
    keys = to_fp8(256 * keys, scales[0])  # many are beyond FP8's 448
    values = to_fp8(values, scales[1])
    got = shared_attention(query, keys, values, 0.2, plan_reads(table, lengths, queries=4), scales)
    want = plain_attention(query, keys.double() * scales[0], values.double() * scales[1], table, lengths)
    assert got.dtype == dtype
    torch.testing.assert_close(got.double(), want, rtol=0, atol=limit)


@pytest.mark.parametrize("qwen3", [True, False])
def test_fp8_scales_hold_the_largest_key_and_value_and_waste_little_range(qwen3):
    torch.manual_seed(0)
    norm, key_weight, value_weight = torch.randn(64), torch.randn(16, 64), torch.randn(16, 64)
    key_norm, value_bias = 50 * torch.randn(16), 10 * torch.randn(16)
    scales = kv_scales(norm, key_weight, value_weight, 16, key_norm if qwen3 else None, None, value_bias)
    # The inputs that drive each channel furthest: along its weights, or for Qwen3's keys, that channel alone.
    along = torch.cat([key_weight, value_weight, -value_weight]) * norm
    hidden = F.rms_norm(along, [64], norm)
    keys = F.rms_norm(torch.eye(16), [16], key_norm) if qwen3 else hidden @ key_weight.T
    for tensor, scale in zip((keys, hidden @ value_weight.T + value_bias), scales, strict=True):
        assert 448 / 3 < tensor.abs().max() / scale <= 448
        stored = to_fp8(tensor, scale)
        assert stored.dtype == FP8
        torch.testing.assert_close(stored.float() * scale, tensor, rtol=1 / 16, atol=float(scale) / 1024)


@given(
    st.lists(
        st.tuples(st.integers(0, 300), st.lists(st.integers(4, 99), min_size=1, max_size=12)),
        min_size=1,
        max_size=4,
    ),
    st.integers(1, 4),
    st.sampled_from([1, 5, 16, 64]),
    st.randoms(use_true_random=True),
)
def test_a_plan_serves_each_row_once_and_counts_what_it_reads(families, queries, heads_per_kv, rng):
    table, lengths = radix_table(rng, families, 400)
    reads = plan_reads(table, lengths, True, queries, heads_per_kv)
    served, tokens = [], 0
    for place, count in enumerate(reads.readers.tolist()):
        rows = reads.order[place : place + count].tolist()
        served += rows
        assert count <= READERS and count * queries * heads_per_kv <= MOST_VECTORS
        for row in rows:
            shared = reads.shared[row]
            assert shared == reads.shared[rows[0]] and shared <= lengths[row] - queries + 1
            assert torch.equal(table[row, :shared], table[rows[0], :shared])
            tokens += lengths[row] if row == rows[0] else lengths[row] - shared
    assert sorted(served) == list(range(len(table)))
    assert reads.tokens() == tokens


@pytest.mark.parametrize("prefix", [BLOCK - 1, BLOCK, 1200])
def test_each_prefix_is_read_once_for_its_eight_continuations(prefix):
    table, lengths = radix_table(random.Random(0), [(prefix, [30] * 8)] * 3, 1300)
    if prefix >= 2 * BLOCK:  # where the families have a prompt in common too, the longer prefix wins
        table[:, :BLOCK] = table[0, :BLOCK].clone()
    whole_blocks = prefix // BLOCK * BLOCK
    assert plan_reads(table, lengths).tokens() == lengths.sum() - 3 * 7 * whole_blocks


def test_planning_reads_nothing_back():
    waits = HostWaits()
    waits.around(plan_reads)(*radix_table(random.Random(0), FAMILIES, 1200))
    assert waits.operations and not waits.found


@pytest.mark.gpu
def test_a_cuda_graph_follows_a_changed_table():
    table, lengths = radix_table(random.Random(0), [(0, [9] * 20)], 1200)
    tensors, graph = random_pool(table, 32, 8, 128, torch.bfloat16, 4), torch.cuda.CUDAGraph()
    shared_attention(*tensors, 0.2, plan_reads(table, lengths, True, 4, 4))
    with torch.cuda.graph(graph):
        got = shared_attention(*tensors, 0.2, plan_reads(table, lengths, True, 4, 4))
    for old, new in zip((table, lengths), radix_table(random.Random(1), FAMILIES, 1200), strict=True):
        old.copy_(new)
    graph.replay()
    torch.testing.assert_close(got.double(), plain_attention(*tensors, table, lengths), rtol=0, atol=2e-2)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("ranks", [1, 2])
def test_triton_rows_give_log_softmax_and_its_gradient(monkeypatch, dtype, limit, ranks):
    """With two ranks, this is the second, and the first one's share is worked out here."""
    torch.manual_seed(0)
    logits = (5 * torch.randn(6, 9000, device=DEVICE) + 100).to(dtype)
    targets, upstream = (
        torch.tensor([0, 4499, 4500, 8999, 4096, 7], device=DEVICE),
        torch.randn(6, device=DEVICE),
    )
    tempered = (logits.double() / 0.7).requires_grad_()
    want = tempered.log_softmax(1)[range(6), targets]
    want.backward(upstream.double())
    first = 4500 * (ranks - 1)

    def gather(parts, *_):
        picked = tempered[range(6), targets] * (targets < first)
        parts[0].copy_(torch.stack([tempered[:, :first].logsumexp(1), picked]).detach())

    monkeypatch.setattr(fused_head.dist, "all_gather", gather)
    group = SimpleNamespace(rank=lambda: ranks - 1, size=lambda: ranks)
    got, backward = fused_head.triton_rows(logits[:, first:].clone(), 0.7, targets, group)
    torch.testing.assert_close(got.double(), want.detach(), rtol=0, atol=1e-4)
    torch.testing.assert_close(backward(upstream).double(), tempered.grad[:, first:], rtol=limit, atol=1e-4)


@pytest.mark.parametrize("width", [1, 24, 128, 5000])
def test_log_sum_exp_of_short_and_long_rows(width):
    torch.manual_seed(0)
    logits = (5 * torch.randn(37, width, device=DEVICE) - 100).bfloat16()
    want = (logits.double() * 1.5).logsumexp(1)
    torch.testing.assert_close(log_sum_exp(logits, 1.5).double(), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {"num_attention_heads": 6, "head_dim": 24, "intermediate_size": 1100}),
        ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 64}),
        ("llama", {"num_attention_heads": 3, "num_key_value_heads": 3}),
        ("qwen3_moe", {"num_experts_per_tok": 4}),
    ],
)
@torch.no_grad()
def test_the_fused_model_is_the_transformers_model(kind, changes, dtype, limit):
    model = tiny_model(kind, num_hidden_layers=2, **changes)
    ids = torch.randint(VOCAB, (20,))
    decoder = Decoder(model.config, dtype, DEVICE, fp8=False, fused=True)
    decoder.unload()
    decoder.load(saved_names(model.named_parameters()).items())

    def attend(layer, query, kv, scale):
        heads_first = (part.transpose(0, 1) for part in (query, *kv))
        attended = F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True)
        return attended.transpose(0, 1)

    got = decoder.fused.logits(ids.to(DEVICE), torch.arange(20, device=DEVICE), attend)
    torch.testing.assert_close(got.float().cpu(), model(ids[None]).logits[0], rtol=0, atol=limit)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_flash_call_attends_within_each_sequence(device):
    """On the meta device this holds only the call's arguments, and its backward's, against torch."""
    boundaries = pack([Row([1] * n, [1]) for n in (1, 200, 37)], 1, DEVICE).boundaries
    boundaries.cu_seqlens_q = boundaries.cu_seqlens_q.to(device)
    inputs = [torch.randn(238, n, 64, device=device).bfloat16().requires_grad_() for n in (4, 2, 2)]
    upstream, results = torch.randn_like(inputs[0]), []
    for attend in (whole_pack, each_sequence):
        attended = attend(*inputs, boundaries)
        results.append([attended, *torch.autograd.grad(attended, inputs, upstream)])
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


@pytest.mark.slow
def test_every_kernel_compiles_for_an_h100():
    lines = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("compile_kernels.py")], text=True
    )
    kernels = [json.loads(line) for line in lines.splitlines()]
    assert {k["kernel"] for k in kernels} == {
        "attend_spans",
        "merge_spans",
        "sum_rows",
        "spread_rows",
        "add_norm_rows",
        "rotate_rows",
        "swiglu_rows",
    }
    for kernel in kernels:
        assert kernel["shared"] <= 227 * 1024
        if kernel["dtype"] == "torch.bfloat16":
            assert kernel["wide_loads"] and not kernel["stack"], kernel
            assert kernel["tensor_cores"] == (kernel["kernel"] == "attend_spans")
