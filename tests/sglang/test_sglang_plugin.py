"""Our attention back end inside a real server, with Triton's interpreter running the kernel."""

import random
import re

import pytest
from fleets import NEEDS_SERVERS, sample, saved, started, sync
from tiny import VOCAB, log_probs, tiny_model

from pppo_megatron.rollout.engine import Request

pytestmark = NEEDS_SERVERS


def test_continuations_share_their_reads_and_match_transformers(tmp_path):
    model, prompt = tiny_model(num_hidden_layers=2), random.Random(0).choices(range(VOCAB), k=60)
    with started(model, tmp_path, shared_reads=True, flags=["--log-level=debug"]) as engine:
        sync(engine, saved(model, tmp_path / "weights"))
        (parent,) = sample(engine, Request(prompt, 1, 12, 0, log_probs=True, keep=True))
        ids = prompt + parent.tokens[:9]
        assert len(ids) == 69  # so the shared block ends in KV that our back end stored while decoding
        children = sample(engine, Request(ids, 8, 6, 1, log_probs=True, parent=parent))
    for one in (parent, *children):
        assert one.log_probs == pytest.approx(
            log_probs(model, one.request.ids, one.tokens).tolist(), abs=1e-4
        )
    log = next(tmp_path.rglob("server-0.log")).read_text()
    assert min(int(read) / int(held) for read, held in re.findall(r"shared reads: (\d+) of (\d+)", log)) < 0.3
