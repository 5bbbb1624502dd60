"""One layer's decode attention over a GPU's worth of continuations, with and without shared reads.

The batch is a moment in a step: each prefix's continuations that are still running, at real lengths. Ours is
charged its share of the plan, which serves all layers. Without a GPU, set TRITON_INTERPRET=1: that tries the
script, and its times mean nothing.
"""

from collections.abc import Callable
from functools import partial

import measure
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pppo_megatron.kernels.shared_attention import plan_reads, shared_attention
from pppo_megatron.world import local_device


def snapshot(lengths: np.ndarray, eta: float, prompt: int, room: int) -> tuple[Tensor, Tensor]:
    """A slot table that fills a pool of `room` tokens, and its rows' lengths."""
    rng, rows, used = np.random.default_rng(0), [], 0
    for output, *continuations in rng.permutation(lengths.reshape(-1, lengths.shape[-1])):
        prefix = int(eta * output)
        age = int(rng.integers(1, max(2, max(continuations) - prefix)))
        shared, used = torch.arange(used, used + prompt + prefix), used + prompt + prefix
        for _ in range(sum(total - prefix >= age for total in continuations)):
            rows.append(torch.cat([shared, torch.arange(used, used + age)]))
            used += age
        if used >= room:
            break
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).int()
    return table.to(local_device()), torch.tensor([len(row) for row in rows], device=local_device())


def unshared_flash(query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Callable:
    """Each row has its own contiguous copy of its KV, made beforehand."""
    slots = table[torch.arange(table.shape[1], device=table.device) < lengths[:, None]]
    keys, values, starts = keys[slots], values[slots], F.pad(lengths.cumsum(0), (1, 0)).int()
    if measure.GPU:
        ones = torch.arange(len(starts), device=table.device).int()
        arguments = (query, keys, values, ones, starts, 1, table.shape[1], 0.0, False, False)
        return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]
    rows = list(
        zip(query[:, None], keys.split(lengths.tolist()), values.split(lengths.tolist()), strict=True)
    )
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    return lambda: torch.stack([attend(*(t.transpose(0, 1) for t in row))[:, 0] for row in rows])


def seconds(work: Callable[[], object]) -> float:
    """On a GPU as it runs in an engine: replayed from a graph."""
    if not measure.GPU:
        return measure.timed(work)[0]
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(work, rep=100, return_mode="median") / 1000


def main() -> None:
    parser = measure.parser(__doc__, "4B")
    parser.add_argument("--tokens", type=int, default=400_000, help="in the KV pool; an H100's, at 4B")
    arguments = parser.parse_args()
    hf, device, dtype = (
        measure.qwen3(arguments.size, arguments.shrink),
        local_device(),
        getattr(torch, measure.DTYPE),
    )
    lengths = measure.lengths(arguments.workload, arguments.size, 32, arguments.shrink)
    ratios, shares = [], []
    measure.header("η", "rows", "kernel", "ms", "of copy bandwidth", "over ours")
    for eta in (0.15, 0.35):
        table, held = snapshot(lengths, eta, measure.PROMPT // arguments.shrink, arguments.tokens)
        shape = (2, int(table.max()) + 1, hf.num_key_value_heads, hf.head_dim)
        keys, values = pool = torch.randn(shape, device=device, dtype=dtype)
        query = torch.randn(len(table), hf.num_attention_heads, hf.head_dim, device=device, dtype=dtype)
        bandwidth = 2 * pool.nbytes / seconds(partial(torch.empty_like(pool).copy_, pool))
        ours = partial(shared_attention, query, keys, values, hf.head_dim**-0.5)
        reads = plan_reads(table, held)
        kernels: dict[str, tuple[Callable, Tensor]] = {
            "ours": (partial(ours, reads), reads.tokens()),
            "ours, sharing off": (partial(ours, plan_reads(table, held, share=False)), held.sum()),
            "torch's FlashAttention": (unshared_flash(query, keys, values, table, held), held.sum()),
        }
        want, times = ours(reads), {}
        for name, (kernel, tokens) in kernels.items():
            measure.require_close(name, kernel(), want)
            times[name] = seconds(kernel)
            if name == "ours":
                times[name] += seconds(partial(plan_reads, table, held)) / hf.num_hidden_layers
            share = int(tokens) * pool[:, 0].nbytes / times[name] / bandwidth
            shares += [share] * (name == "ours")
            cells = f"{1000 * times[name]:.3f}", f"{share:.0%}", f"{times[name] / times['ours']:.2f}×"
            measure.row(f"{eta:.0%}", len(table), name, *cells)
        ratios.append(min(time for name, time in times.items() if name != "ours") / times["ours"])
    measure.verdict(min(ratios), by_eta=ratios, bandwidth_share=min(shares))


if __name__ == "__main__":
    main()
