"""One layer's decode attention over a GPU's worth of continuations: each lever against plain decode attention.

The batch is a moment in a step: each prefix's continuations that are still running, at real lengths. The peer is
the faster of torch's FlashAttention and our kernel with no lever. Ours is charged its share of the plan, which
serves all layers. A pass with drafts is credited with --tokens-per-pass, which this script does not measure;
drafts.py does. The linear layers are left out, so a whole pass gains less.

Without a GPU, set TRITON_INTERPRET=1: that tries the script, and its times mean nothing.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import measure
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pppo_megatron.kernels.fp8_kv import FP8
from pppo_megatron.kernels.shared_attention import plan_reads, shared_attention
from pppo_megatron.rollout.sglang.levers import GPU_DRAFTS, Levers
from pppo_megatron.world import local_device


class Timing(NamedTuple):
    seconds: float
    bytes_read: int
    tokens_a_row: float


def snapshot(lengths: np.ndarray, eta: float, prompt: int, room: int) -> tuple[Tensor, Tensor]:
    """A slot table that fills a pool of `room` tokens, and its rows' lengths."""
    rng = np.random.default_rng(0)
    rows = []
    used = 0
    for output, *continuations in rng.permutation(lengths.reshape(-1, lengths.shape[-1])):
        prefix = int(eta * output)
        decoded = int(rng.integers(1, max(2, max(continuations) - prefix)))
        shared = torch.arange(used, used + prompt + prefix)
        used += len(shared)
        for _ in range(sum(total - prefix >= decoded for total in continuations)):
            rows.append(torch.cat([shared, torch.arange(used, used + decoded)]))
            used += decoded
        if used >= room:
            break
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).int()
    return table.to(local_device()), torch.tensor([len(row) for row in rows], device=local_device())


def flash_attention(query: Tensor, pool: Tensor, table: Tensor, lengths: Tensor) -> Callable[[], Tensor]:
    """One query a row. Each row has its own contiguous copy of its KV, made beforehand."""
    slots = table[torch.arange(table.shape[1], device=table.device) < lengths[:, None]]
    keys, values = pool[:, slots]
    query = query.contiguous()
    if measure.GPU:
        key_starts = F.pad(lengths.cumsum(0), (1, 0)).int()
        query_starts = torch.arange(len(key_starts), device=table.device).int()
        arguments = (query, keys, values, query_starts, key_starts, 1, table.shape[1], 0.0, False, False)
        return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]

    def attend(*row: Tensor) -> Tensor:
        q, k, v = (part.transpose(0, 1) for part in row)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)[:, 0]

    sizes = lengths.tolist()
    return lambda: torch.stack(list(map(attend, query[:, None], keys.split(sizes), values.split(sizes))))


def seconds(work: Callable[[], object]) -> float:
    """On a GPU as it runs in an engine: replayed from a graph."""
    if not measure.GPU:
        return measure.timed(work)[0]
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(work, rep=100, return_mode="median") / 1000


def time_kernels(
    hf: Any, pool: Tensor, table: Tensor, lengths: Tensor, arguments: argparse.Namespace
) -> dict[Levers | None, Timing]:
    """FlashAttention under None, and ours with each set of levers. Each must give FlashAttention's result."""
    drafts = arguments.drafts
    queries = pool.new_empty((len(table), 1 + drafts, hf.num_attention_heads, hf.head_dim)).normal_()
    wanted = [flash_attention(queries[:, n], pool, table, lengths - drafts + n)() for n in range(1 + drafts)]
    flash = flash_attention(queries[:, -1], pool, table, lengths)
    timings: dict[Levers | None, Timing] = {
        None: Timing(seconds(flash), int(lengths.sum()) * pool[:, 0].nbytes, 1)
    }

    heads_per_kv = hf.num_attention_heads // hf.num_key_value_heads
    alone = [Levers(), Levers(shared_reads=True), Levers(drafts=drafts), Levers(fp8=True)]
    for levers in [*alone, Levers(True, drafts), Levers(True, drafts, fp8=True)]:
        count = 1 + levers.drafts
        stored = pool.to(FP8) if levers.fp8 else pool
        scales = torch.ones(2, device=pool.device) if levers.fp8 else None
        plan = partial(plan_reads, table, lengths, levers.shared_reads, count, heads_per_kv)
        query = queries[:, -count:].flatten(0, 1).contiguous()
        ours = partial(shared_attention, query, stored[0], stored[1], hf.head_dim**-0.5, plan(), scales)
        measure.require_close(label(levers), ours(), torch.stack(wanted[-count:], 1).flatten(0, 1))
        time = seconds(ours) + seconds(plan) / hf.num_hidden_layers
        gained = arguments.tokens_per_pass if levers.drafts else 1
        timings[levers] = Timing(time, int(plan().tokens()) * stored[:, 0].nbytes, gained)
    return timings


def label(levers: Levers | None) -> str:
    if levers is None:
        return "torch's FlashAttention"
    return "ours, " + (" + ".join(levers.names) or "no lever")


def main() -> None:
    parser = measure.parser(__doc__, "4B")
    parser.add_argument("--tokens", type=int, default=400_000, help="in the KV pool; an H100's, at 4B")
    parser.add_argument("--drafts", type=int, default=GPU_DRAFTS, choices=range(1, 16), metavar="N")
    parser.add_argument(
        "--tokens-per-pass", type=float, default=2.0, help="with that many drafts (%(default)s)"
    )
    arguments = parser.parse_args()
    hf = measure.qwen3(arguments.size, arguments.shrink)
    lengths = measure.lengths(arguments.workload, arguments.size, 32, arguments.shrink)
    exact = Levers(shared_reads=True, drafts=arguments.drafts)
    gains: dict[str, list[float]] = {}
    exact_shares = []
    measure.header("η", "rows", "kernel", "ms a pass", "of copy bandwidth", "plain's time a token over its")
    for eta in (0.15, 0.35):
        table, held = snapshot(lengths, eta, measure.PROMPT // arguments.shrink, arguments.tokens)
        shape = (2, int(table.max()) + 1, hf.num_key_value_heads, hf.head_dim)
        # Numbers that FP8 holds exactly, so that every kernel has the same result.
        pool = torch.randn(shape, device=local_device()).to(FP8).to(getattr(torch, measure.DTYPE))
        bandwidth = 2 * pool.nbytes / seconds(partial(torch.empty_like(pool).copy_, pool))
        timings = time_kernels(hf, pool, table, held, arguments)
        plain = min(timings[None].seconds, timings[Levers()].seconds)
        for levers, timing in timings.items():
            gain = plain / (timing.seconds / timing.tokens_a_row)
            share = timing.bytes_read / timing.seconds / bandwidth
            gains.setdefault(label(levers), []).append(gain)
            if levers == exact:
                exact_shares.append(share)
            cells = f"{1000 * timing.seconds:.3f}", f"{share:.0%}", f"{gain:.2f}×"
            measure.row(f"{eta:.0%}", len(table), label(levers), *cells)
    by_eta = gains[label(exact)]
    assumed = {"assumed_tokens_per_pass": arguments.tokens_per_pass}
    measure.verdict(min(by_eta), by_eta=by_eta, bandwidth_share=min(exact_shares), levers=gains, **assumed)


if __name__ == "__main__":
    main()
