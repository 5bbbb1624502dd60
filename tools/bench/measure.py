"""What the benchmarks share: Qwen3's shapes and lengths, a clock, and the table that each prints."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from pppo_megatron.cluster.plan.shapes import qwen3_shape

CAP = 10240
PROMPT = 150
N = G = 8
LENGTHS = Path(__file__).with_name("qwen3_lengths.jsonl")
"""How long Qwen3's answers to AIME'24 and '25 are, from samples published by zhengkid/AutoTTS and
zhengkid/Parallel-Probe. Each size's 60 questions were sorted by length, and their quantiles averaged in fives."""
GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if GPU else "float32"


def parser(description: str, size: str = "", workload: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if workload:
        result.add_argument(
            "--workload", type=Path, default=LENGTHS, help="statistics of real samples (a summary of Qwen3's)"
        )
    if size:
        result.add_argument("--size", default=size, choices=["1.7B", "4B", "8B"])
        result.add_argument(
            "--shrink",
            type=int,
            default=1 if GPU else 8,
            help="divide width, depth and lengths by this and the vocabulary by its square,\n"
            "which keeps each part's share of the arithmetic (%(default)s)",
        )
    return result


def qwen3(size: str, shrink: int) -> Any:
    shape = vars(qwen3_shape(f"Qwen/Qwen3-{size}"))
    group = shape["num_attention_heads"] // shape["num_key_value_heads"]
    for name in ("num_hidden_layers", "hidden_size", "intermediate_size", "num_key_value_heads"):
        shape[name] = max(1, shape[name] // shrink)
    shape["num_attention_heads"] = group * shape["num_key_value_heads"]
    shape["vocab_size"] //= shrink**2
    return AutoConfig.for_model(**shape, rope_parameters={"rope_type": "default", "rope_theta": 1e6})


def questions(workload: Path, size: str) -> list[dict[str, Any]]:
    """Each has `length_quantiles`. Unlike the summary, full statistics also have `accuracy_within_10240`."""
    return [row for row in map(json.loads, workload.read_text().splitlines()) if row["model"] == size]


def lengths(workload: Path, size: str, count: int, shrink: int) -> np.ndarray:
    """[questions, N, 1 + G]: whole responses, of an output and of each continuation with its prefix."""
    rng, rows = np.random.default_rng(0), questions(workload, size)
    drawn = [rng.choice(rows[row]["length_quantiles"], (N, 1 + G)) for row in rng.choice(len(rows), count)]
    return np.maximum(np.minimum(drawn, CAP) // shrink, 7)  # so that a 15% prefix is never empty


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    wait = torch.cuda.synchronize if GPU else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


def median_seconds[T](work: Callable[[], T], repeats: int) -> tuple[float, T]:
    """After one run to warm up, whose result is returned."""
    result = work()
    return statistics.median(timed(work)[0] for _ in range(repeats)), result


def in_turn[T](work: Mapping[str, Callable[[], T]], repeats: int) -> tuple[dict[str, float], dict[str, T]]:
    """Each one's median seconds, and the result of its run to warm up. Taking turns spreads any noise over all."""
    results = {name: function() for name, function in work.items()}
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats):
        for name, function in work.items():
            seconds[name].append(timed(function)[0])
    return {name: statistics.median(times) for name, times in seconds.items()}, results


def peak_bytes(process: Any, *fields: str) -> int:
    """The sum of these status fields, sampled until it ends: a child's rusage starts at its parent's size."""
    peak = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max(peak, sum(1024 * int(line.split()[1]) for line in status if line.startswith(fields)))
        time.sleep(0.01)
    return peak


def require_close(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    error = ((got.float() - want.float()).norm() / want.float().norm()).item()
    if not error < (0.03 if GPU else 1e-3):
        raise SystemExit(f"{name} did other work: its result differs by {error:.2g}")


def header(*titles: str) -> None:
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def verdict(ratio: float | None, **more: object) -> None:
    device = torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads"
    print(json.dumps({"ratio": ratio, **more, "device": device}))
