"""Estimated seconds, from an H100's peak rates. No constant here has been measured."""

from pppo_megatron.cluster.plan.memory import Footprint

BANDWIDTH, FLOPS = 0.7 * 3.35e12, 0.35 * 989e12  # the shares of the peaks that are assumed to be reached
LAYER_SECONDS = 50e-6  # a decoding step's fixed cost for each layer
HOST_BANDWIDTH = 5e9
PROMPT_TOKENS, CAP_USED = 150, 0.7


def sampling_seconds(plan: Footprint, outputs: int, branches: int = 0, eta: float = 1) -> float:
    """Decoding reads each sequence's KV for every token, and the weights once for each batch of tokens."""
    rollout, hf = plan.config.rollout, plan.shape.hf
    length = CAP_USED * rollout.max_response_tokens
    prefix, rest = PROMPT_TOKENS + eta * length, (1 - eta) * length
    each = outputs / plan.engines
    tokens = each * (length + branches * rest)
    own_reads = each * (length * (PROMPT_TOKENS + length / 2) + branches * rest * rest / 2)
    prefix_reads = each * rest * prefix * bool(branches)
    # Both engines hold a prefix once for all its continuations. Stock SGLang reads it for each.
    embedded = rollout.engine == "embedded"
    reads = own_reads + prefix_reads * (1 if embedded or rollout.sglang.shared_reads else branches)
    batches = max(
        (own_reads + prefix_reads) * plan.kv_token / plan.kv_bytes,
        tokens / (rollout.embedded.max_rows if embedded else rollout.sglang.requests_per_server),
        rollout.max_response_tokens
        * (1 + (1 - eta) * bool(branches)),  # the longest output, then its children
    )
    moved = reads * plan.kv_token + batches * plan.engine_weights
    products = 2 * plan.shape.active * tokens / plan.engine_width
    return moved / BANDWIDTH + products / FLOPS + batches * hf.num_hidden_layers * LAYER_SECONDS


def training_seconds(plan: Footprint, outputs: int, eta: float) -> float:
    """As if every output had an advantage."""
    config, hf = plan.config, plan.shape.hf
    row = PROMPT_TOKENS + eta * CAP_USED * config.rollout.max_response_tokens
    attention = hf.num_hidden_layers * hf.num_attention_heads * hf.head_dim * row
    a_token = (8 if config.model.recompute else 6) * (plan.shape.active + attention)
    bubble = (
        (config.parallel.pipeline - 1)
        * config.model.micro_batch_tokens
        * plan.ranks
        / config.parallel.pipeline
    )
    return (outputs * row + bubble) * a_token / (plan.ranks * FLOPS)


def step_seconds(plan: Footprint, eta: float) -> dict[str, float]:
    config, parts = plan.config, plan.trainer()
    outputs = config.rollout.questions_per_step * config.algorithm.outputs
    offloaded = (parts["weights"] + parts["optimizer"]) * config.rollout.colocated
    return {
        "sampling": sampling_seconds(plan, outputs, config.algorithm.continuations * (eta < 1), eta)
        * config.algorithm.budget,
        "training": training_seconds(plan, outputs, eta),
        "sync": (2 * offloaded + plan.engine_weights) / HOST_BANDWIDTH,
    }


def run_seconds(plan: Footprint) -> float:
    """Half the steps at the first η and half at the last, and the validations."""
    steps, validation = plan.config.steps, plan.config.validation
    total = sum(sum(step_seconds(plan, eta).values()) for eta in plan.trained_shares) * steps / 2
    if validation.size:
        total += (1 + steps // validation.every) * sampling_seconds(
            plan, validation.size * validation.samples
        )
    return total
