"""What keeps a run on a CPU small: collectives in place, and memory that goes back to the system."""

import platform
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from test_embedded_engine import make_engine
from tiny import tiny_model

from pppo_megatron.heap import release_freed_memory
from pppo_megatron.model import gloo
from pppo_megatron.ranks import run_ranks
from pppo_megatron.rollout.embedded.decoder import PackedLinear

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="none of this is used with a GPU")


def check_collectives(world):
    group = dist.group.WORLD
    torch.manual_seed(world.rank)
    whole = torch.randint(1000, (world.size * 10,)).float()  # whole numbers add up exactly in any order
    own = whole.chunk(world.size)[world.rank]

    summed = torch.empty_like(own)
    dist.reduce_scatter_tensor(summed, whole.clone())
    with patch.object(gloo, "PIECE_VALUES", 4):
        gloo.reduce_scatter(own, whole, dist.ReduceOp.SUM, group, async_op=False)
    assert torch.equal(own, summed)

    gathered = torch.empty_like(whole)
    dist.all_gather_into_tensor(gathered, summed)
    gloo.all_gather(whole, own, group, async_op=False)
    assert torch.equal(whole, gathered)


@pytest.mark.megatron
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_collectives_in_place_give_what_torchs_give(ranks):
    run_ranks(lambda: ranks, check_collectives)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can trim its heap")
def test_memory_freed_between_live_blocks_is_released():
    blocks = [b"x" * size for size in [2**16] * 2048]  # 128 MiB, in blocks small enough to lie on the heap
    blocks = blocks[::16]
    before = psutil.Process().memory_info().rss
    release_freed_memory()
    assert before - psutil.Process().memory_info().rss > 100 * 2**20


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="weights are packed by oneDNN")
def test_a_sleeping_engine_holds_no_packed_weight():
    engine = make_engine(tiny_model())
    layers = [module for module in engine.decoder.model.modules() if isinstance(module, PackedLinear)]
    assert layers and all(layer.packed is not None for layer in layers)
    engine.sleep()
    assert all(layer.packed is None for layer in layers)
