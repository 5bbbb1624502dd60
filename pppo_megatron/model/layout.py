"""Whether a parallel layout divides a model and its ranks."""

from typing import Any

from pppo_megatron.errors import InputError
from pppo_megatron.model.architectures import architecture
from pppo_megatron.model.settings import ParallelSettings


def expert_count(config: Any) -> int:
    """The experts in each layer, or 0 for a dense model."""
    return config.num_experts if architecture(config).moe else 0


def stage_layers(layers: int, stages: int) -> list[int]:
    """How many layers each pipeline stage holds. The last also holds the head, so spare layers go to the first."""
    each, spare = divmod(layers, stages)
    return [each + 1] * spare + [each] * (stages - spare)


def check_layout(parallel: ParallelSettings, config: Any, ranks: int) -> None:
    """Raise an `InputError` that names the setting, unless the layout divides both the model and the ranks."""
    tensor, pipeline, expert = parallel.tensor, parallel.pipeline, parallel.expert
    split = {
        "KV heads": config.num_key_value_heads,
        "vocabulary entries": config.vocab_size,
        "MLP units": config.intermediate_size,
    }
    for what, count in split.items():
        if count % tensor:
            raise InputError(f"parallel.tensor={tensor} does not divide the model's {count} {what}")
    if pipeline > config.num_hidden_layers:
        raise InputError(
            f"parallel.pipeline={pipeline} is more than the model's {config.num_hidden_layers} layers"
        )
    if (expert_count(config) or 1) % expert:
        raise InputError(
            f"parallel.expert={expert} does not divide the model's {expert_count(config)} experts"
        )
    if ranks % (tensor * pipeline) or parallel.data not in (None, ranks // (tensor * pipeline)):
        raise InputError(
            f"parallel.tensor={tensor} × parallel.pipeline={pipeline} × parallel.data={parallel.data or 'any'} "
            f"does not make the {ranks} ranks of this run"
        )
    if ranks // pipeline % expert:
        raise InputError(f"parallel.expert={expert} does not divide the {ranks // pipeline} ranks of a stage")
