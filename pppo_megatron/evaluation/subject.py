"""The stored model that `pppo eval` or `pppo probe` puts to the test. No trainer is loaded."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path

import torch

from pppo_megatron.config import EvalConfig
from pppo_megatron.data.problem import Problem
from pppo_megatron.evaluation.conditions import describe_grader
from pppo_megatron.evaluation.configuration import as_trained
from pppo_megatron.evaluation.origin import Origin, find_origin
from pppo_megatron.evaluation.reading import read_like_training
from pppo_megatron.evaluation.results import Producer
from pppo_megatron.evaluation.samples import SavedSampler
from pppo_megatron.evaluation.sets import benchmark_prompts
from pppo_megatron.model.fingerprint import weights_fingerprint
from pppo_megatron.model.source import model_folder, open_model
from pppo_megatron.model.stored import open_weights, read_weights
from pppo_megatron.rewards import fingerprint
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.rollout.handover import hand_over
from pppo_megatron.rollout.sampler import Sampler
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.world import World

log = logging.getLogger(__name__)


class Subject:
    """A stored model with its prompts. Made on every rank. All inputs are checked before a weight is loaded.

    Args:
        path: A Hub id, a model's folder or a run's folder.
        config: The command's settings. If `path` is their `model.path`, its run's fill the gaps.
        world: The ranks.
        stack: Closes the grader. Without it, as for a launch, the inputs are only checked and no verifier runs.
        problems: Those of another subject, to be put to this one too.
    """

    def __init__(
        self,
        path: str,
        config: EvalConfig,
        world: World,
        stack: ExitStack | None = None,
        problems: dict[str, list[Problem]] | None = None,
    ) -> None:
        self.name = path
        self.world = world
        # Only the description is fetched at first, so that bad input is refused before a long download.
        self.origin = find_origin(world.lead(lambda: model_folder(path, weights=False)))
        if path == config.model.path:
            config = as_trained(config, self.origin)
        self.config = config
        self.grader = stack.enter_context(Grader(config.grading)) if stack else None
        self.problems = problems or world.lead(self._read_problems)

        world.lead(lambda: model_folder(path))
        self.source = open_model(str(self.origin.folder))
        open_weights(self.source.folder, self.source.config)
        self.step = world.lead(self.origin.find_step)
        self.prompts = benchmark_prompts(self.problems, self.source, config.evaluation, config.data)
        self._longest = max(len(prompt.ids) for prompt in chain(*self.prompts.values()))
        room = self.source.config.max_position_embeddings - self._longest
        self.cap = min(config.evaluation.max_response_tokens, room)
        if self.cap < config.evaluation.max_response_tokens:
            log.info("responses are capped at %d tokens, as the positions of %s end there", self.cap, path)

    @contextmanager
    def running(self) -> Iterator[SavedSampler]:
        """Lock the output folder, and start an engine with the model's weights."""
        assert self.grader, "a subject that was made without a stack cannot grade"
        config = self.config
        source = self.source
        folder = Path(config.output_dir).expanduser()
        grader = fingerprint.describe(config.grading)
        _announce(self.origin, self.step, grader)
        self._mention_the_runs_cap()
        with ExitStack() as stack:
            self.world.lead(lambda: stack.enter_context(RunFolder(folder).locked()))
            files = self.world.lead(lambda: (_weight_files(source.folder), source.facts))
            digest = self.world.lead(lambda: weights_fingerprint(source.folder, source.config))

            dtype = getattr(torch, config.model.dtype)
            context = self._longest + self.cap
            engine = start_engine(
                config.rollout, source, dtype, context, self.world, folder, config.data.stop
            )
            stack.enter_context(closing(engine))
            engine.sleep()
            hand_over(engine, read_weights(source.folder, source.config))
            producer = Producer(
                model=self.name,
                step=self.step,
                weights=digest,
                dtype=config.model.dtype,
                engine=config.rollout.engine,
                levers=self.world.broadcast(engine.levers),
                seed=config.seed,
            )
            if producer.levers:
                log.info("decoding with %s", " and ".join(producer.levers))
            sampler = Sampler(engine, self.grader, source.decode, self.world, config.data.stop)
            yield SavedSampler(
                sampler, config, folder, producer, describe_grader(grader, config.grading), files
            )

    def _mention_the_runs_cap(self) -> None:
        """The cap is not taken from the run, so that all models are measured alike. Say so where that matters."""
        settings = self.config.evaluation
        if self.origin.settings is None or "max_response_tokens" in settings.model_fields_set:
            return
        trained_cap = self.origin.settings.rollout.max_response_tokens
        if trained_cap < self.cap and trained_cap != settings.short_cap:
            log.warning(
                "the run cut responses off at %d tokens, and here they may have %d; "
                "to cut them off as it did, give evaluation.max_response_tokens=%d",
                trained_cap,
                self.cap,
                trained_cap,
            )

    def _read_problems(self) -> dict[str, list[Problem]]:
        config = self.config
        trained = self.origin.settings.data if self.origin.settings else None
        return read_like_training(
            config.evaluation, config.data, trained, config.seed, config.grading, self.grader
        )


def _weight_files(folder: Path) -> list[tuple[str, int, int]]:
    """Their sizes and dates show an edit of a few rows, which a large model's fingerprint can miss."""
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("*.distcp")])
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _announce(origin: Origin, step: int | None, grader: str) -> None:
    if origin.settings:
        place = "an unknown step" if step is None else f"step {step}"
        log.info(
            "%s is from %s of a run; using that run's wording and grading, unless you gave others",
            origin.folder,
            place,
        )
    elif step is not None:
        log.warning(
            "%s is from step %d of a run whose settings are not at hand; give its data.* and grading.* yourself",
            origin.folder,
            step,
        )
    trained_with = origin.provenance.sources.verifier if origin.provenance else ""
    if trained_with and trained_with != grader:
        log.warning("grading with %s; the model was trained with %r", grader, trained_with)
    else:
        log.info("grading with %s", grader)
