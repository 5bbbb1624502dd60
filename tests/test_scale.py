"""What keeps a large run moving: each rank gets, writes and reads only its part, and a save runs beside sampling."""

import os
import signal
import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, method, random_groups
from test_train import lines, results
from test_trainer import ETA, OBJECTIVE, TEMPERATURE, make_trainer, on_ranks, weights
from tiny import tiny_model

from pppo_megatron.arrays import with_arrays, with_lists
from pppo_megatron.cli import main
from pppo_megatron.model import offload
from pppo_megatron.policy import Policy
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.training.sharded_state import rectangles
from pppo_megatron.training.step import learn
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.world import World

pytestmark = pytest.mark.megatron
ADAM = OptimizerSettings(lr=0.01)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=2), st.integers(0, 49), st.integers(0, 49))
def test_rectangles_are_exactly_the_flat_slice_in_order(shape, start, end):
    numbers = np.arange(np.prod(shape)).reshape(shape)
    end = min(end, numbers.size)
    found = list(rectangles(tuple(shape), start, end))
    covered = []
    for corner, size in found:
        part = numbers[tuple(slice(first, first + n) for first, n in zip(corner, size, strict=True))]
        assert part.shape == size and part.size
        covered += part.flatten().tolist()
    assert covered == list(range(start, end)) and len(found) <= 3


def test_outputs_come_back_from_arrays_unchanged():
    for output in random_groups(tiny_model(), 1, ETA, TEMPERATURE)[0].outputs:
        sent = with_arrays(output)
        assert sent.ids.dtype == np.int32
        assert (with_lists(sent).ids, with_lists(sent).log_probs) == (output.ids, output.log_probs)
        assert with_lists(sent).continuations == output.continuations


def check_own_parts(world, layout, folder):
    hf = tiny_model()
    trainer = make_trainer(world, hf, layout, ADAM, dtype="bfloat16")
    groups = random_groups(hf, 4, ETA, TEMPERATURE)
    rows = method().rows(groups)
    received = []
    real = World.scatter
    with patch.object(World, "scatter", lambda *a: received.append(real(*a)) or received[-1]):
        trainer.update(rows if world.leads else [], OBJECTIVE)
    ((_, own),) = received
    assert all(isinstance(row.tokens, np.ndarray) for row in own.values())
    shares = world.gather(list(own))
    assert all(shares) and sorted(number for share in shares for number in share) == list(range(len(rows)))

    with patch.object(offload, "BLOCK_BYTES", 1001):  # so that tensors straddle the blocks
        moved = trainer.offload()
    trainer.save(folder)
    moved.restore()
    sizes = [path.stat().st_size for path in folder.glob("*.distcp")]
    assert len(sizes) == world.size and max(sizes) < 1.5 * min(sizes)
    held = world.gather(sum(shard.data.nbytes for shard in trainer._shards))
    assert sum(held) == 14 * sum(parameter.numel() for parameter in hf.parameters())

    resumed = make_trainer(world, tiny_model(seed=1), layout, ADAM, dtype="bfloat16")
    resumed.load(folder)
    assert_close(weights(resumed), weights(trainer), 0)
    for each in (trainer, resumed):
        learn(each, groups if world.leads else [], method())
    assert_close(weights(resumed), weights(trainer), 0)


@pytest.mark.slow
def test_each_rank_gets_its_own_rows_and_saves_its_own_part_while_offloaded(tmp_path):
    on_ranks({"data": 3}, check_own_parts, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it has the CPU take turns as a GPU does")
def test_sampling_goes_on_during_a_save_which_an_update_and_a_signal_wait_for(
    small_run, tmp_path, monkeypatch
):
    arguments = ["train", *small_run, "validation.size=0", "checkpoint.every=1", "checkpoint.keep=1"]
    assert main([*arguments, f"output_dir={tmp_path / 'unbroken'}"]) == 0
    folder = tmp_path / "run/checkpoints"
    may_write = threading.Semaphore(0)
    seen = {}
    real_save, real_poll = Trainer.save, EmbeddedEngine.poll

    def save(*arguments):
        assert may_write.acquire(timeout=120), "nothing was sampled during the save"
        real_save(*arguments)

    def poll(engine):
        """Holds each save back until the next step samples, and a little longer."""
        step = len(lines(tmp_path / "run/metrics.jsonl"))
        if step and step not in seen:
            seen[step] = [path.name for path in folder.glob("step-*")]
            threading.Timer(1, may_write.release).start()
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
        return real_poll(engine)

    with monkeypatch.context() as patches:
        patches.setattr(Trainer, "save", save)
        patches.setattr(EmbeddedEngine, "poll", poll)
        patches.setattr(Policy, "takes_turns", True)
        assert main(arguments) == 128 + signal.SIGTERM
    assert seen == {1: [], 2: ["step-000001"], 3: ["step-000002"]}  # none is pruned before the next is whole
    assert os.listdir(folder) == ["step-000003"]
    assert main(arguments) == 0
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")
