"""Estimated bytes of host memory on the fullest node, and of disk in the run's folder."""

import math

from pppo_megatron.cluster.plan.memory import GIB, NODE_GPUS, Footprint
from pppo_megatron.cluster.plan.timing import CAP_USED, PROMPT_TOKENS
from pppo_megatron.model.hf_files import FILE_BYTES

# A process with its libraries and no model. The first two were measured without a GPU; the third is a guess.
RANK_BYTES = 0.6 * GIB
SERVER_BYTES = 1.4 * GIB
CUDA_BYTES = 2 * GIB

OPTIMIZER_ITEM = 12  # a checkpoint holds each parameter's float32 master copy and its two moments
ID_BYTES = 6  # a token id as JSON


def host_memory(plan: Footprint, gpus: bool = True) -> dict[str, float]:
    """The most bytes that a trainer node holds during a step, a save and a resume.

    Files that are only mapped are left out. Without `gpus`, it also holds all that the GPUs would.
    """
    config = plan.config
    ranks = min(plan.ranks, NODE_GPUS)
    parts = plan.trainer()
    sglang = config.rollout.engine == "sglang"
    servers = 0
    if sglang and not config.rollout.sglang.nodes and not config.rollout.sglang.urls:
        servers = math.ceil(plan.engines * plan.engine_width / math.ceil(plan.ranks / NODE_GPUS))

    between_updates = ranks * RANK_BYTES + servers * SERVER_BYTES
    during_update = 0.0
    if gpus:
        between_updates += (ranks + servers) * CUDA_BYTES
        if config.rollout.colocated:
            between_updates += ranks * plan.lasting_state  # pinned, and kept from one offload to the next
    else:
        engines = servers if sglang else ranks
        sampling = engines * (plan.engine_weights + _kv_in_use(plan))
        between_updates += ranks * plan.lasting_state + sampling
        during_update = ranks * (parts["gradients"] + parts["activations"])
        if not sglang:  # the embedded engine frees its weights and KV for the update
            during_update = max(0, during_update - sampling)

    # Each rank writes and reads a piece of one float32 tensor at a time, at most its part of the embedding.
    # The leader also exports the model, a file at a time.
    piece = 4 * plan.shape.table / config.parallel.tensor
    export = min(FILE_BYTES, plan.shape.total * plan.item)
    return {
        "a step": between_updates + during_update,
        "a save": between_updates + ranks * piece + export,
        "a resume": between_updates + ranks * piece,
    }


def disk(plan: Footprint) -> dict[str, float]:
    """The most bytes that the run's folder holds at one time, by kind of file."""
    config = plan.config
    saving = config.checkpoint
    validates = config.validation.size > 0
    # The latest, the one that is being written, the best, and those kept for good.
    checkpoints = saving.keep + 1
    if validates:
        checkpoints += 1
    if saving.keep_every:
        checkpoints += config.steps // saving.keep_every
    # The final model and the best. Each new best is written beside the one that it replaces.
    models = 2 if validates else 1
    if config.rollout.engine == "sglang" and config.rollout.sglang.route == "disk":
        models += 1
    outputs = config.steps * config.rollout.questions_per_step * config.algorithm.outputs
    return {
        "checkpoints": min(checkpoints, config.steps) * plan.shape.total * (plan.item + OPTIMIZER_ITEM),
        "models": models * plan.shape.total * plan.item,
        "rollouts": outputs * (PROMPT_TOKENS + CAP_USED * config.rollout.max_response_tokens) * ID_BYTES,
    }


def _kv_in_use(plan: Footprint) -> float:
    """On a CPU, a KV pool takes memory only where it has been written."""
    config = plan.config
    samples = config.algorithm.outputs * (1 + config.algorithm.method.continuations)
    tokens = config.rollout.questions_per_step * samples * CAP_USED * config.rollout.max_response_tokens
    return min(tokens * plan.kv_token / plan.engines, (config.rollout.embedded.kv_gib or 4) * GIB)
