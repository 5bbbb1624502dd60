"""Real samples of a few questions, for the benchmarks that replay text."""

import argparse
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--siblings",
        type=Path,
        required=True,
        help="a parquet file with a row for each sample: `question`, and its token `ids` (see docs/decoding.md)",
    )


def read(path: Path) -> list[list[list[int]]]:
    """For each question, the token ids of each of its samples."""
    samples = defaultdict(list)
    for row in pyarrow.parquet.read_table(path, columns=["question", "ids"]).to_pylist():
        if row["ids"]:
            samples[row["question"]].append(row["ids"])
    return list(samples.values())
