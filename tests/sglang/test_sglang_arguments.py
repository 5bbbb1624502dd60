"""Our flags for GPU servers, put through SGLang's own argument handling as on an H100."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from fleets import NEEDS_SERVERS
from transformers import Qwen3Config

from pppo_megatron.rollout.engine import Decoding
from pppo_megatron.rollout.sglang.levers import Levers
from pppo_megatron.rollout.sglang.plan import find_python, server_flags, write_model_folder
from pppo_megatron.rollout.sglang.settings import SglangSettings

pytestmark = NEEDS_SERVERS
QWEN3_4B = {"hidden_size": 2560, "num_hidden_layers": 36, "num_key_value_heads": 8}


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    config = Qwen3Config(**QWEN3_4B, architectures=["Qwen3ForCausalLM"]).to_dict()
    model = write_model_folder(tmp_path_factory.mktemp("model"), config, [1])

    def flags(drafts=None, kv_dtype="auto", **changes):
        settings = SglangSettings(**changes)
        levers = Levers.choose(settings, Decoding(drafts, kv_dtype), cuda=True)
        return server_flags(settings, model, "bfloat16", 12000, True, levers)

    cases = {
        "default": flags(),
        "stock": flags(0, shared_reads=False),
        "fp8": flags(kv_dtype="fp8", requests_per_server=700),
        "sglang's own": [f"--model-path={model}"],
    }
    printed = subprocess.run(
        [find_python(SglangSettings(), cuda=False), "-P", Path(__file__).with_name("gpu_arguments.py")],
        input=json.dumps(list(cases.values())),
        env=os.environ | {"SGLANG_HOST_IP": "127.0.0.1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    lines = [line.removeprefix("resolved") for line in printed.splitlines() if line.startswith("resolved")]
    return dict(zip(cases, map(json.loads, lines), strict=True))


def test_logits_stay_in_float32_and_graphs_cover_every_batch_that_we_send(resolved):
    assert (
        not resolved["sglang's own"]["enable_fp32_lm_head"] and resolved["sglang's own"]["graph_rows"] == 256
    )
    for name, requests in ("default", 512), ("stock", 512), ("fp8", 700):
        found = resolved[name]
        assert found["enable_fp32_lm_head"]
        assert found["graph_rows"] == found["max_running_requests"] == requests


def test_no_lever_costs_the_cache_the_overlap_the_priorities_or_the_decode_graphs(resolved):
    for name in "default", "stock", "fp8":
        found = resolved[name]
        assert not found["disable_radix_cache"] and not found["disable_overlap_schedule"]
        assert found["enable_priority_scheduling"] and found["enable_memory_saver"]
        assert found["graphs"][1] == resolved["sglang's own"]["graphs"][1] != "disabled"


def test_the_exact_levers_are_on_by_default_and_our_back_end_checks_the_drafts(resolved):
    default = resolved["default"]
    assert default["backends"] == ["fa3", "pppo"] and default["kv_cache_dtype"] == "auto"
    assert default["speculative_algorithm"] == "PPPO" and default["speculative_num_draft_tokens"] == 4
    assert default["speculative_attention_mode"] == "decode" and not default["enable_mixed_chunk"]
    assert resolved["stock"]["backends"] == ["fa3", "fa3"] and not resolved["stock"]["speculative_algorithm"]


def test_fp8_kv_is_written_and_read_by_our_back_end_alone(resolved):
    found = resolved["fp8"]
    assert found["backends"] == ["pppo", "pppo"] and found["kv_cache_dtype"] == "fp8_e4m3"
    assert found["page_size"] == 1 and found["graphs"][0] == "disabled"
