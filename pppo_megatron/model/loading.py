"""A Megatron model with its weights, from either kind of model folder."""

from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing, parallel_state

from pppo_megatron.model.build import build_model
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.hf_files import HfWeights
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.shards import import_weights


def is_megatron(folder: Path) -> bool:
    return (folder / ".metadata").exists()


def checkpoint_metadata() -> dict[str, Any]:
    """Optimizer state is stored by parameter, not by rank, so that any layout can load it."""
    return {
        "distrib_optim_sharding_type": "fully_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }


def load_model(folder: Path, hf: Any, model: ModelSettings, parallel: ParallelSettings) -> Any:
    tensors = None if is_megatron(folder) else HfWeights(folder, hf)
    gpt = build_model(hf, model, parallel)
    if tensors:
        import_weights(gpt, hf, tensors)
        return gpt
    with megatron_device():
        wanted = {"model": gpt.sharded_state_dict(metadata=checkpoint_metadata())}
        gpt.load_state_dict(dist_checkpointing.load(wanted, str(folder))["model"])
    return gpt
