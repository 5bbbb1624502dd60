"""Estimated seconds on H100s. A decode pass is priced by `rollout/costs.py`. No rate here has been measured."""

import math

import numpy as np

from pppo_megatron.cluster.plan.memory import Footprint
from pppo_megatron.kernels.reads import READERS
from pppo_megatron.rollout.costs import Batch, PassCost
from pppo_megatron.rollout.engine import Decoding
from pppo_megatron.rollout.sglang.levers import Levers

TRAINING_FLOPS = 0.35 * 989e12
"""35% of the peak in bfloat16."""
HOST_BANDWIDTH = 5e9
PROMPT_TOKENS = 150
CAP_USED = 0.7
"""The mean length of a response, as a share of the cap."""
DRAFTER_SECONDS = 1e-3
"""The host's time to draft for one pass, while the GPU waits."""
GRAPH_SECONDS = 0.1
"""To record one CUDA graph."""
GAINS = np.interp(range(16), [0, 1, 3, 5, 7], [1, 1.5, 1.9, 2.0, 2.1]).tolist()
"""The tokens that a row gains in a pass, by its number of drafts. A low estimate: for a family drafted alone."""


def pass_seconds(cost: PassCost, batch: Batch, drafts: int) -> float:
    """One decode pass, with the drafter's time."""
    return cost.seconds(batch, drafts) + (DRAFTER_SECONDS if drafts else 0)


def sampling_seconds(plan: Footprint, outputs: int, continuations: int = 0, eta: float = 1) -> float:
    """To sample `outputs` on the whole fleet, and `continuations` from each, with every pass an average one."""
    rollout = plan.config.rollout
    if rollout.engine == "embedded":
        max_rows = rollout.embedded.max_rows
        shared_reads = rollout.embedded.shared_reads
        drafts = rollout.drafts
    else:
        levers = Levers.choose(rollout.sglang, Decoding(rollout.drafts), cuda=True)
        max_rows = rollout.sglang.requests_per_server
        shared_reads = levers.shared_reads
        drafts = levers.drafts

    # For one output and its continuations: the tokens, and the KV that is read for them one at a time.
    length = CAP_USED * rollout.max_response_tokens
    rest = (1 - eta) * length
    tokens = length + continuations * rest
    own = length * (PROMPT_TOKENS + length / 2) + continuations * rest * rest / 2
    prefix = rest * (PROMPT_TOKENS + eta * length) if continuations else 0
    held = own + prefix  # both engines hold a prefix once, however they read it
    shared = 0.0
    if shared_reads and continuations > 1:
        shared = prefix * math.ceil(continuations / READERS)
    else:
        own += prefix * continuations

    # Passes without drafts: as few as the pool, the limit on rows and the longest chain of samples allow.
    families = outputs / plan.engines
    longest_chain = rollout.max_response_tokens * (2 - eta if continuations else 1)
    passes = max(families * held * plan.kv_token / plan.kv_bytes, families * tokens / max_rows, longest_chain)
    batch = Batch(families * tokens / passes, families * own / passes, families * shared / passes)

    shape = plan.shape
    cost = PassCost.of(
        shape.hf, shape.total, shape.active, plan.item, rollout.kv_dtype == "fp8", plan.engine_width
    )
    if drafts is None:
        drafts = cost.best_drafts(batch, GAINS)
    return passes / GAINS[drafts] * pass_seconds(cost, batch, drafts)


def training_seconds(plan: Footprint, outputs: int, trained_share: float) -> float:
    """As if every output had an advantage."""
    config = plan.config
    hf = plan.shape.hf
    row = PROMPT_TOKENS + trained_share * CAP_USED * config.rollout.max_response_tokens
    attention = hf.num_hidden_layers * hf.num_attention_heads * hf.head_dim * row
    forward_passes = 3  # the backward pass counts as two
    if config.model.recompute:
        forward_passes += 1
    if config.algorithm.method.needs_reference:
        forward_passes += 1
    token_flops = 2 * forward_passes * (plan.shape.active + attention)
    stages = config.parallel.pipeline
    bubble_tokens = (stages - 1) * config.model.micro_batch_tokens * plan.ranks / stages
    return (outputs * row + bubble_tokens) * token_flops / (plan.ranks * TRAINING_FLOPS)


def step_seconds(plan: Footprint, eta: float) -> dict[str, float]:
    """Each phase of one step at this η."""
    config = plan.config
    method = config.algorithm.method
    outputs = config.rollout.questions_per_step * config.algorithm.outputs
    continuations = method.continuations if eta < 1 else 0
    offloaded = plan.lasting_state if config.rollout.colocated else 0
    return {
        "sampling": sampling_seconds(plan, outputs, continuations, eta) * method.decoded_share,
        "training": training_seconds(plan, outputs, method.trained_share(eta)),
        "sync": (2 * offloaded + plan.engine_weights) / HOST_BANDWIDTH,
    }


def run_seconds(plan: Footprint) -> float:
    """Half the steps at the first η and half at the last, and the validations."""
    steps = plan.config.steps
    validation = plan.config.validation
    total = (
        sum(sum(step_seconds(plan, eta).values()) for eta in plan.config.algorithm.method.etas) * steps / 2
    )
    if validation.size:
        validations = 1 + steps // validation.every
        total += validations * sampling_seconds(plan, validation.size * validation.samples)
    return total
