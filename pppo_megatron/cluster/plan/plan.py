"""A recipe's estimates as text, or a refusal that names a layout that works."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from pppo_megatron.cluster.plan.host import disk, host_memory
from pppo_megatron.cluster.plan.memory import GIB, GPU_BYTES, NCCL_GROUP_BYTES, NODE_GPUS, RESERVE, Footprint
from pppo_megatron.cluster.plan.shapes import Shape, model_config
from pppo_megatron.cluster.plan.timing import CAP_USED, run_seconds, step_seconds
from pppo_megatron.config import Config
from pppo_megatron.errors import InputError

# The sizes that are tried when a layout is refused.
RANK_COUNTS = [2**n for n in range(11)]
TENSOR_SIZES = [1, 2, 4, 8]
PIPELINE_SIZES = [1, 2, 4, 8, 16, 32]
EXPERT_SIZES = [1, 2, 4, 8, 16, 32, 64]


def plan_text(config: Config) -> str:
    """What `pppo plan` prints. Raises an `InputError` if the recipe cannot run on H100s as it stands."""
    plan = Footprint(config, Shape.of(model_config(config)))
    cap = config.rollout.max_response_tokens
    positions = plan.shape.hf.max_position_embeddings
    if cap >= positions:
        raise InputError(
            f"rollout.max_response_tokens={cap} leaves no room for a prompt in the model's {positions} positions"
        )
    try:
        plan.check()
    except InputError as error:
        raise InputError(f"{error}. {_advice(plan)}") from None
    return "\n".join(_lines(plan))


def _lines(plan: Footprint) -> Iterator[str]:
    config = plan.config
    parallel = config.parallel

    def gib(sizes: dict[str, float]) -> str:
        return ", ".join(f"{name} {size / GIB:.1f}" for name, size in sizes.items())

    yield f"Model       {config.model.path}: {plan.shape.total:,} parameters in {config.model.dtype}"
    nodes = math.ceil(plan.gpus / NODE_GPUS)
    yield (
        f"Layout      {plan.gpus} H100(s) on {nodes} node(s): tensor {parallel.tensor} × pipeline "
        f"{parallel.pipeline} × data {parallel.copies(0)}, expert {parallel.expert}"
    )
    placement = "colocated" if config.rollout.colocated else "disaggregated"
    yield f"Engine      {config.rollout.engine}, {placement}: {plan.engines} of {plan.engine_width} GPU(s) each"
    yield f"\nEstimates by arithmetic, not measured, for outputs that average {CAP_USED:.0%} of the cap:"
    yield f"Memory      GiB a GPU, of {GPU_BYTES // GIB}: {gib(plan.peaks())}"
    nccl = plan.nccl_groups * NCCL_GROUP_BYTES
    yield f"  of which  {gib({'in reserve': RESERVE, f'for {plan.nccl_groups} NCCL groups': nccl})}"
    yield f"  trainer   {gib(plan.trainer())}"
    yield f"KV capacity {plan.kv_bytes / plan.kv_token:,.0f} tokens an engine ({plan.kv_bytes / GIB:.1f} GiB a GPU)"
    yield f"Host memory GiB a node: {gib(host_memory(plan))}"
    if plan.ranks <= NODE_GPUS:
        yield f"  no GPU    {gib(host_memory(plan, gpus=False))}"
    yield f"Disk        {sum(disk(plan).values()) / GIB:,.1f} GiB at most: {gib(disk(plan))}"
    for eta in dict.fromkeys(plan.etas):
        parts = step_seconds(plan, eta)
        detail = ", ".join(f"{name} {seconds:,.0f}" for name, seconds in parts.items())
        share = config.algorithm.method.trained_share(eta)
        total = sum(parts.values())
        yield f"Step time   {total:,.0f} s at η = {eta:.0%}, with {share:.0%} of each output trained ({detail})"
    hours = run_seconds(plan) / 3600
    yield f"Whole run   {hours * plan.gpus:,.1f} GPU-hours: {hours:,.1f} hours for {config.steps} steps with validation"


def _advice(plan: Footprint) -> str:
    for changes in _candidates(plan):
        config = plan.config
        for key, value in changes.items():
            config = _with(config, key, value)
        with suppress(InputError):
            other = Footprint(config, plan.shape)
            other.check()
            settings = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
            return f"A layout that divides and fits, on {other.gpus} GPU(s): {settings}"
    return (
        f"No layout on up to {RANK_COUNTS[-1]} GPUs fits these settings: look at model.micro_batch_tokens, "
        "model.dtype, rollout.max_response_tokens and the engine's settings"
    )


def _candidates(plan: Footprint) -> Iterator[dict[str, Any]]:
    """Other settings to try: first those that keep the number of GPUs, and change least how the run works."""
    more = [count for count in RANK_COUNTS if count > plan.ranks]
    fewer = [count for count in reversed(RANK_COUNTS) if count < plan.ranks]
    counts = [plan.ranks, *more, *fewer]
    engines: list[dict[str, Any]] = [{}]
    engines += [{"rollout.engine": "sglang", "rollout.sglang.tensor_parallel": n} for n in TENSOR_SIZES]
    experts = EXPERT_SIZES if plan.shape.experts else [1]
    for ranks, engine, recompute in product(counts, engines, [{}, {"model.recompute": True}]):
        for pipeline, tensor, expert in product(PIPELINE_SIZES, TENSOR_SIZES, experts):
            if ranks % (tensor * pipeline) == 0:
                layout = {
                    "tensor": tensor,
                    "pipeline": pipeline,
                    "data": ranks // (tensor * pipeline),
                    "expert": expert,
                }
                yield {f"parallel.{axis}": size for axis, size in layout.items()} | recompute | engine


def _with(section: Any, key: str, value: Any) -> Any:
    """A copy of the settings with one dotted key changed."""
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _with(getattr(section, name), rest, value) if rest else value})
