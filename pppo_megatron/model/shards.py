"""Between whole Hugging Face tensors and the shards that the ranks hold."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from pppo_megatron.model.weight_map import EMBEDDING, OUTPUT, fused_norms, weight_map
from pppo_megatron.world import World


def local_parameters(gpt: Any) -> dict[str, Tensor]:
    """This rank's parameters under their names in the weight map. Megatron numbers them within the rank."""
    experts = (gpt.config.num_moe_experts or 0) // gpt.config.expert_model_parallel_size
    first_expert = experts * parallel_state.get_expert_model_parallel_rank()
    first_layer = gpt.decoder.layers[0].layer_number - 1
    parameters = {}
    for name, parameter in gpt.named_parameters():
        for plain, fused in fused_norms(moe=experts > 0).items():
            name = name.replace(fused, plain)
        name = re.sub(r"(linear_fc[12]\.weight)(\d+)$", r"local_experts.\2.\1", name)  # grouped experts
        name = _renumbered(name, "layers", first_layer)
        name = _renumbered(name, "local_experts", first_expert)
        if name == OUTPUT and gpt.share_embeddings_and_output_weights:  # the last stage's own copy
            name = EMBEDDING
        parameters[name] = parameter
    return parameters


def _renumbered(name: str, modules: str, first: int) -> str:
    """The name with `first` added to its index into the list called `modules`."""
    return re.sub(rf"(?<={modules}\.)\d+", lambda index: str(first + int(index[0])), name)


@torch.no_grad()
def import_weights(gpt: Any, hf: Any, tensors: Any) -> None:
    """Set every parameter from `tensors`, which gives a Hugging Face tensor for its name."""
    weights = {weight.name: weight for weight in weight_map(hf)}
    group = parallel_state.get_tensor_model_parallel_group()
    for name, parameter in local_parameters(gpt).items():
        weight = weights[name]
        parameter.copy_(weight.shard([tensors[part] for part in weight.parts], group.rank(), group.size()))


def export_weights(gpt: Any, hf: Any, world: World) -> Iterator[tuple[str, Tensor]]:
    """Whole Hugging Face tensors on every rank, one parameter at a time. All ranks must read to the end."""
    mine = local_parameters(gpt)
    group = parallel_state.get_tensor_model_parallel_group()
    holdings = world.gather((group.rank(), set(mine)))
    example = next(iter(mine.values()))
    for weight in weight_map(hf):
        shards = []
        for piece in range(weight.shard_count(group.size())):
            holders = [
                rank
                for rank, (its_piece, names) in enumerate(holdings)
                if weight.name in names and (weight.split is None or its_piece == piece)
            ]
            if world.rank in holders:
                shard = mine[weight.name].detach()
            else:
                shard = example.new_empty(weight.shard_shape(group.size()))
            if len(holders) < world.size:
                dist.broadcast(shard, holders[0])
            shards.append(shard)
        yield from weight.unshard(shards).items()
