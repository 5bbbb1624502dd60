"""avg@k on benchmarks, for a stored model or for the one under training."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

from pppo_megatron.config import EvalConfig
from pppo_megatron.data.problem import Prompt
from pppo_megatron.evaluation.results import Evaluation
from pppo_megatron.evaluation.samples import SavedSampler, sampling
from pppo_megatron.evaluation.sets import benchmark_prompts, read_benchmarks
from pppo_megatron.evaluation.statistics import accuracy, pass_at
from pppo_megatron.evaluation.tables import evaluation_table
from pppo_megatron.model.source import ModelSource, open_model
from pppo_megatron.model.stored import open_weights
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.world import World

log = logging.getLogger(__name__)


class Subject:
    """A stored model with its prompts. All is checked before a weight is read."""

    def __init__(self, path: str, config: EvalConfig, world: World) -> None:
        self.config, self.world, settings = config, world, config.evaluation
        benchmarks = world.lead(lambda: read_benchmarks(settings, config.data, config.seed))
        self.source: ModelSource = open_model(str(world.lead(lambda: open_model(path).folder)))
        open_weights(self.source.folder, self.source.config)
        self.prompts = benchmark_prompts(benchmarks, self.source, settings, config.data)
        self._longest = max(len(prompt.ids) for prompts in self.prompts.values() for prompt in prompts)
        self.cap = min(
            settings.max_response_tokens, self.source.config.max_position_embeddings - self._longest
        )
        if self.cap < settings.max_response_tokens:
            log.info("responses are capped at %d tokens, as the positions of %s end there", self.cap, path)

    @contextmanager
    def running(self) -> Iterator[SavedSampler]:
        with ExitStack() as stack:
            self.world.lead(lambda: stack.enter_context(RunFolder(self.config.output_dir).locked()))
            yield stack.enter_context(
                sampling(self.config, self.source, self._longest + self.cap, self.world)
            )


def evaluate_model(world: World, config: EvalConfig) -> None:
    subject = Subject(config.model.path, config, world)
    with subject.running() as saved:
        results = evaluate(saved, config.model.path, subject.prompts, subject.cap)
    if world.leads:
        print(evaluation_table(results).markdown())
        log.info("samples and results are in %s", saved.folder)


def evaluate(
    saved: SavedSampler, model: str, benchmarks: dict[str, list[Prompt]], cap: int
) -> list[Evaluation]:
    count, short_cap = saved.settings.samples, min(cap, saved.settings.short_cap)
    results = []
    for name, prompts in benchmarks.items():
        records = saved.sample(name, prompts, count, cap)
        grades = [record["correct"] for record in records]
        short_grades = [
            [right and length <= short_cap for right, length in zip(r["correct"], r["lengths"], strict=True)]
            for r in records
        ]
        result = Evaluation(
            model=model,
            benchmark=name,
            questions=len(prompts),
            sample_files=saved.take_files(),
            samples=count,
            cap=cap,
            accuracy=accuracy(grades),
            short_cap=short_cap,
            short_accuracy=accuracy(short_grades),
            pass_at={k: pass_at(k, grades) for k in [*(2**i for i in range(count.bit_length())), count]},
            mean_length=fmean(length for record in records for length in record["lengths"]),
            truncation_rate=fmean(cut for record in records for cut in record["truncated"]),
        )
        if saved.sampler.world.leads:
            result.save(saved.folder)
        results.append(result)
    return results
