"""The paper's five benchmarks by name. Anything else that is called a benchmark is a file or a Hub id."""

from pathlib import Path
from typing import NamedTuple

from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.data.tables import without_compression


class Benchmark(NamedTuple):
    """Where a named benchmark is on the Hugging Face Hub."""

    title: str
    hub_id: str
    split: str
    config: str | None = None
    gated: bool = False


BENCHMARKS = {
    "aime24": Benchmark("AIME'24", "HuggingFaceH4/aime_2024", "train"),
    "aime25": Benchmark("AIME'25", "MathArena/aime_2025", "train"),
    "math500": Benchmark("MATH-500", "HuggingFaceH4/MATH-500", "test"),
    "amc23": Benchmark("AMC'23", "math-ai/amc23", "test"),
    "gpqa_diamond": Benchmark("GPQA Diamond", "Idavidrein/gpqa", "train", "gpqa_diamond", gated=True),
}
OPEN_BENCHMARKS = tuple(name for name, benchmark in BENCHMARKS.items() if not benchmark.gated)


def benchmark_name(source: str) -> str:
    """What its results are filed under. A file `aime24.jsonl` stands in for `aime24`."""
    return without_compression(Path(source)).stem


def benchmark_title(name: str) -> str:
    return BENCHMARKS[name].title if name in BENCHMARKS else name


def benchmark_data(source: str, like: FormatSettings) -> DataSettings:
    """How to read a benchmark. A named one takes only the wording of prompts from `like`."""
    named = BENCHMARKS.get(source)
    if named:
        return DataSettings(train=named.hub_id, split=named.split, config=named.config, **like.wording)
    return DataSettings(train=source, **like.model_dump(include=set(FormatSettings.model_fields)))
