"""Training, evaluation and conversion, each as work for a cluster."""

import json
import os
from pathlib import Path

import torch

from pppo_megatron.cluster.launch.settings import Cluster
from pppo_megatron.cluster.launch.work import Work, place, sglang_python
from pppo_megatron.cluster.plan.memory import Footprint
from pppo_megatron.cluster.plan.plan import plan_text
from pppo_megatron.cluster.plan.shapes import Shape, model_config
from pppo_megatron.cluster.plan.timing import step_seconds
from pppo_megatron.config import Config, EvalConfig, ProbeConfig, make_config
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.subject import Subject
from pppo_megatron.model.layout import check_layout
from pppo_megatron.model.source import model_folder, read_config
from pppo_megatron.parsing import flatten
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rollout.settings import RolloutSettings
from pppo_megatron.start import find_start
from pppo_megatron.training.convert import refuse_if_taken
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.world import World


def training(config: Config, cluster: Cluster | None) -> Work:
    """`pppo train`. With no cluster, it fits the run to this machine by itself."""
    folder = RunFolder(config.output_dir)
    gpus = cluster.gpus_per_node if cluster else 0
    ranks = config.parallel.ranks(gpus)
    check_layout(config.parallel, model_config(config), ranks)
    task = place(["train"], config.rollout, ranks, folder.path, cluster)
    task.last_checkpoint = folder.checkpoint(config.steps).absolute()
    changes = sglang_python(config.rollout, cluster)
    if cluster:
        changes.append(f"parallel.data={config.parallel.copies(gpus)}")
    config = make_config(config.model_dump(mode="json"), changes)

    def stage() -> None:
        if cluster and cluster.image:  # a verifier may need packages that only the image has
            find_start(config, ranks)
        else:
            with Grader(config.grading) as grader:
                find_start(config, ranks, grader)

    try:
        plan = plan_text(config)
    except InputError as error:  # the estimates are for H100s, and the cluster may have others
        plan = f"On nodes of 8 H100s this would be refused: {error}"
    else:
        if cluster:
            _check_time_limit(config, cluster)
    sources = [config.model.path, *config.data.sources, *config.evaluation.benchmarks]
    if config.validation.data:
        sources += config.data.for_sources(config.validation.data).sources
    settings = dict(flatten(config.model_dump(mode="json")))
    work = Work(folder.path.name, task, sources, folder.path, stage, folder.checkpoints, plan, settings)
    if cluster:
        work.take_along("algorithm.name", config.algorithm.name)
        work.take_along("grading.verifier", config.grading.user_verifier)
    return work


def evaluation(words: list[str], named: str, config: EvalConfig, cluster: Cluster | None) -> Work:
    """`pppo eval` or `pppo probe`. `words` are the command's, and `named` is its model or run folder."""
    models = [config.model.path]
    if isinstance(config, ProbeConfig) and config.probe.finisher:
        models.append(config.probe.finisher)
    output = Path(config.output_dir).expanduser()
    ranks = cluster.gpus_per_node if cluster and config.rollout.engine == "embedded" else 1
    benchmarks = f"evaluation.benchmarks={json.dumps(config.evaluation.benchmarks, ensure_ascii=False)}"
    words = [*words, benchmarks, *sglang_python(config.rollout, cluster)]  # exactly those that are staged
    task = place(words, config.rollout, ranks, output, cluster)

    def stage() -> None:
        for model in models:
            Subject(model, config, World(torch.device("cpu")))

    sources = list(dict.fromkeys([named, *models, *config.evaluation.benchmarks]))
    for word in words:  # a recipe holds a template's text, but these words still name its file
        key, _, value = word.partition("=")
        if key == "data.chat_template" and os.path.isfile(os.path.expanduser(value)):
            sources.append(value)
    work = Work(words[0], task, sources, output, stage, output / "samples")
    if cluster:
        work.take_along("grading.verifier", config.grading.user_verifier)
    return work


def conversion(words: list[str], source: str, folder: str, cluster: Cluster | None) -> Work:
    """`pppo convert`. It needs no GPU, but asks for one, as a cluster file may give CPUs and memory by the GPU."""
    target = Path(folder).expanduser()

    def stage() -> None:
        refuse_if_taken(target.resolve())
        read_config(model_folder(source))

    task = place(words, RolloutSettings(), 1, target, cluster)
    return Work("convert", task, [source], target.parent, stage)


def _check_time_limit(config: Config, cluster: Cluster) -> None:
    """Work is saved only between steps, so jobs that are shorter than one would never get anywhere."""
    footprint = Footprint(config, Shape.of(model_config(config)))
    seconds = max(sum(step_seconds(footprint, eta).values()) for eta in config.algorithm.method.etas)
    if seconds > cluster.time_limit_seconds:
        raise InputError(
            f"the cluster's time_limit of {cluster.time_limit} is shorter than one step, which `pppo plan` puts at "
            f"{seconds / 60:,.1f} minutes on H100s: raise the limit, give the run more GPUs, or lower "
            "rollout.questions_per_step or rollout.max_response_tokens"
        )
