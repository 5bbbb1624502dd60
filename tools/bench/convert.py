"""Peak anonymous memory and time of `pppo convert`, on random weights of a real Qwen3 shape.

    python tools/bench/convert.py [--model Qwen/Qwen3-4B]

It needs free disk for three copies of the model. The last line's `ratio` is the model's size, which a converter
that loads the model would hold, over our larger peak.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import measure
import torch
from transformers import AutoConfig

from pppo_megatron.cluster.plan.shapes import QWEN3, Shape, model_config
from pppo_megatron.config import load_config
from pppo_megatron.model.hf_files import write_weights
from pppo_megatron.model.stored import read_weights
from pppo_megatron.model.weight_map import tensor_shapes

CONVERT = "import sys; from pppo_megatron.training.convert import convert; convert(*sys.argv[1:])"


def random_weights(config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A random column times a random row: drawing every number would take minutes."""
    for name, shape in tensor_shapes(config).items():
        row = torch.randn(shape[-1]).bfloat16()
        yield name, row if len(shape) == 1 else torch.randn(shape[0], 1).bfloat16() * row


def convert(source: Path, target: Path) -> tuple[int, float]:
    """Peak bytes, sampled every 10 ms, and seconds. Files mapped from disk do not count."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", CONVERT, source, target])
    peak = measure.peak_bytes(process, "RssAnon", "RssShmem")
    if process.returncode:
        sys.exit("the conversion failed")
    return peak, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=QWEN3, default="Qwen/Qwen3-4B")
    shape = model_config(load_config("qwen3-4b", [f"model.path={parser.parse_args().model}"]))
    config = AutoConfig.for_model(**vars(shape))
    size = 2 * Shape.of(shape).total
    with tempfile.TemporaryDirectory() as scratch:
        hf, mcore, back = (Path(scratch, name) for name in ("hf", "mcore", "back"))
        config.save_pretrained(hf)
        write_weights(hf, random_weights(config))
        results = {"to Megatron": convert(hf, mcore), "to Hugging Face": convert(mcore, back)}
        pairs = zip(read_weights(hf, config), read_weights(back, config), strict=True)
        if not all(torch.equal(before, after) for (_, before), (_, after) in pairs):
            sys.exit("the weights changed on the way")
    for direction, (peak, seconds) in results.items():
        print(
            f"{direction:<16}{peak / 1e9:6.2f} GB, {peak / size:4.0%} of {size / 1e9:.2f} GB, {seconds:4.0f} s"
        )
    print(json.dumps({"ratio": round(size / max(peak for peak, _ in results.values()), 2)}))


if __name__ == "__main__":
    main()
