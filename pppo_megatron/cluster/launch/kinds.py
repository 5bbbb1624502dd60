"""Training, evaluation and conversion, each as work for a cluster."""

import json
from pathlib import Path

import torch
import yaml

from pppo_megatron.cluster.launch.settings import Cluster
from pppo_megatron.cluster.launch.work import Work, place, sglang_python
from pppo_megatron.cluster.plan.plan import plan_text
from pppo_megatron.cluster.plan.shapes import model_config
from pppo_megatron.config import Config, EvalConfig, ProbeConfig
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.evaluation import Subject
from pppo_megatron.inputs import read_inputs
from pppo_megatron.model.layout import check_layout
from pppo_megatron.model.source import model_folder, read_config
from pppo_megatron.parsing import load_settings
from pppo_megatron.rollout.settings import RolloutSettings
from pppo_megatron.training.convert import refuse_if_taken
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.world import World


def training(config: Config, cluster: Cluster | None) -> Work:
    """With no cluster, `pppo train` fits the run to this machine by itself."""
    parallel, folder = config.parallel, RunFolder(config.output_dir)
    gpus = cluster.gpus_per_node if cluster else 0
    ranks, data = parallel.ranks(gpus), parallel.copies(gpus)
    check_layout(parallel, model_config(config), ranks)
    task = place(["train"], config.rollout, ranks, folder.path, cluster)
    task.last_checkpoint = folder.checkpoint(config.steps).absolute()
    changes = sglang_python(config.rollout, cluster) + [f"parallel.data={data}"] * bool(cluster)
    config = load_settings(Config, changes, config.model_dump(mode="json"))

    def stage() -> None:
        folder.saved_progress(config)
        read_inputs(config, ranks)

    try:
        plan = plan_text(config)
    except InputError as error:  # the estimates are for H100s, and the cluster may have others
        plan = f"On nodes of 8 H100s this would be refused: {error}"
    sources = [config.model.path, config.data.train, *_other_sources(config)]
    settings = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    return Work(folder.path.name, task, sources, folder.path, stage, folder.checkpoints, plan, settings)


def evaluation(words: list[str], named: str, config: EvalConfig, cluster: Cluster | None) -> Work:
    """Also a probe. `words` are the command's, and `named` is its model, which may be a run's folder."""
    finisher = config.probe.finisher if isinstance(config, ProbeConfig) else None
    models, output = [config.model.path, *filter(None, [finisher])], Path(config.output_dir).expanduser()
    ranks = cluster.gpus_per_node if cluster and config.rollout.engine == "embedded" else 1
    benchmarks = f"evaluation.benchmarks={json.dumps(config.evaluation.benchmarks, ensure_ascii=False)}"
    words = [*words, benchmarks, *sglang_python(config.rollout, cluster)]  # exactly those that are staged
    task = place(words, config.rollout, ranks, output, cluster)

    def stage() -> None:
        for model in models:
            Subject(model, config, World(torch.device("cpu")))

    sources = list(dict.fromkeys([named, *models, *_other_sources(config)]))
    return Work(words[0], task, sources, output, stage, output / "samples")


def conversion(words: list[str], source: str, folder: str, cluster: Cluster | None) -> Work:
    """It needs no GPU, but asks for one, as a cluster file may give CPUs and memory by the GPU."""
    target = Path(folder).expanduser()

    def stage() -> None:
        refuse_if_taken(target.resolve())
        read_config(model_folder(source))

    task = place(words, RolloutSettings(), 1, target, cluster)
    return Work("convert", task, [source], target.parent, stage)


def _other_sources(config: Config | EvalConfig) -> list[str]:
    verifier = (config.grading.verifier or "").rpartition(":")[0]
    return [*config.evaluation.benchmarks, *[verifier] * verifier.endswith(".py")]
