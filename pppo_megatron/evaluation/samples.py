"""Graded samples that are kept on disk a batch at a time, so that work which was interrupted goes on."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from pppo_megatron.config import EvalConfig
from pppo_megatron.data.problem import Prompt
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.settings import EvaluationSettings
from pppo_megatron.model.source import ModelSource
from pppo_megatron.model.stored import read_weights
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rollout.engine import Sampling
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.rollout.handover import hand_over
from pppo_megatron.rollout.sampler import Plan, Sampler, stream_seed
from pppo_megatron.training.folder import replace_text
from pppo_megatron.types import Group
from pppo_megatron.world import World

Record = dict[str, Any]


@dataclass
class SavedSampler:
    sampler: Sampler
    settings: EvaluationSettings
    seed: int
    folder: Path
    identity: object
    """Whatever else decides the samples and their grades, such as the weights."""
    _files: list[str] = field(default_factory=list)

    def sample(
        self, name: str, prompts: list[Prompt], count: int, cap: int, ids: bool = False
    ) -> list[Record]:
        """One record for each prompt. A batch's file is named by all that decides it, so none is ever stale."""
        settings, world = self.settings, self.sampler.world
        plan = Plan(count, cap, Sampling(settings.temperature, settings.top_p, settings.top_k))
        batches = list(batched(prompts, max(1, settings.batch_samples // count)))
        records: list[Record] = []
        for number, batch in enumerate(batches, 1):
            seed = stream_seed(self.seed, name, number)
            digest = hashlib.sha256(repr((self.identity, batch, plan, seed, ids)).encode()).hexdigest()
            path = self.folder / "samples" / f"{name}-{number:04}-{digest[:12]}.jsonl"
            if not world.lead(path.exists):
                groups = self.sampler.sample(list(batch), plan, seed, f"{name} {number}/{len(batches)}")
                if world.leads:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    replace_text(path, "".join(json.dumps(self._record(g, ids)) + "\n" for g in groups))
            records += world.lead(lambda: _read(path, len(batch)))  # noqa: B023 (called at once)
            self._files.append(str(path.relative_to(self.folder)))
        return records

    def take_files(self) -> list[str]:
        """Those used since the last call."""
        files, self._files = self._files, []
        return files

    def _record(self, group: Group, ids: bool) -> Record:
        prompt, decode = group.prompt, self.sampler.decode
        return {
            "question_id": prompt.problem.id,
            "gold": prompt.problem.answer,
            "opening": decode(prompt.opening),
            "correct": [output.correct for output in group.outputs],
            "truncated": [output.truncated for output in group.outputs],
            "lengths": [len(output.ids) for output in group.outputs],
            "responses": [decode(output.ids) for output in group.outputs],
        } | ({"ids": [output.ids for output in group.outputs]} if ids else {})


def _read(path: Path, count: int) -> list[Record]:
    """Less the texts, which are for people to read."""
    try:
        records = [json.loads(line) | {"responses": None} for line in path.read_bytes().splitlines()]
    except ValueError:
        records = []
    if len(records) != count:
        raise InputError(f"{path} is damaged; delete it, and it will be sampled again")
    return records


@contextmanager
def sampling(config: EvalConfig, source: ModelSource, context: int, world: World) -> Iterator[SavedSampler]:
    """An engine that holds a stored model, with no trainer."""
    folder, dtype = Path(config.output_dir).expanduser(), getattr(torch, config.model.dtype)
    weights = read_weights(source.folder, source.config)
    files = sorted(
        (p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in source.folder.iterdir() if p.is_file()
    )
    identity = [file for file in files if file[0].endswith((".safetensors", ".distcp", "config.json"))]
    with (
        Grader(config.grading) as grader,
        closing(
            start_engine(config.rollout, source, dtype, context, world, folder, config.data.stop)
        ) as engine,
    ):
        engine.sleep()
        hand_over(engine, weights)
        sampler = Sampler(engine, grader, source.decode, world, config.data.stop)
        yield SavedSampler(
            sampler, config.evaluation, config.seed, folder, (identity, str(dtype), config.grading.verifier)
        )
