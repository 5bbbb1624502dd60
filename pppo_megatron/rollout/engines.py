"""Choosing the engine."""

from pathlib import Path

import torch

from pppo_megatron.model.source import ModelSource
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.engine import Decoding, Engine
from pppo_megatron.rollout.settings import RolloutSettings
from pppo_megatron.world import World


def start_engine(
    settings: RolloutSettings,
    source: ModelSource,
    dtype: torch.dtype,
    context: int,
    world: World,
    work_dir: Path,
    stop: tuple[str, ...] = (),
    routes: bool = False,
) -> Engine:
    decoding = Decoding(settings.drafts, settings.kv_dtype, stop, source.decode if stop else None, routes)
    if settings.engine == "embedded":
        return EmbeddedEngine(
            settings.embedded, source.config, dtype, source.end_ids, context, world, decoding
        )
    from pppo_megatron.rollout.sglang.engine import SglangEngine

    return SglangEngine(
        settings.sglang, source.folder, dtype, source.end_ids, context, world, work_dir, decoding
    )
