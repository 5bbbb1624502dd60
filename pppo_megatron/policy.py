"""The model under training in its two forms, a trainer and an engine, which may take turns on the same devices."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from pppo_megatron.config import Config
from pppo_megatron.errors import RunError
from pppo_megatron.heap import release_freed_memory
from pppo_megatron.model.build import build_model, start_parallel
from pppo_megatron.model.layout import expert_count
from pppo_megatron.model.loading import load_model
from pppo_megatron.model.offload import Offload
from pppo_megatron.model.source import ModelSource
from pppo_megatron.rollout.engine import Engine, Sampling
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.rollout.handover import hand_over, sample_family
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Row
from pppo_megatron.world import World

log = logging.getLogger(__name__)

CHECK_PROMPT_TOKENS = 128
"""KV is shared in blocks of 64 tokens, so the start-up check needs a prompt of more than that."""
CHECK_RESPONSE_TOKENS = 48
FLOAT32_GAP = 1e-3
"""In nats a token. In float32, exact decoding differs from the trainer by about 1e-6."""


class Policy:
    """Made on every rank, whose calls are all collective. Call `start` first, and `close` whatever happens."""

    engine: Engine
    trainer: Trainer

    def __init__(self, config: Config, source: ModelSource, context: int, world: World) -> None:
        """`context` is the longest prompt and response together."""
        self.config = config
        self.source = source
        self.context = context
        self.world = world
        self.reference: Passes | None = None
        """The model that the run began with, if the method needs it."""
        self.rollout = config.rollout
        """The settings with which the engine runs: the run's, unless its fast path failed the check."""
        self._version = 0
        self._offloads: list[Offload] = []

    def start(self, step: int, reference: Path | None, example: list[int]) -> None:
        """Load the weights, and leave the engine awake with them.

        Args:
            step: The steps done so far. Unless it is 0, the source's folder is a checkpoint to resume from.
            reference: The folder of the reference model, if there is to be one.
            example: A prompt with which to check the engine's fast path.
        """
        config, hf = self.config, self.source.config
        self._version = step
        self._start_engine()  # before the trainer, as colocated servers size their KV by the free memory
        start_parallel(config.parallel)
        if step:
            gpt = build_model(hf, config.model, config.parallel)
        else:
            gpt = load_model(self.source.folder, hf, config.model, config.parallel)
        self.trainer = Trainer(
            gpt, hf, config.model, config.optimizer, config.rollout.temperature, self.world
        )
        if step:
            self.trainer.load(self.source.folder)
        if reference:
            frozen = load_model(reference, hf, config.model, config.parallel)
            self.reference = Passes(frozen, config.model, config.rollout.temperature, self.world)
        self.sync(step)
        if levers := self.world.broadcast(self.engine.levers):
            self._check_fast_path(levers, example)

    def to_trainer(self) -> None:
        """Put the engine to sleep, and give the devices to the trainer."""
        self.engine.sleep()
        self._release_freed_memory()
        self._restore()

    def sync(self, step: int) -> None:
        """Give the devices back to the engine, with the trainer's weights, which are those after `step`."""
        self._version = step
        self._release_freed_memory()
        hand_over(self.engine, self.trainer.weights(), step, make_room=self._offload)

    @contextmanager
    def trainer_at_hand(self) -> Iterator[Trainer]:
        """For work that changes no weight. The engine is disturbed only if the trainer has left the device to it."""
        if not self._offloads:
            yield self.trainer
            return
        self.to_trainer()
        yield self.trainer
        self.sync(self._version)

    def close(self) -> None:
        if hasattr(self, "engine"):
            self.engine.close()

    @property
    def takes_turns(self) -> bool:
        """Whether the trainer leaves the device while the engine samples."""
        return self.world.device.type == "cuda" and self.config.rollout.colocated

    def _start_engine(self) -> None:
        config = self.config
        dtype = getattr(torch, config.model.dtype)
        work_dir = Path(config.output_dir).expanduser()
        routes = self.rollout.replay_routing and expert_count(self.source.config) > 0
        self.engine = start_engine(
            self.rollout, self.source, dtype, self.context, self.world, work_dir, config.data.stop, routes
        )
        self.engine.sleep()

    def _release_freed_memory(self) -> None:
        """Only the embedded engine on a CPU takes turns with the trainer in this process's heap."""
        if self.world.device.type == "cpu" and self.rollout.engine == "embedded":
            release_freed_memory()

    def _offload(self) -> None:
        if self.takes_turns:
            self._offloads = [self.trainer.offload()]
            if self.reference:
                self._offloads.append(Offload(list(self.reference.model.parameters())))

    def _restore(self) -> None:
        while self._offloads:
            self._offloads.pop().restore()

    def _check_fast_path(self, levers: list[str], example: list[int]) -> None:
        """Sample one small family and have the trainer score it. If the two disagree, decode the stock way."""
        tokens = min(CHECK_RESPONSE_TOKENS, self.config.rollout.max_response_tokens)
        length = min(max(len(example), CHECK_PROMPT_TOKENS), self.context - tokens)
        prompt = list(islice(cycle(reversed(example)), length))[::-1]  # repeated, which also invites drafts
        fault = self._disagreement(prompt, tokens)
        if fault is None:
            log.info("decoding with %s agrees with the trainer", " and ".join(levers))
            return
        log.warning(
            "decoding with %s failed its check: %s. Using stock decoding.", " and ".join(levers), fault
        )
        self.close()
        self.rollout = self.config.rollout.stock()
        self._start_engine()
        self._restore()
        self.sync(self._version)
        if self.world.broadcast(self.engine.levers):
            raise RunError(
                f"start the servers at rollout.sglang.urls without {' and '.join(levers)}: {fault}"
            )

    def _disagreement(self, prompt: list[int], tokens: int) -> str | None:
        """What went wrong, if anything did. Outputs and continuations are judged apart, as they read KV differently."""
        rows: list[Row] = []
        error = None
        if self.engine.share(1):
            try:
                family = sample_family(self.engine, prompt, tokens, Sampling(self.config.rollout.temperature))
                rows = [
                    Row(s.request.ids, s.tokens, {"sampled": np.array(s.log_probs)}, s.routes) for s in family
                ]
            except Exception as failure:  # whatever a kernel or a server raises is a reason to do without it
                error = f"{type(failure).__name__}: {failure}"
        rows, error = self.world.broadcast((rows, error))
        if error:
            return error
        with self.trainer_at_hand() as trainer:
            scores = self.world.broadcast(trainer.passes.score(rows))
        limit = self.config.rollout.max_log_prob_gap
        if self.config.model.dtype == "float32" and self.rollout.kv_dtype == "auto":
            limit = min(limit, FLOAT32_GAP)
        gaps: dict[str, list[float]] = {}
        for row, score in zip(rows, scores, strict=True):
            kind = "outputs" if row.prompt == prompt else "continuations"
            gaps.setdefault(kind, []).extend(np.abs(score.log_probs - row.terms["sampled"]))
        for kind, by_token in gaps.items():
            if not np.mean(by_token) <= limit:
                return f"its {kind}' log-probs are {np.mean(by_token):.3g} nats a token from the trainer's"
        return None
